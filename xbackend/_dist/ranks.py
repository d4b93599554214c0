"""Work that the ranks do in step, for the tools. One process needs no dist hooks for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from xbackend._dist.channel import Offer
from xbackend._dist.groups import members_of
from xbackend._dist.world import DEFAULT_TIMEOUT, world_of
from xbackend._runtime import Runtime

_Value = TypeVar("_Value")


class Ranks:
    """The ranks of `group` in one collective `call`.

    If `patient`, they wait for each other for as long as their processes run. Only `gather` costs
    a rank more as the ranks grow in number, and only if their values differ.
    """

    def __init__(
        self, runtime: Runtime, call: str, *, patient: bool = False, group: object = None
    ) -> None:
        self._members = members_of(runtime, group)
        self._call = call
        self._patient = patient
        self.rank, self.size = self._members.rank, self._members.size

    @property
    def timeout(self) -> float:
        """The seconds that `setup` allows for waiting."""
        return DEFAULT_TIMEOUT if self.size == 1 else world_of(self._members.runtime).timeout

    def ended(self) -> list[int]:
        """Return the ranks of the job that are known to have ended. Local, from any thread."""
        return [] if self.size == 1 else world_of(self._members.runtime).ended()

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Return every rank's `work()`. If one raises, all do. Equal values may be one object."""
        if self.size == 1:
            return [work()]
        return self._members.exchange(self._call, work, patient=self._patient)

    def each(self, work: Callable[[], _Value]) -> _Value:
        """Return this rank's `work()`, once it has succeeded on every rank."""
        results: list[_Value] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def on_main(self, work: Callable[[], _Value]) -> _Value | None:
        """Return rank 0's `work()` on every rank."""
        return self.gather(work if self.rank == 0 else lambda: None)[0]

    def any(self, flag: bool) -> bool:
        """Tell whether `flag` is true on any rank."""
        if self.size == 1:
            return bool(flag)
        offer = Offer(bool(flag), "any", (bool(flag),))
        return any(self._members.settle(self._call, lambda: offer, patient=self._patient))

    def add_up(self, work: Callable[[], Mapping[str, float]]) -> dict[str, float]:
        """Return the float64 sum of each name in the ranks' `work()`. A rank may lack a name."""
        names: list[str] = []

        def offer() -> Offer:
            own = dict(work())
            names.extend(sorted(own))
            return Offer(own, repr(names), [own[name] for name in names])

        found = self._members.settle(self._call, offer, patient=self._patient)
        if not isinstance(found, list):
            return dict(zip(names, found.tolist(), strict=True))
        everyones = sorted({name for theirs in found for name in theirs})
        return {name: float(sum(theirs.get(name, 0) for theirs in found)) for name in everyones}
