"""A restore: all ranks open and verify one checkpoint, check it against the objects, and load."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.arguments import did_you_mean
from xbackend._base.errors import InvalidValueError, NotFoundError, StorageError
from xbackend._checkpoints import frozen
from xbackend._checkpoints.generators import prepare_generators
from xbackend._checkpoints.models import Fit, ModelLoad
from xbackend._checkpoints.objects import EXTRA, RESERVED, RNG, Objects
from xbackend._checkpoints.optimizers import OptimizerLoad
from xbackend._checkpoints.shards import OpenModel
from xbackend._checkpoints.stateful import Change, prepare_stateful, tentatively
from xbackend._checkpoints.values import attach, path_of, unread, warn_of_layout
from xbackend._dist.ranks import Ranks
from xbackend._storage import Checkpoint, CorruptCheckpointError, Search
from xbackend._storage.faults import MovedError
from xbackend._weights import LoadReport, transforms
from xbackend._weights.live import fill_tensors


@dataclass(frozen=True)
class Restored:
    """What `Checkpoints.restore` found.

    Attributes:
        step: The step that was saved.
        extra: The `extra` that was saved with it.
        exact: Whether the generators go on where they were, so that the job continues bit for bit.
            It takes the same framework, world size and type of device, and `rng=True`.
        reports: For each model, by its name, what `strict=False` left out.
    """

    step: int
    extra: Any
    exact: bool
    reports: Mapping[str, LoadReport] = field(default_factory=dict, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"reports": {}} | state)  # The first release's pickles have no reports.


def open_together(
    ranks: Ranks, search: Search, folders_of: Callable[[Any, str], list[Any]], place: Any
) -> Checkpoint | None:
    """Let rank 0 choose a checkpoint, and each rank verify a share of it, until one is sound.

    `folders_of` turns rank 0's `place` and the name of a step into the folders to try here.
    """
    opened: list[Checkpoint] = []

    def choose() -> tuple[Any, str, str] | None:
        opened[:] = filter(None, [search.next()])
        return (place, opened[0].folder.name, opened[0].fingerprint) if opened else None

    def verify() -> str | None:
        """Return what is wrong with this rank's share, or "" if the choice is out of date."""
        assert choice is not None
        if ranks.rank:
            opened[:] = [_follow(ranks.rank, folders_of(*choice[:2]), choice[2])]
        try:
            opened[0].verify(ranks.rank, ranks.size)
        except MovedError:
            return ""
        except CorruptCheckpointError as error:
            return str(error)
        return None

    while (choice := ranks.on_main(choose)) is not None:
        faults = [fault for fault in ranks.gather(verify) if fault is not None]
        if not faults:
            ranks.on_main(lambda: search.accept(opened[0]))  # A warning may be set to raise.
            return opened[0]
        if all(faults) and ranks.rank == 0:
            search.reject(opened[0].step, faults[0])
    return None


def _follow(rank: int, folders: list[Path], fingerprint: str) -> Checkpoint:
    for folder in folders:
        try:
            checkpoint = Checkpoint(folder)
        except (CorruptCheckpointError, MovedError, NotFoundError):
            continue
        if checkpoint.fingerprint == fingerprint:
            return checkpoint
    raise StorageError(
        f"Rank {rank} does not see rank 0's checkpoint {folders[0]}. Put the checkpoints on a file "
        "system that all ranks share or in an object store, or give each rank a copy."
    )


class Load:
    """A checkpoint that has been checked against the objects on this rank, with nothing changed."""

    def __init__(
        self,
        xb: Backend,
        given: Objects,
        models: Mapping[str, OpenModel],
        checkpoint: Checkpoint,
        fit: Fit,
        rng: bool,
    ) -> None:
        self._xb, self._given = xb, given
        _require_objects(given, checkpoint)
        self._models = {
            name: ModelLoad(each, checkpoint, name, fit) for name, each in models.items()
        }
        transforms.require_matches(
            fit.transform, [k for m in self._models.values() for k in m.keys]
        )
        self._has_frozen = any(load.has_frozen for load in self._models.values())
        self._changes = []
        for name, load in self._models.items():
            for key, state in load.extra_states.items():
                layer, path = (
                    models[name].plan.extra_state[key],
                    f"The layer {key!r} of {path_of(name)}",
                )
                self._changes.append(
                    Change(path, layer.get_extra_state, layer.set_extra_state, state)
                )
        self._optimizers = [
            OptimizerLoad(xb, optimizer, name, checkpoint, models, self._models, fit.strict)
            for name, optimizer in given.of_kind("optimizer").items()
        ]
        own = [
            prepare_stateful(xb, t, checkpoint, name) for name, t in given.of_kind("state").items()
        ]
        self._changes += own
        exact = False
        if rng:
            change, exact = prepare_generators(xb, checkpoint, RNG)
            self._changes.append(change)
        extra = attach(xb, checkpoint.state(EXTRA, unread))
        if checkpoint.backend != xb.name:
            shapes = [w.shape for model in models.values() for w in model.plan.weights.values()]
            for path, value in (*((change.path, change.state) for change in own), ("extra", extra)):
                warn_of_layout(xb, checkpoint.backend, path, value, shapes)
        if not checkpoint.manifest.finite:
            warnings.warn(
                f"Step {checkpoint.step} has trained weights that are not finite. Restore an "
                "earlier one with step=; the newest finite checkpoint is never pruned.",
                RuntimeWarning,
                stacklevel=2,
            )
        reports = {name: load.found.report for name, load in self._models.items()}
        self._restored = Restored(checkpoint.step, extra, exact, reports)

    def apply(self, ranks: Ranks) -> Restored:
        """Make the checks that need all ranks, and then change the objects. Collective."""
        if self._has_frozen:
            held = {
                (name, key): live
                for name, load in self._models.items()
                for key, (live, _) in load.frozen.items()
            }
            digests = frozen.digests(ranks, held)
            ranks.each(lambda: self._check_frozen(digests))
        with tentatively(ranks, self._changes):
            ranks.each(self._fill)
        return self._restored

    def _check_frozen(self, digests: dict[tuple[str, str], str]) -> None:
        for name, load in self._models.items():
            load.check_frozen(name, digests)

    def _fill(self) -> None:
        for name, load in self._models.items():
            fill_tensors(self._xb, load.pairs)
            model = self._xb.unwrap(self._given.things[name])
            runtime_of(self._xb).hooks.xb_state_loaded(thing=model)
        for optimizer in self._optimizers:
            optimizer.apply()


def _require_objects(given: Objects, checkpoint: Checkpoint) -> None:
    saved = {k: v.kind for k, v in checkpoint.objects.items() if not k.startswith(RESERVED)}
    for name, kind in given.kinds.items():
        if saved.get(name) != kind:
            held = ", ".join(f"{key!r} ({kind})" for key, kind in saved.items())
            raise InvalidValueError(
                f"{checkpoint.folder} holds no {kind} called {name!r}. It holds: {held}."
                + did_you_mean(name, saved.keys() - {name})
            )
