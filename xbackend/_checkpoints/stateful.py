"""Anything else with a `state_dict`: loaders, metrics, schedulers and users' own objects."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from xbackend._backend import Backend, runtime_of
from xbackend._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    describe_error,
)
from xbackend._checkpoints.values import Detached, attach, path_of, unread
from xbackend._data import Loader
from xbackend._dist.ranks import Ranks
from xbackend._metrics import Metrics, regrouped_state
from xbackend._plugins.discovery import catalogue
from xbackend._storage import Checkpoint, Entry


class Change(NamedTuple):
    """A new state for an object that can only be checked by trying it."""

    path: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    state: Any


def setter_of(thing: Any, path: str) -> Callable[[Any], object]:
    """Return the method that loads a state, under torch's name or Paddle's."""
    setter = getattr(thing, "load_state_dict", None) or getattr(thing, "set_state_dict", None)
    if isinstance(thing, type) or not (
        callable(setter) and callable(getattr(thing, "state_dict", None))
    ):
        raise InvalidTypeError(
            f"Cannot store {path}: a {type(thing).__name__} is no model or optimizer, and lacks "
            "state_dict() or load_state_dict(). Pass plain values as extra=."
        )
    found: Callable[[Any], object] = setter
    return found


def _native_class(thing: Any) -> str | None:
    """Name the framework's class that `thing` is or derives from, whose state no other can read."""
    owners = {
        package: name
        for name, found in catalogue().descriptors.items()
        for package in (found.framework, *found.packages)
    }
    for base in type(thing).__mro__:
        if hasattr(base, "state_dict") and (owner := owners.get(base.__module__.partition(".")[0])):
            return f"{owner}'s {base.__name__}"
    return None


def stateful_entry(thing: Any, state: Detached, path: str) -> Entry:
    """Describe an object by this rank's state."""
    stored = {"native_class": _native_class(thing), "ranks": [state.storable()]}
    return Entry("state", state=stored, path=path)


def prepare_stateful(xb: Backend, thing: Any, checkpoint: Checkpoint, name: str) -> Change:
    """Choose this rank's state."""
    path = path_of(name)
    saved, live_class = checkpoint.state(name, unread), _native_class(thing)
    if saved["native_class"] != live_class:
        crosses = checkpoint.backend != xb.name
        raise (UnsupportedError if crosses else InvalidValueError)(
            f"{path} was saved from {saved['native_class'] or 'a plain object'}, and cannot resume "
            f"as {live_class or 'a plain object'}. Leave it out of the objects; for a rate "
            "that crosses frameworks, use xbackend.schedules with xb.train.set_lr."
        )

    def state_of(rank: int) -> Any:
        if len(saved["ranks"]) > 1:  # In version 1, rank 0 wrote them for all.
            return attach(xb, saved["ranks"][rank])
        own = rank and checkpoint.state(name, unread, rank=rank)
        return attach(xb, (own or saved)["ranks"][0])

    if checkpoint.world_size == xb.world_size:
        state = state_of(xb.rank)
    elif isinstance(thing, Metrics):
        state = regrouped_state(thing, lambda: [*map(state_of, range(checkpoint.world_size))], path)
    else:
        state = state_of(0)
        differs = len(saved["ranks"]) > 1 or checkpoint.objects[name].differs
        if differs and not isinstance(thing, Loader):
            warnings.warn(
                f"{path} differed between the {checkpoint.world_size} ranks that saved it. Each of "
                f"the {xb.world_size} ranks now gets rank 0's state.",
                RuntimeWarning,
                stacklevel=2,
            )

    def load(new: Any) -> None:
        setter_of(thing, path)(new)
        runtime_of(xb).hooks.xb_state_loaded(thing=thing)

    return Change(path, thing.state_dict, load, state)


@contextmanager
def tentatively(ranks: Ranks, changes: list[Change]) -> Iterator[None]:
    """Apply the changes on every rank; if any rank fails, or the block does, undo them all."""
    with ExitStack() as undo:

        def apply() -> None:
            for change in changes:
                undo.callback(change.set, copy.deepcopy(change.get()))
                try:
                    change.set(change.state)
                except Exception as error:
                    raise InvalidValueError(
                        f"{change.path} refused its saved state, so nothing was restored. "
                        f"{describe_error(error)}"
                    ) from error

        ranks.each(apply)
        yield
        undo.pop_all()
