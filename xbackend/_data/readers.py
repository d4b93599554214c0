"""Turning tasks into collated batches, in the main process or in a worker."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xbackend._backend import Backend, runtime_of
from xbackend._base.errors import InvalidValueError, XBackendError
from xbackend._base.nests import flatten
from xbackend._base.seeds import digest
from xbackend._data.collation import collate
from xbackend._data.failures import located
from xbackend._data.generators import Generators
from xbackend._data.order import Split, Step
from xbackend._data.shards import loader_is_splitting
from xbackend._runtime.conversion import is_numeric_array


class Read(NamedTuple):
    """A batch of arrays, the global position after it, and a checksum of how a stream began."""

    batch: Any
    end: int
    beginning: int | None = None


class Feed(NamedTuple):
    """What a pass reads. `key` stands for the seed and the epoch."""

    xb: Backend
    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    key: bytes


class Reader:
    """Reads one pass. It reseeds the generators, so its caller keeps them if it needs them."""

    generators: Generators

    def __init__(self, source: Feed) -> None:
        self.source = source

    def start(self, worker: int) -> None:
        """Get ready, in the process that will read."""
        self.generators = Generators(self.source.xb)

    def read(self, task: Any) -> Read | None:
        """Do one task; None means that the stream has ended."""
        raise NotImplementedError

    def _collated(self, samples: list[Any], which: object) -> Any:
        xb, _, custom, _ = self.source
        try:
            return collate(runtime_of(xb).converter, samples) if custom is None else custom(samples)
        except Exception as error:
            raise located(error, f"Collating samples {which}") from error


class IndexedReader(Reader):
    """Reads the samples that each `Step` names."""

    def __init__(self, source: Feed, seed_samples: bool) -> None:
        super().__init__(source)
        self._seed_samples = seed_samples

    def read(self, task: Step) -> Read:
        _, dataset, _, key = self.source
        seed = self.generators.seed
        samples = []
        index = None
        try:
            if self._seed_samples:
                for index, position in zip(task.indices, task.positions, strict=True):
                    seed(key, position)
                    samples.append(dataset[index])
            else:
                seed(key, task.positions[0])
                for index in task.indices:
                    samples.append(dataset[index])
        except Exception as error:
            raise located(error, f"Reading the sample at index {index}") from error
        return Read(self._collated(samples, task.indices), task.end)


class _Stream:
    """An iterator with generators of its own, which nothing else draws from."""

    def __init__(self, dataset: Any, generators: Generators, key: bytes, split_here: bool) -> None:
        generators.seed(key)
        self._state = generators.get()
        self._generators = generators
        self._dataset = dataset
        self._split_here = split_here
        self._items: Iterator[Any] | None = None
        self.count = 0

    def take(self, count: int, keep: Callable[[int], bool]) -> dict[int, Any]:
        """Read up to `count` items; return those whose position is to be kept."""
        kept = {}
        self._generators.set(self._state)
        token = loader_is_splitting.set(self._split_here)
        try:
            if self._items is None:
                self._items = iter(self._dataset)
            for item in itertools.islice(self._items, count):
                if keep(self.count):
                    kept[self.count] = item
                self.count += 1
        except Exception as error:
            raise located(error, f"Reading the stream's item at index {self.count}") from error
        finally:
            loader_is_splitting.reset(token)
        self._state = self._generators.get()
        return kept


def _checksum(xb: Backend, item: Any) -> int | None:
    """Sum up the text, numbers and arrays in an item, if any; other objects have no stable form."""
    plain = (str, bytes, int, float)
    try:
        flat = flatten(
            item,
            lambda node: isinstance(node, plain) or is_numeric_array(node) or xb.is_tensor(node),
        )
        leaves = xb.to_numpy(flat.leaves)
    except XBackendError:  # such as a sparse tensor, which the user's own collate may know
        return None
    parts = (repr(leaf).encode() if isinstance(leaf, plain) else leaf.tobytes() for leaf in leaves)
    return zlib.crc32(b"".join(parts)) if leaves else None


class SplittingReader(Reader):
    """Goes through a whole stream and keeps this rank's share of global batch number `task`."""

    def __init__(self, source: Feed, split: Split, start: int) -> None:
        super().__init__(source)
        self._split = split
        self._start = start
        self._beginning: dict[int, Any] = {}  # for padding

    def start(self, worker: int) -> None:
        super().start(worker)
        self._stream = _Stream(self.source.dataset, self.generators, self.source.key, True)

    def read(self, task: int) -> Read | None:
        split, stream = self._split, self._stream
        first = self._start + task * split.size
        wanted = split.own(first, split.size)
        spare = split.size if split.tail == "pad" else 1
        items = stream.take(first + split.size - stream.count, lambda p: p in wanted or p < spare)
        is_new = not self._beginning
        self._beginning.update({p: item for p, item in items.items() if p < spare})
        if stream.count < self._start:
            raise InvalidValueError(
                f"The stream has {stream.count} items, but {self._start} were read before this "
                "state was saved. Resume on the same data, or start a new epoch with set_epoch()."
            )
        positions = split.own(first, max(stream.count - first, 0))
        if not positions:
            return None
        checksum = _checksum(self.source.xb, self._beginning[0]) if is_new else None
        end = stream.count
        samples = [items[p] if p < end else self._beginning[p % end] for p in positions]
        self.generators.seed(digest(self.source.key, "collate"), positions[0])
        return Read(self._collated(samples, list(positions)), end, checksum)


class ShardedReader(Reader):
    """Takes the next batch from a stream that has split itself."""

    def __init__(self, source: Feed, split: Split) -> None:
        super().__init__(source)
        self._split = split

    def start(self, worker: int) -> None:
        super().start(worker)
        self._key = digest(self.source.key, self._split.rank, worker)
        self._stream = _Stream(self.source.dataset, self.generators, self._key, False)

    def read(self, task: int) -> Read | None:
        size = self._split.size // self._split.world_size
        items = self._stream.take(size, lambda _: True)
        if len(items) < (size if self._split.tail == "drop" else 1):
            return None
        self.generators.seed(self._key, task + 1)
        samples = list(items.values())
        checksum = _checksum(self.source.xb, samples) if 0 in items else None
        return Read(self._collated(samples, list(items)), 0, checksum)
