"""How the ranks of a save or a restore keep in step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from xbackend._formats.copying import Array
from xbackend._formats.lazy import HeldArray, LazyArray
from xbackend._front.backend import Backend

_Value = TypeVar("_Value")


class Ranks:
    """The ranks in one collective `call`."""

    def __init__(self, xb: Backend, call: str) -> None:
        self._xb = xb
        self._call = call
        self.rank, self.size = xb.rank, xb.world_size

    def gather(self, work: Callable[[], _Value], *, patient: bool = True) -> list[_Value]:
        """Return every rank's `work()`, however long the disk takes. If one raises, all do."""
        if self.size == 1:
            return [work()]
        return self._xb.dist._exchange(self._call, work, patient=patient)

    def each(self, work: Callable[[], _Value]) -> _Value:
        """Return this rank's `work()`, once it has succeeded on every rank."""
        results: list[_Value] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def on_main(self, work: Callable[[], _Value]) -> _Value | None:
        """Return rank 0's `work()` on every rank."""
        return self.gather(work if self.rank == 0 else lambda: None)[0]

    def in_step(self, array: LazyArray) -> LazyArray:
        """Make the ranks meet before they gather a sharded array, so that none waits in vain."""

        def fetch() -> Array:
            self.gather(lambda: None)
            return array.read()

        return HeldArray(fetch, array.shape, array.dtype)
