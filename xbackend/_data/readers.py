"""Turning tasks into collated batches, in the main process or in a worker."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xbackend._backend import Backend, runtime_of
from xbackend._base.errors import InvalidValueError
from xbackend._base.seeds import digest
from xbackend._data import fingerprints, hugging_face
from xbackend._data.collation import collate
from xbackend._data.failures import located
from xbackend._data.generators import Generators
from xbackend._data.order import Split, Step
from xbackend._data.shards import Reading, reading
from xbackend._data.tables import table_of


class Read(NamedTuple):
    """A batch of arrays, and what its reader knows about it.

    Attributes:
        batch: The nest of arrays.
        end: The global position after it.
        padding: How many of its last samples are repeats.
        is_last: Whether it is known to be this rank's last of the epoch.
        beginning: In a reader's first batch of a stream, a checksum of how that began.
        fingerprint: Of a stream up to `end`.
        replayed: Of a stream up to where the pass began.
    """

    batch: Any
    end: int
    padding: int = 0
    is_last: bool = False
    beginning: int | None = None
    fingerprint: str | None = None
    replayed: str | None = None


class Feed(NamedTuple):
    """What a worker needs for every pass."""

    xb: Backend
    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    seed_samples: bool


class Course(NamedTuple):
    """What is particular to one pass. `key` stands for the seed and the epoch."""

    reader: type[Reader]
    key: bytes
    epoch: int
    split: Split
    start: int


class Reader:
    """Reads one pass, as one of `workers`.

    Attributes:
        draws: Whether `read` reseeds the generators, so that a caller who needs them keeps them.
    """

    draws = True

    def __init__(self, feed: Feed, course: Course, worker: int, workers: int) -> None:
        self.feed, self.course = feed, course
        self.worker, self.workers = worker, workers
        self.runtime = runtime_of(feed.xb)

    @functools.cached_property
    def generators(self) -> Generators:
        """The generators that the dataset draws from."""
        return Generators(self.feed.xb)

    def read(self, task: Any) -> Read | None:
        """Do one task; None means that the stream has ended."""
        raise NotImplementedError

    def _collated(self, samples: list[Any], which: Any) -> Any:
        custom = self.feed.collate
        try:
            return collate(self.runtime.converter, samples) if custom is None else custom(samples)
        except Exception as error:
            raise located(error, f"Collating samples {list(map(int, which))}")  # noqa: B904


class IndexedReader(Reader):
    """Reads the samples that each `Step` names."""

    def __init__(self, feed: Feed, course: Course, worker: int, workers: int) -> None:
        super().__init__(feed, course, worker, workers)
        self._table = table_of(self.runtime, feed.dataset)
        self.draws = self._table.draws or feed.collate is not None

    def read(self, task: Step) -> Read:
        batch = self._table.batch(task.indices) if self.feed.collate is None else None
        if batch is None:
            batch = self._collated(self._samples(task), task.indices)
        return Read(batch, task.end, task.padding, task.is_last)

    def _samples(self, task: Step) -> list[Any]:
        table, key = self._table, self.course.key
        if table.draws and self.feed.seed_samples:
            seedings = map(self.generators.seed, itertools.repeat(key), task.positions)
            return table.one_by_one(task.indices, seedings.__next__)
        if self.draws:
            # `collate` goes on from the last seeding, which no sample of this table has drawn from.
            self.generators.seed(key, task.positions[-1 if self.feed.seed_samples else 0])
        return table.rows(task.indices)


class _StreamReader(Reader):
    """Goes through a stream, with generators of its own that nothing else draws from."""

    _split_here: bool

    def __init__(self, feed: Feed, course: Course, worker: int, workers: int) -> None:
        super().__init__(feed, course, worker, workers)
        self._key = (
            course.key if self._split_here else digest(course.key, course.split.rank, worker)
        )
        self._items: Iterator[Any] | None = None
        self._state: Any = None
        self._count = 0
        self._fingerprint = 0

    def _open(self) -> Iterator[Any]:
        dataset = self.feed.dataset
        if not hugging_face.is_stream(dataset):
            items: Iterator[Any] = iter(dataset)
            return items
        if self._split_here:
            return hugging_face.whole_stream(self.runtime, dataset)
        return hugging_face.workers_share(self.runtime, dataset, self.worker, self.workers)

    def _take(self, count: int, keep: Callable[[int], bool]) -> dict[int, Any]:
        """Read up to `count` items; return those whose position is to be kept."""
        kept, converter, split = {}, self.runtime.converter, self.course.split
        if self._items is None:
            self.generators.seed(self._key)
        else:
            self.generators.set(self._state)
        token = reading.set(Reading(self._split_here, split.rank, split.world_size))
        try:
            if self._items is None:
                self._items = self._open()
            for item in itertools.islice(self._items, count):
                self._fingerprint = fingerprints.extend(converter, self._fingerprint, item)
                if keep(self._count):
                    kept[self._count] = item
                self._count += 1
        except Exception as error:
            raise located(error, f"Reading the stream's item at index {self._count}")  # noqa: B904
        finally:
            reading.reset(token)
        self._state = self.generators.get()
        return kept

    def _mark(self) -> str:
        return f"{self._fingerprint:08x}"


class SplittingReader(_StreamReader):
    """Goes through a whole stream and keeps this rank's share of global batch number `task`."""

    _split_here = True

    def __init__(self, feed: Feed, course: Course, worker: int, workers: int) -> None:
        super().__init__(feed, course, worker, workers)
        self._spare = course.split.size if course.split.tail == "pad" else 1
        self._beginning: dict[int, Any] = {}  # for padding

    def _advance(self, position: int, wanted: range) -> dict[int, Any]:
        spare = self._spare
        items = self._take(position - self._count, lambda p: p in wanted or p < spare)
        self._beginning.update({p: item for p, item in items.items() if p < spare})
        return items

    def read(self, task: int) -> Read | None:
        split, start = self.course.split, self.course.start
        is_new, replayed = self._items is None, None
        if is_new and start:
            self._advance(start, range(0))
            replayed = self._mark()
            if self._count < start:
                raise InvalidValueError(
                    f"The stream has {self._count} items, but {start} were read before this state "
                    "was saved. Resume on the same data, or start a new epoch with set_epoch()."
                )
        first = start + task * split.size
        items = self._advance(first + split.size, split.own(first, split.size))
        end = self._count
        positions = split.own(first, max(end - first, 0))
        if not positions:
            return None
        began = (
            fingerprints.checksum(self.runtime.converter, self._beginning[0]) if is_new else None
        )
        samples = [items[p] if p < end else self._beginning[p % end] for p in positions]
        self.generators.seed(digest(self._key, "collate"), positions[0])
        batch = self._collated(samples, positions)
        padding = sum(p >= end for p in positions)
        return Read(batch, end, padding, False, began, self._mark(), replayed)


class ShardedReader(_StreamReader):
    """Takes the next batch from a stream that has split itself."""

    _split_here = False

    def read(self, task: int) -> Read | None:
        split = self.course.split
        size = split.size // split.world_size
        items = self._take(size, lambda _: True)
        if len(items) < (size if split.tail == "drop" else 1):
            return None
        self.generators.seed(self._key, task + 1)
        samples = list(items.values())
        began = fingerprints.checksum(self.runtime.converter, samples) if 0 in items else None
        return Read(self._collated(samples, items), 0, beginning=began, fingerprint=self._mark())
