"""`Checkpoints`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.arguments import did_you_mean, whole_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError, NotFoundError, StorageError
from xbackend._checkpoints.generators import own_generators, prepare_generators
from xbackend._checkpoints.models import differing_buffers, prepare_model
from xbackend._checkpoints.objects import RESERVED, Objects
from xbackend._checkpoints.optimizers import prepare_optimizer
from xbackend._checkpoints.stateful import (
    Change,
    gather_states,
    prepare_stateful,
    stateful_entry,
    tentatively,
)
from xbackend._checkpoints.values import attach, detach, path_of, unread
from xbackend._dist.ranks import Ranks
from xbackend._formats.lazy import HeldArray, LazyArray
from xbackend._storage import Checkpoint, CheckpointDirectory, Entry, SavePlan
from xbackend._weights.weight_map import WeightMap

_EXTRA, _RNG = f"{RESERVED}extra", f"{RESERVED}rng"


@dataclass(frozen=True)
class Restored:
    """What `Checkpoints.restore` found.

    Attributes:
        step: The step that was saved.
        extra: The `extra` that was saved with it.
        exact: Whether the generators go on where they were, so that the job continues bit for bit.
            It takes the same framework, world size and type of device, and `rng=True`.
    """

    step: int
    extra: Any
    exact: bool


class Checkpoints:
    """A directory of checkpoints that resume on any framework and at any world size.

    All ranks must see the same file system.

    Args:
        xb: The backend.
        directory: Created by the first save. Rank 0's path counts for all ranks.
        keep: How many of the highest steps to keep; all by default.
    """

    def __init__(
        self, xb: Backend, directory: str | os.PathLike[str], *, keep: int | None = None
    ) -> None:
        if not isinstance(xb, Backend):
            raise InvalidTypeError(
                "Checkpoints takes the backend first: Checkpoints(xb, directory)."
            )
        runtime_of(xb).require("state")
        self._xb = xb
        self._store = CheckpointDirectory(directory, keep=keep)

    def steps(self) -> list[int]:
        """Return the saved steps in rising order. Local."""
        return self._store.steps()

    def save(self, step: int, objects: Mapping[str, Any], *, extra: Any = None) -> None:
        """Save the objects and every rank's generators, atomically and durably. Collective.

        A failure on one rank raises on all, and leaves the earlier checkpoints as they were.
        Higher steps, which a rollback has abandoned, are set aside.

        Args:
            step: A whole number from 0 up. Saving a step again replaces it.
            objects: Models, their optimizers, and anything with `state_dict`, by name.
            extra: JSON values, tuples, numpy scalars, arrays and tensors. Rank 0's is kept.
        """
        xb = self._xb
        ranks = Ranks(runtime_of(xb), "Checkpoints.save", patient=True)
        given = _agreed(xb, "Checkpoints.save", objects, lambda: whole_number("step", step))
        with ExitStack() as stack:
            plans = ranks.each(lambda: given.open_maps(stack))
            entries, states, own_extra = ranks.each(
                lambda: (given.entries(plans), given.states(), detach(xb, extra, "extra"))
            )
            for name, plan in plans.items():
                state: Any = entries[name].state
                buffers = differing_buffers(ranks, plan, path_of(name))
                entries[name] = replace(entries[name], state={**state, "buffers": buffers})
            for name, own in states.items():
                entries[name] = stateful_entry(
                    given.things[name], gather_states(ranks, own), path_of(name)
                )
            entries[_EXTRA] = Entry("extra", state=own_extra.storable())
            entries[_RNG] = Entry("rng", state=ranks.gather(lambda: own_generators(xb)))
            sharded = any(plan.is_sharded for plan in plans.values())
            if sharded:
                for name, entry in entries.items():
                    arrays = {key: _in_step(ranks, array) for key, array in entry.arrays.items()}
                    entries[name] = replace(entry, arrays=arrays)
            files = ranks.each(lambda: SavePlan(entries))
            if sharded and ranks.rank != 0:
                files.rehearse()
            ranks.on_main(
                lambda: self._store.save(step, files, backend=xb.name, world_size=ranks.size)
            )

    def restore(
        self, objects: Mapping[str, Any], *, step: int | None = None, rng: bool = True
    ) -> Restored | None:
        """Load the newest sound checkpoint into the objects. Collective.

        Everything is checked before anything changes. A corrupt checkpoint is passed over with a
        warning, unless it was asked for by number or none is sound.

        Args:
            objects: All of the saved objects, or some of them, by the names they were saved under.
            step: The step to load, instead of the newest.
            rng: Whether to restore the generators. Where they cannot go on exactly, they are
                seeded from the checkpoint.

        Returns:
            What was restored, or None if there is no checkpoint at all.
        """
        xb = self._xb
        ranks = Ranks(runtime_of(xb), "Checkpoints.restore", patient=True)
        given = _agreed(
            xb,
            "Checkpoints.restore",
            objects,
            lambda: step if step is None else whole_number("step", step),
        )
        checkpoint = self._open(ranks, step)
        if checkpoint is None:
            return None
        with ExitStack() as stack:
            plans = ranks.each(lambda: given.open_maps(stack, writable=True))
            loads, changes, restored = ranks.each(
                lambda: _prepare(xb, given, plans, checkpoint, rng)
            )
            with tentatively(ranks, changes):
                ranks.each(lambda: [load() for load in loads])
        return restored

    def _open(self, ranks: Ranks, step: int | None) -> Checkpoint | None:
        """Let rank 0 choose and verify a checkpoint, and open that very one on every rank."""
        opened: list[Checkpoint] = []

        def choose() -> tuple[str, int, int] | None:
            found = self._store.newest() if step is None else self._store.open(step)
            if found is None:
                return None
            opened.append(found)
            return str(self._store.directory), found.step, found.fingerprint

        choice = ranks.on_main(choose)
        if choice is None:
            return None

        def follow() -> Checkpoint:
            directory, chosen, fingerprint = choice
            try:
                found = (
                    opened[0]
                    if opened
                    else CheckpointDirectory(directory).open(chosen, verify=False)
                )
            except NotFoundError:
                found = None
            if found is None or found.fingerprint != fingerprint:
                raise StorageError(
                    f"Rank {ranks.rank} does not see rank 0's checkpoint of step {chosen} in "
                    f"{directory}. Put the checkpoints on a file system that all ranks share."
                )
            return found

        return ranks.each(follow)


def _in_step(ranks: Ranks, array: Any) -> LazyArray:
    """Make the ranks meet before they gather a sharded array, so that none waits in vain."""

    def fetch() -> Any:
        ranks.gather(lambda: None)
        return array.read()

    return HeldArray(fetch, array.shape, array.dtype)


def _agreed(
    xb: Backend, call: str, objects: Mapping[str, Any], step: Callable[[], int | None]
) -> Objects:
    """Check the arguments, and that every rank passed the same."""
    checked: list[Objects] = []

    def describe() -> tuple[int | None, dict[str, str]]:
        checked.append(Objects(xb, objects))
        return step(), checked[0].kinds

    calls = Ranks(runtime_of(xb), call).gather(describe)
    for rank, theirs in enumerate(calls):
        if theirs != calls[0]:
            raise InvalidValueError(
                f"Rank 0 passed step {calls[0][0]} with {list(calls[0][1])}, but rank {rank} step "
                f"{theirs[0]} with {list(theirs[1])}. Pass the same on every rank."
            )
    return checked[0]


def _prepare(
    xb: Backend, given: Objects, plans: Mapping[str, WeightMap], checkpoint: Checkpoint, rng: bool
) -> tuple[list[Callable[[], None]], list[Change], Restored]:
    """Check every object. Return the loads that can no longer fail, and the changes that can."""
    saved = {k: v.kind for k, v in checkpoint.objects.items() if not k.startswith(RESERVED)}
    own_rank = xb.rank if checkpoint.world_size == xb.world_size else None
    loads, changes, exact = [], [], False
    for name, kind in given.kinds.items():
        if saved.get(name) != kind:
            held = ", ".join(f"{key!r} ({kind})" for key, kind in saved.items())
            raise InvalidValueError(
                f"{checkpoint.folder} holds no {kind} called {name!r}. It holds: {held}."
                + did_you_mean(name, saved.keys() - {name})
            )
    for name, plan in plans.items():
        load, extra_states = prepare_model(plan, checkpoint, name, own_rank)
        loads.append(load)
        for key, layer in plan.extra_state.items():
            path = f"The layer {key!r} of {path_of(name)}"
            changes.append(
                Change(path, layer.get_extra_state, layer.set_extra_state, extra_states[key])
            )
    for name, optimizer in given.of_kind("optimizer").items():
        loads.append(prepare_optimizer(xb, optimizer, plans, checkpoint, name))
    for name, thing in given.of_kind("state").items():
        changes.append(prepare_stateful(xb, thing, checkpoint, name))
    if rng:
        change, exact = prepare_generators(xb, checkpoint.state(_RNG), checkpoint.step)
        changes.append(change)
    extra = attach(xb, checkpoint.state(_EXTRA, unread))
    return loads, changes, Restored(checkpoint.step, extra, exact)
