"""`Loader`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from functools import partial
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.arguments import one_of, whole_number
from xbackend._base.errors import ExecutionError, InvalidTypeError, InvalidValueError
from xbackend._base.seeds import check_seed, digest
from xbackend._data import order
from xbackend._data.cursor import Cursor
from xbackend._data.datasets import is_indexed
from xbackend._data.generators import Generators
from xbackend._data.readers import (
    Feed,
    IndexedReader,
    Read,
    Reader,
    ShardedReader,
    SplittingReader,
)
from xbackend._data.samplers import SampledEpoch
from xbackend._data.shards import Shard, refuse_iterator_in_workers, require_iterable, tell_epoch
from xbackend._data.share_checks import claim_order, expect_own_streams, expect_same_stream
from xbackend._data.streams import in_lockstep, until_all_end
from xbackend._data.workers import read_here, read_in_workers


class Loader:
    """Batches of native tensors, in an order that depends only on the seed and the epoch.

    Iterating is local, but for a `sharded=True` stream, where the ranks agree at each step on
    whether to go on. A full pass advances `epoch`; a pass that is left early starts over.

    Args:
        xb: The backend.
        dataset: An object with `__len__` and `__getitem__`, or any iterable.
        batch_size: Samples per step on each process.
        global_batch_size: Samples per step over all processes, whose number must divide it. Step k
            then covers the same samples at any world size.
        batch_sampler: Yields global batches of indices, alike on every rank; they are split here.
        shuffle: Whether to shuffle an indexed dataset each epoch.
        seed: For the order and the augmentation; by default that of `xb.seed`, else 0.
        seed_samples: Whether to seed the generators for each sample of an indexed dataset, from its
            position in the order. False seeds once a batch, so draws depend on the world size.
        tail: For the last, partial batch: `"pad"` repeats samples to even out the ranks, `"drop"`
            leaves it out, and `"exact"` gives each sample once, so step counts may differ.
        sharded: True if the dataset already holds only this rank's and worker's share.
        num_workers: The number of the framework's worker processes; 0 reads in this one.
        collate: From a list of samples to a nest, whose arrays become tensors.
        device: Where batches go; `xb.device` by default.
    """

    def __init__(
        self,
        xb: Backend,
        dataset: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        seed_samples: bool = True,
        tail: str = "pad",
        sharded: bool = False,
        num_workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        device: object = None,
    ) -> None:
        if not isinstance(xb, Backend):
            raise InvalidTypeError(
                "Loader takes the backend first: Loader(xbackend.get(), dataset)."
            )
        runtime_of(xb).require("data")
        require_iterable("dataset", dataset)
        self._xb = xb
        self._indexed = is_indexed(dataset)
        # Splitting a shard's source here gives each rank the same items, and needs no talking.
        self._dataset: Any = dataset.source if isinstance(dataset, Shard) else dataset
        self._sharded = sharded and not isinstance(dataset, Shard)
        self._tail = one_of("tail", tail, ("pad", "drop", "exact"))
        self._num_workers = whole_number("num_workers", num_workers)
        self._cursor = Cursor(None if seed is None else check_seed(seed))
        self._shuffle, self._seed_samples = bool(shuffle), bool(seed_samples)
        self._collate, self._sampler = collate, batch_sampler
        self._device = None if device is None else runtime_of(xb).placement.target(device)
        sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
        given = {name: size for name, size in sizes.items() if size is not None}
        if len(given) + (batch_sampler is not None) != 1:
            raise InvalidValueError(
                "Pass exactly one of batch_size, global_batch_size and batch_sampler."
            )
        self._size = sum(whole_number(name, size, 1) for name, size in given.items())
        self._is_global = global_batch_size is not None
        self._refuse_conflicts()
        self._continuous = False  # whether every pass goes on from the last, also across epochs
        self._sampled: SampledEpoch | None = None
        self._iterator_used = False

    def _refuse_conflicts(self) -> None:
        self._split()
        if self._collate is not None and not callable(self._collate):
            raise InvalidTypeError(f"collate must be a function, not {self._collate!r}.")
        if self._sampler is not None:
            require_iterable("batch_sampler", self._sampler)
            if self._shuffle:
                raise InvalidValueError("batch_sampler decides the order. Leave shuffle out.")
        if self._indexed and self._sharded:
            raise InvalidValueError(
                "sharded=True is for streams. Pass the whole indexed dataset, which is split here."
            )
        if not self._indexed:
            if self._shuffle or self._sampler is not None:
                raise InvalidValueError(
                    "shuffle and batch_sampler need a dataset with __len__ and __getitem__. "
                    "Let a stream shuffle itself."
                )
            if self._num_workers:
                refuse_iterator_in_workers(self._dataset)

    @property
    def epoch(self) -> int:
        """The epoch of the current pass, or of the next one."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start `epoch`. Local.

        Straight after `load_state_dict`, naming the restored epoch keeps the restored position.
        """
        epoch = whole_number("epoch", epoch)
        if epoch != self.epoch or not self._cursor.is_restored:
            self._cursor.begin(epoch)

    def __len__(self) -> int:
        """Return this rank's number of batches in a whole epoch."""
        if self._sampler is not None:
            batches = self._sampled_epoch(self._cursor).batches
            return sum(1 for _ in order.sampled_steps(self._split(), batches, 0))
        if not self._sharded and isinstance(self._dataset, Sized):
            try:
                return self._split().steps(len(self._dataset))
            except (RuntimeError, TypeError):  # Paddle's IterableDataset has a __len__ that raises
                if self._indexed:
                    raise
        raise InvalidTypeError("A Loader over a stream has no length. Count its batches instead.")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._continuous:
            self._hold()
        while True:
            cursor, start = self._cursor, self._cursor.start
            yield from self._pass(cursor)
            # A restore in the middle of a pass, such as a rollback, takes effect at the next batch.
            if cursor is self._cursor and not (self._continuous and start):
                return

    def state_dict(self) -> dict[str, Any]:
        """Return where this loader stands, in global samples, as JSON values. Local."""
        self._seed(self._cursor)
        return self._cursor.stored(self._facts(self._cursor))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, at any world size, with its seed. Local."""
        self._cursor = Cursor.restored(state, self._facts)

    def _facts(self, cursor: Cursor) -> dict[str, Any]:
        """Return what must stay the same for a position to keep its meaning."""
        split, begun = self._split(), cursor.position > 0
        readers = [split.world_size, max(self._num_workers, 1), split.size]
        sampled = self._sampler is not None and begun
        return {
            "dataset_length": len(self._dataset) if self._indexed else None,
            "shuffle": self._shuffle,
            "sampler_order": self._sampled_epoch(cursor).fingerprint if sampled else None,
            "ranks_workers_and_batch": readers if self._sharded and begun else None,
        }

    def _hold(self) -> None:
        """Make the next pass go on from here."""
        self._cursor.start = self._cursor.position

    def _leave_finished_epoch(self) -> None:
        """Go on to the next epoch if this one is known to have no step left for any rank."""
        cursor, split = self._cursor, self._split()
        if self._sampler is not None:
            left = sum(map(len, self._sampled_epoch(cursor).batches)) - cursor.position
        elif self._indexed:
            left = split.kept(min(len(self._dataset) - cursor.position, split.size))
        else:
            return
        if not left:
            cursor.begin(cursor.epoch + 1)

    def _seed(self, cursor: Cursor) -> int:
        if cursor.seed is None:
            cursor.seed = runtime_of(self._xb).seed or 0
        return cursor.seed

    def _split(self) -> order.Split:
        rank, world_size = runtime_of(self._xb).identity.rank_and_size()
        if self._is_global and self._size % world_size:
            lower = self._size - self._size % world_size
            raise InvalidValueError(
                f"global_batch_size={self._size} cannot be split over {world_size} processes. "
                f"Use a multiple of {world_size}, such as {lower or world_size}."
            )
        size = self._size if self._is_global else self._size * world_size
        return order.Split(rank, world_size, size, self._tail, self._is_global)

    def _sampled_epoch(self, cursor: Cursor) -> SampledEpoch:
        assert self._sampler is not None
        key = digest("sampler", self._seed(cursor), cursor.epoch)
        if self._sampled is None or self._sampled.key != key:
            self._use_once("batch_sampler", self._sampler)
            generators, length = Generators(self._xb), len(self._dataset)
            self._sampled = SampledEpoch(self._sampler, generators, key, cursor.epoch, length)
        return self._sampled

    def _use_once(self, name: str, source: object) -> None:
        if isinstance(source, Iterator):
            if self._iterator_used:
                raise ExecutionError(
                    f"{name} is a {type(source).__name__}, which cannot restart for another pass. "
                    "Pass a list, or an object whose __iter__ starts afresh."
                )
            self._iterator_used = True

    def _pass(self, cursor: Cursor) -> Iterator[Any]:
        xb, epoch = self._xb, cursor.epoch
        fresh = self._collate is None or self._num_workers  # or the dataset may hold its arrays
        converter = runtime_of(xb).converter
        convert = converter.adopt_batch if fresh else partial(converter.to_tensor, numbers=False)
        with closing(self._reads(cursor)) as reads:
            for read in reads:
                batch = xb.move(convert(read.batch), self._device)
                if cursor.epoch == epoch:
                    cursor.position, cursor.is_restored = read.end, False
                yield batch
                if cursor is not self._cursor:
                    return
        if cursor.epoch == epoch:
            cursor.begin(epoch + 1)

    def _reads(self, cursor: Cursor) -> Generator[Read, None, None]:
        split, workers = self._split(), self._num_workers
        key = digest("samples", self._seed(cursor), cursor.epoch)
        with Generators(self._xb).borrowed(key):
            tell_epoch(self._dataset, cursor.epoch)
        reader, tasks = self._work(Feed(self._xb, self._dataset, self._collate, key), cursor)
        reads = read_in_workers(reader, tasks, workers) if workers else read_here(reader, tasks)
        with closing(reads):
            if self._sharded:
                own = expect_own_streams(self._xb, until_all_end(reads, workers or 1), cursor.epoch)
                yield from in_lockstep(self._xb, own, split, cursor.start)
            else:
                claim_order(self._xb, self._order_in_words(cursor))
                yield from expect_same_stream(self._xb, until_all_end(reads, 1))

    def _order_in_words(self, cursor: Cursor) -> str:
        """Name all that decides which samples a pass puts into which global batch."""
        words = [f"{len(self._dataset)} samples" if self._indexed else "a stream"]
        if self._sampler is not None:
            words.append(f"in the batch_sampler's order {self._sampled_epoch(cursor).fingerprint}")
        else:
            words.append(f"in global batches of {self._split().size}")
        if self._shuffle:
            words.append(f"shuffled by seed {cursor.seed} in epoch {cursor.epoch}")
        return " ".join(words)

    def _work(self, source: Feed, cursor: Cursor) -> tuple[Reader, Iterator[Any]]:
        """Return who reads this pass, and its tasks."""
        split, start = self._split(), cursor.start
        if not self._indexed:
            self._use_once("The dataset", self._dataset)
            if self._sharded:
                return ShardedReader(source, split), itertools.count()
            return SplittingReader(source, split, start), itertools.count()
        reader = IndexedReader(source, self._seed_samples)
        if self._sampler is not None:
            return reader, order.sampled_steps(split, self._sampled_epoch(cursor).batches, start)
        length, seed = len(self._dataset), self._seed(cursor)
        shuffled = order.permutation(length, seed, cursor.epoch) if self._shuffle else None
        return reader, order.regular_steps(split, length, shuffled, start)


def make_continuous(loader: Loader) -> None:
    """Make every pass of `loader` go on from its last batch, also across epochs."""
    loader._continuous = True  # noqa: SLF001
