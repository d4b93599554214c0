"""Anything else with a `state_dict`: loaders, metrics, schedulers and users' own objects."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from xbackend._backend import Backend
from xbackend._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    describe_error,
)
from xbackend._checkpoints.values import Detached, attach, path_of, unread
from xbackend._data import Loader
from xbackend._dist.ranks import Ranks
from xbackend._metrics import Metrics, merge_states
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
    owners = {found.framework: name for name, found in catalogue().descriptors.items()}
    for base in type(thing).__mro__:
        if hasattr(base, "state_dict") and (owner := owners.get(base.__module__.partition(".")[0])):
            return f"{owner}'s {base.__name__}"
    return None


def gather_states(ranks: Ranks, own: Detached) -> list[Detached]:
    """Return each rank's state, or just one if they are all alike."""
    if ranks.size == 1 or len(set(ranks.gather(own.fingerprint))) == 1:
        return [own]
    return ranks.gather(lambda: own)


def stateful_entry(thing: Any, states: list[Detached], path: str) -> Entry:
    """Describe an object by its ranks' states."""
    state = {"native_class": _native_class(thing), "ranks": [each.storable() for each in states]}
    return Entry("state", state=state, path=path)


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
    states = saved["ranks"] * (checkpoint.world_size // len(saved["ranks"]))
    if checkpoint.world_size == xb.world_size:
        state = attach(xb, states[xb.rank])
    elif isinstance(thing, Metrics):
        state = merge_states([attach(xb, each) for each in states] if xb.is_main else [])
    else:
        state = attach(xb, states[0])
        if len(saved["ranks"]) > 1 and not isinstance(thing, Loader):
            warnings.warn(
                f"{path} differed between the {len(states)} ranks that saved it. Each of the "
                f"{xb.world_size} ranks now gets rank 0's state.",
                RuntimeWarning,
                stacklevel=2,
            )
    return Change(path, thing.state_dict, setter_of(thing, path), state)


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
