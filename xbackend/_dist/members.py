"""The ranks that a call or a tool works among: the whole job, or one group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from numpy.typing import NDArray

from xbackend._base.errors import InvalidValueError
from xbackend._dist.channel import Channel, Offer
from xbackend._dist.world import Subgroup, world_of
from xbackend._runtime import Runtime

_Value = TypeVar("_Value")


class Members:
    """A group as the inside sees it. `members_of` returns it; it pickles, for loader workers.

    Attributes:
        whole: Whether it is the whole job, whose rank and size may change until that is joined.
    """

    def __init__(self, runtime: Runtime, part: Subgroup | None = None, own: int = 0) -> None:
        self.runtime = runtime
        self.whole = part is None
        self._part = part
        self._own = own  # this process's rank in the job
        if part is not None and own not in part.ranks:
            raise InvalidValueError(
                f"Rank {own} is not in this group"
                + (f", whose ranks are {list(part.ranks)}" if part.ranks else "")
                + ". Give each rank a group that it belongs to."
            )
        if part is not None and part.native is not None:
            world_of(runtime).natives[part.ranks] = part.native

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.runtime, self._part and self._part.ranks, self._own)

    @property
    def rank(self) -> int:
        """This process's position in the group."""
        if self._part is None:
            return self.runtime.identity.rank_and_size()[0]
        return self._part.ranks.index(self._own)

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        if self._part is None:
            return self.runtime.identity.rank_and_size()[1]
        return len(self._part.ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        """Each member's rank in the job."""
        return tuple(range(self.size)) if self._part is None else self._part.ranks

    @property
    def native(self) -> Any:
        """The framework's group, or None for the whole job. A group of one may have none."""
        return self._part and self._part.native

    def exchange(
        self, call: str, make: Callable[[], _Value], *, patient: bool = False
    ) -> list[_Value]:
        """Return every member's `make()`; if one raises, all do. Collective."""
        return list(self.settle(call, lambda: Offer(make()), patient=patient))

    def settle(
        self, call: str, make: Callable[[], Offer], *, patient: bool = False
    ) -> list[Any] | NDArray[Any]:
        """Return the sum of the members' numbers if their terms agree, and else their values."""
        if "dist" not in self.runtime.capabilities and self.size == 1:
            return [make().value]
        return world_of(self.runtime).settle(call, make, self._part, patient=patient)

    def alike(self, call: str, setting: str, make: Callable[[], _Value]) -> _Value:
        """Return `make()`, which must have the same `repr` on all members. Collective."""
        own: list[_Value] = []

        def offer() -> Offer:
            own.append(make())
            return Offer(own[0], repr(own[0]))

        if isinstance(values := self.settle(call, offer), list):
            require_same(call, setting, values, self.ranks)
        return own[0]

    def channel(self, call: str) -> Channel | None:
        """Return the members' channel, or None if this process is the only one."""
        return world_of(self.runtime).channel(call, self._part)

    def main_first(self) -> AbstractContextManager[None]:
        """Do `Dist.main_first`."""
        return world_of(self.runtime).main_first(self._part)


def require_same(call: str, setting: str, values: Sequence[object], ranks: Sequence[int]) -> None:
    """Refuse a setting that differs between the ranks."""
    for rank, value in zip(ranks, values, strict=True):
        if repr(value) != repr(values[0]):  # NaN is alike too
            raise InvalidValueError(
                f"{call} got {setting}={values[0]!r} on rank {ranks[0]} and {setting}={value!r} "
                f"on rank {rank}. Pass the same on every rank."
            )


def _unpickled(runtime: Runtime, ranks: tuple[int, ...] | None, own: int) -> Members:
    if ranks is None:
        return Members(runtime)
    live = runtime.hooks.xb_process_group()
    if live is None:  # as in a spawned loader worker
        return Members(runtime, Subgroup(ranks, None), own)
    return Members(runtime, Subgroup(ranks, world_of(runtime).natives.get(ranks)), live[0])
