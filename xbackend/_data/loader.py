"""`Loader`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.arguments import one_of, switch, whole_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._base.seeds import check_seed
from xbackend._data.cursor import Cursor
from xbackend._data.datasets import is_indexed
from xbackend._data.pipeline import Pipeline
from xbackend._data.progress import Pass, Progress
from xbackend._data.settings import DEFAULT_PREFETCH, Settings, refuse_columns
from xbackend._data.shards import Shard, group_of, require_iterable


class Loader:
    """Batches of native tensors, in an order that depends only on the seed and the epoch.

    Iterating is local, but for a `sharded=True` stream, where the ranks agree at each step on
    whether to go on. A pass that gave every batch advances `epoch`; one that is left earlier starts
    over. A pass inside another leaves the outer one's epoch and position alone.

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
        persistent_workers: Whether the workers stay from pass to pass, until the loader is dropped.
            They keep their copy of the dataset, whose `set_epoch` they call.
        prefetch: The number of batches that each worker reads ahead.
        pin_memory: Whether batches go through page-locked memory, so that the next batch's copy to
            the device overlaps the step. None does so where the device has such memory.
        group: The ranks that share the data, as a `Group` or a native group; all by default.

    >>> loader = xbackend.Loader(xb, np.arange(5), global_batch_size=3)
    >>> [(batch.tolist(), loader.padding) for batch in loader]
    [([0, 1, 2], 0), ([3, 4, 0], 1)]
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
        persistent_workers: bool = False,
        prefetch: int = DEFAULT_PREFETCH,
        pin_memory: bool | None = None,
        group: object = None,
    ) -> None:
        if not isinstance(xb, Backend):
            raise InvalidTypeError(
                "Loader takes the backend first: Loader(xbackend.get(), dataset)."
            )
        runtime_of(xb).require("data")
        require_iterable("dataset", dataset)
        refuse_columns(dataset)
        sizes = {"batch_size": batch_size, "global_batch_size": global_batch_size}
        given = {name: size for name, size in sizes.items() if size is not None}
        if len(given) + (batch_sampler is not None) != 1:
            raise InvalidValueError(
                "Pass exactly one of batch_size, global_batch_size and batch_sampler."
            )
        settings = Settings(
            xb=xb,
            # Splitting a shard's source here gives each rank the same items, and needs no talking.
            dataset=dataset.source if isinstance(dataset, Shard) else dataset,
            indexed=is_indexed(dataset),
            sharded=_is_on("sharded", sharded) and not isinstance(dataset, Shard),
            size=sum(whole_number(name, size, 1) for name, size in given.items()),
            is_global=global_batch_size is not None,
            sampler=batch_sampler,
            shuffle=_is_on("shuffle", shuffle),
            seed_samples=_is_on("seed_samples", seed_samples),
            tail=one_of("tail", tail, ("pad", "drop", "exact")),
            num_workers=whole_number("num_workers", num_workers),
            collate=collate,
            device=None if device is None else runtime_of(xb).placement.target(device),
            persistent_workers=_is_on("persistent_workers", persistent_workers),
            prefetch=whole_number("prefetch", prefetch, 1),
            pin_memory=None if pin_memory is None else switch("pin_memory", pin_memory),
            group=group_of(xb, dataset, group),
        )
        settings.check()
        self._pipeline = Pipeline(settings)
        self._progress = Progress(Cursor(None if seed is None else check_seed(seed)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        if "_pipeline" not in own:  # the first release kept everything in attributes of the loader
            names = [field.name for field in dataclasses.fields(Settings)]
            settings = Settings(**{n: own.pop(f"_{n}") for n in names if f"_{n}" in own})
            self._pipeline = Pipeline(settings, own.pop("_sampled"), own.pop("_iterator_used"))
            self._progress = Progress(own.pop("_cursor"), own.pop("_continuous"))

    @property
    def epoch(self) -> int:
        """The epoch of the current pass, or of the next one."""
        return self._progress.cursor.epoch

    @property
    def padding(self) -> int:
        """How many samples at the end of this rank's latest batch are repeats."""
        return self._progress.padding

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start `epoch`. Local.

        Straight after `load_state_dict`, naming the restored epoch keeps the restored position.

        >>> loader = xbackend.Loader(xb, range(8), 4, shuffle=True)
        >>> loader.set_epoch(3)
        >>> loader.epoch
        3
        """
        self._progress.choose_epoch(whole_number("epoch", epoch))

    def __len__(self) -> int:
        """Return this rank's number of batches in a whole epoch."""
        has_sampler = self._pipeline.settings.sampler is not None
        return self._pipeline.steps(self._seeded() if has_sampler else self._progress.cursor)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        progress = self._progress
        holds = progress.holds
        while True:
            self._seeded()
            run = progress.open(holds)
            runs_on = progress.continuous and run.cursor.start > 0
            yield from self._batches(run)
            # A restore in the middle of a pass, such as a rollback, takes effect at the next batch.
            if not (runs_on or progress.is_outdated(run)):
                return

    def _batches(self, run: Pass) -> Iterator[Any]:
        progress, pipeline = self._progress, self._pipeline
        ran_out = False
        try:
            with closing(pipeline.batches(run.cursor)) as batches:
                for batch, read, is_last in batches:
                    if is_last and run.holds:  # the ranks must be left in the same epoch
                        is_last = not pipeline.others_may_go_on(run.cursor, read.end)
                    progress.give(run, read, is_last)
                    yield batch
                    if progress.is_outdated(run):
                        return
            ran_out = True
        finally:
            progress.close(run, ran_out)

    def state_dict(self) -> dict[str, Any]:
        """Return where this loader stands, in global samples, as JSON values. Local.

        >>> loader = xbackend.Loader(xb, range(8), 2)
        >>> for batch in loader:
        ...     break
        >>> loader.state_dict()["position"]
        2
        """
        self._progress.warn_if_ahead()
        cursor = self._seeded()
        return cursor.stored(self._pipeline.facts(cursor))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, at any world size, with its seed. Local.

        >>> loader, resumed = (xbackend.Loader(xb, range(4), 2) for _ in range(2))
        >>> for batch in loader:
        ...     break
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3])]
        """
        self._progress.restore(Cursor.restored(state, self._pipeline.facts))

    def _seeded(self) -> Cursor:
        """Return the cursor, whose seed is settled when it is first needed."""
        cursor = self._progress.cursor
        if cursor.seed is None:
            cursor.seed = runtime_of(self._pipeline.settings.xb).seed or 0
        return cursor


def progress_of(loader: Loader) -> Progress:
    """Return the inside of a loader. It is the only way in."""
    return loader._progress  # noqa: SLF001


def make_continuous(loader: Loader) -> None:
    """Make every pass of `loader` go on from its last batch, also across epochs."""
    progress = progress_of(loader)
    progress.holds = progress.continuous = True


def _is_on(name: str, value: object) -> bool:
    return value is not None and switch(name, value)
