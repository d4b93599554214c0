"""Work that the ranks do in step, for the tools. One process needs no dist hooks for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from xbackend._dist.world import world_of
from xbackend._runtime import Runtime

_Value = TypeVar("_Value")


class Ranks:
    """The ranks in one collective `call`. If `patient`, they wait for each other without limit."""

    def __init__(self, runtime: Runtime, call: str, *, patient: bool = False) -> None:
        self._runtime = runtime
        self._call = call
        self._patient = patient
        self.rank, self.size = runtime.identity.rank_and_size()

    def gather(self, work: Callable[[], _Value]) -> list[_Value]:
        """Return every rank's `work()`. If one raises, all do."""
        if self.size == 1:
            return [work()]
        return world_of(self._runtime).exchange(self._call, work, patient=self._patient)

    def each(self, work: Callable[[], _Value]) -> _Value:
        """Return this rank's `work()`, once it has succeeded on every rank."""
        results: list[_Value] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def on_main(self, work: Callable[[], _Value]) -> _Value | None:
        """Return rank 0's `work()` on every rank."""
        return self.gather(work if self.rank == 0 else lambda: None)[0]
