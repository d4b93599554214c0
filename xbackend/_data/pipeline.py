"""The way of one pass, from a cursor through the readers to the device."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sized
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend._base.errors import ExecutionError, InvalidTypeError
from xbackend._base.seeds import digest
from xbackend._data import order, share_checks
from xbackend._data.cursor import Cursor
from xbackend._data.delivery import Delivery
from xbackend._data.generators import Generators
from xbackend._data.readers import Course, Feed, IndexedReader, Read, ShardedReader, SplittingReader
from xbackend._data.samplers import SampledEpoch
from xbackend._data.settings import Settings
from xbackend._data.shards import tell_epoch
from xbackend._data.streams import in_lockstep, one_ahead, until_all_end
from xbackend._data.workers import Pool, Reads


class Pipeline:
    """Makes a loader's passes, and keeps what a later pass can use again.

    Every cursor that it is given has a seed.
    """

    _order: tuple[tuple[int, int, int], NDArray[np.uint64]] | None = None
    _idle: Pool | None = None
    _told: int | None = None  # the epoch that the dataset last heard of

    def __init__(
        self, settings: Settings, sampled: SampledEpoch | None = None, iterator_used: bool = False
    ) -> None:
        self.settings = settings
        self._sampled = sampled
        self._iterator_used = iterator_used

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.settings, self._sampled, self._iterator_used)

    def steps(self, cursor: Cursor) -> int:
        """Do `Loader.__len__`."""
        settings, split = self.settings, self.settings.split()
        if settings.sampler is not None:
            return sum(bool(split.own(0, len(b))) for b in self._sampled_epoch(cursor).batches)
        if not settings.sharded and isinstance(settings.dataset, Sized):
            try:
                return split.steps(len(settings.dataset))
            except (RuntimeError, TypeError):  # Paddle's IterableDataset has a __len__ that raises
                if settings.indexed:
                    raise
        raise InvalidTypeError("A Loader over a stream has no length. Count its batches instead.")

    def facts(self, cursor: Cursor) -> dict[str, Any]:
        """Return what must stay the same for a position to keep its meaning."""
        settings, split, begun = self.settings, self.settings.split(), cursor.position > 0
        readers = [split.world_size, max(settings.num_workers, 1), split.size]
        sampled = settings.sampler is not None and begun
        return {
            "dataset_length": len(settings.dataset) if settings.indexed else None,
            "shuffle": settings.shuffle,
            "sampler_order": self._sampled_epoch(cursor).fingerprint if sampled else None,
            "ranks_workers_and_batch": readers if settings.sharded and begun else None,
        }

    def others_may_go_on(self, cursor: Cursor, end: int) -> bool:
        """Tell whether another rank may have a step left, after this one's last ended at `end`."""
        settings = self.settings
        if settings.tail != "exact" or settings.split().world_size == 1:
            return False
        if settings.sampler is not None:
            return end < self._sampled_epoch(cursor).bounds[-1]
        return not settings.indexed or end < len(settings.dataset)

    def batches(self, cursor: Cursor) -> Generator[tuple[Any, Read, bool], None, None]:
        """Yield each batch from the cursor's start, with its `Read` and whether it is the last."""
        settings, delivery = self.settings, Delivery(self.settings)
        # Only reading on shows which batch of a stream is the last. An iterator has no next epoch.
        needs_end = not settings.indexed and not isinstance(settings.dataset, Iterator)
        with closing(self._reads(cursor)) as reads:
            if needs_end or delivery.overlaps:
                started = ((delivery.start(read.batch), read) for read in reads)
                for (finish, read), is_last in one_ahead(started):
                    yield finish(), read, is_last
            else:
                for read in reads:
                    yield delivery.start(read.batch)(), read, read.is_last

    def _reads(self, cursor: Cursor) -> Generator[Read, None, None]:
        settings, saved = self.settings, cursor.start_fingerprint
        kind = ShardedReader if settings.sharded else SplittingReader
        key = digest("samples", cursor.seed or 0, cursor.epoch)
        course = Course(
            IndexedReader if settings.indexed else kind,
            key,
            cursor.epoch,
            settings.split(),
            cursor.start,
        )
        self._tell_epoch(course)
        feed = Feed(settings.xb, settings.dataset, settings.collate, settings.seed_samples)
        run = self._read_in_workers if settings.num_workers else self._read_here
        with closing(run(feed, course, self._tasks(cursor, course.split))) as results:
            if settings.sharded:
                reads = until_all_end(results, settings.num_workers or 1)
                reads = share_checks.expect_own_streams(settings, reads, course.epoch)
                reads = in_lockstep(settings, reads, course)
            else:
                share_checks.claim_order(settings, self._order_in_words(cursor, course.split))
                reads = share_checks.expect_same_stream(settings, until_all_end(results, 1))
            yield from reads if saved is None else share_checks.expect_replay(reads, saved)

    def _tell_epoch(self, course: Course) -> None:
        self._told = course.epoch
        if hasattr(self.settings.dataset, "set_epoch"):
            with Generators(self.settings.xb).borrowed(course.key):
                tell_epoch(self.settings.dataset, course.epoch)

    def _read_here(self, feed: Feed, course: Course, tasks: Iterator[Any]) -> Reads:
        """Read in this process, leaving its generators as they were after each batch."""
        reader = course.reader(feed, course, 0, 1)
        for task in tasks:
            if self._told != course.epoch:  # a pass inside this one was in another epoch
                self._tell_epoch(course)
            if reader.draws:
                with reader.generators.borrowed():
                    result = reader.read(task)
            else:
                result = reader.read(task)
            yield result

    def _read_in_workers(self, feed: Feed, course: Course, tasks: Iterator[Any]) -> Reads:
        """Read in the idle workers, or in new ones if another pass has those."""
        pool, self._idle = self._idle, None
        if pool is None or not pool.is_usable():
            pool = Pool(self.settings, feed)
        try:
            yield from pool.read(course, tasks)
        finally:
            if self.settings.persistent_workers and self._idle is None:
                self._idle = pool
            else:
                pool.close()

    def _tasks(self, cursor: Cursor, split: order.Split) -> Iterator[Any]:
        settings = self.settings
        if not settings.indexed:
            self._use_once("The dataset", settings.dataset)
            return itertools.count()
        if settings.sampler is not None:
            sampled = self._sampled_epoch(cursor)
            return order.sampled_steps(split, sampled.batches, sampled.bounds, cursor.start)
        length = len(settings.dataset)
        shuffled = self._shuffled(length, cursor) if settings.shuffle else None
        return order.regular_steps(split, length, shuffled, cursor.start)

    def _shuffled(self, length: int, cursor: Cursor) -> NDArray[np.uint64]:
        wanted = length, cursor.seed or 0, cursor.epoch
        if self._order is None or self._order[0] != wanted:
            self._order = None  # so that two long orders are not held at once
            self._order = wanted, order.permutation(*wanted)
        return self._order[1]

    def _sampled_epoch(self, cursor: Cursor) -> SampledEpoch:
        sampler, key = self.settings.sampler, digest("sampler", cursor.seed or 0, cursor.epoch)
        assert sampler is not None
        if self._sampled is None or self._sampled.key != key:
            self._use_once("batch_sampler", sampler)
            generators, length = Generators(self.settings.xb), len(self.settings.dataset)
            self._sampled = SampledEpoch(sampler, generators, key, cursor.epoch, length)
        return self._sampled

    def _use_once(self, name: str, source: object) -> None:
        if isinstance(source, Iterator):
            if self._iterator_used:
                raise ExecutionError(
                    f"{name} is a {type(source).__name__}, which cannot restart for another pass. "
                    "Pass a list, or an object whose __iter__ starts afresh."
                )
            self._iterator_used = True

    def _order_in_words(self, cursor: Cursor, split: order.Split) -> str:
        """Name all that decides which samples a pass puts into which global batch."""
        settings = self.settings
        words = [f"{len(settings.dataset)} samples" if settings.indexed else "a stream"]
        if settings.sampler is not None:
            words.append(f"in the batch_sampler's order {self._sampled_epoch(cursor).fingerprint}")
        else:
            words.append(f"in global batches of {split.size}")
        if settings.shuffle:
            words.append(f"shuffled by seed {cursor.seed} in epoch {cursor.epoch}")
        return " ".join(words)
