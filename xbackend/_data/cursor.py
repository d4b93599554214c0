"""Where a `Loader` stands, and the stored form of that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from xbackend._base.arguments import whole_number
from xbackend._base.errors import InvalidValueError
from xbackend._base.seeds import check_seed

STATE_VERSION = 1


@dataclass
class Cursor:
    """A place in the global order.

    Attributes:
        seed: The order's seed; None until it is first needed.
        epoch: The epoch of the current pass, or of the next one.
        position: The global samples that have been handed out in this epoch.
        start: Where the next pass begins.
        is_restored: Whether it came from a state, and no more than a look has been taken since.
        fingerprint: Of a stream's items up to `position`.
        start_fingerprint: Of those up to `start`.
    """

    seed: int | None
    epoch: int = 0
    position: int = 0
    start: int = 0
    is_restored: bool = False
    fingerprint: str | None = None
    start_fingerprint: str | None = None

    def at_start(self) -> Cursor:
        """Return the cursor of a pass that begins now."""
        return replace(self, position=self.start, fingerprint=self.start_fingerprint)

    def next_epoch(self) -> Cursor:
        """Return the beginning of the epoch after this one."""
        return Cursor(self.seed, self.epoch + 1)

    def stored(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """Return the state, with the `facts` that give the position its meaning."""
        place = {"epoch": self.epoch, "position": self.position, "seed": self.seed}
        optional = {} if self.fingerprint is None else {"fingerprint": self.fingerprint}
        return {"version": STATE_VERSION, **place, **facts, **optional}

    @classmethod
    def restored(cls, state: Any, facts_at: Callable[[Cursor], Mapping[str, Any]]) -> Cursor:
        """Return the cursor of a state, if its facts still hold."""
        keys = {*state} if isinstance(state, Mapping) else set()
        if not keys >= {"version", "seed", "epoch", "position"}:
            raise InvalidValueError("This is no Loader's state. Pass what state_dict() returned.")
        if whole_number("The state's version", state["version"], 1) > STATE_VERSION:
            raise InvalidValueError(
                f"This Loader state has format version {state['version']}, and this xbackend reads "
                f"up to {STATE_VERSION}. Upgrade xbackend."
            )
        epoch, position = (whole_number(key, state[key]) for key in ("epoch", "position"))
        mark = None if state.get("fingerprint") is None else str(state["fingerprint"])
        cursor = cls(check_seed(state["seed"]), epoch, position, position, True, mark, mark)
        for name, now in facts_at(cursor).items():
            if state.get(name) != now:
                raise InvalidValueError(
                    f"The Loader's {name.replace('_', ' ')} was {state.get(name)} when this state "
                    f"was saved, and is {now} now, so the remaining samples are unknown. Restore "
                    "the earlier set-up, or leave the loader's state out and call set_epoch()."
                )
        return cursor
