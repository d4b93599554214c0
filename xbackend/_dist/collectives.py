"""`xb.dist`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from xbackend._base.arguments import whole_number
from xbackend._base.errors import InvalidValueError
from xbackend._dist.reductions import Reducer
from xbackend._dist.world import world_of
from xbackend._runtime import Runtime

_Value = TypeVar("_Value")


class Dist:
    """The collectives. With one process they work without a group.

    A call that fails on one rank raises on all, and so do calls that do not match.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._backend = runtime.loaded
        self._identity = runtime.identity
        self._world = world_of(runtime)

    def barrier(self) -> None:
        """Wait for every rank. Collective."""
        self._world.exchange("barrier", lambda: None)

    def all_reduce(self, x: Any, op: str = "sum") -> Any:
        """Return the `sum`, `mean`, `min` or `max` of `x` over the ranks. Collective.

        `x` is a number, a tensor, an array, or a nest of them, and stays as it is. Results keep
        their dtype and device and have no graph; but the mean of integers is float64, and the sum
        of bools is an int64 count.
        """
        return Reducer(
            self._backend, self._world.channel("all_reduce"), self._world.exchange
        ).all_reduce(x, op)

    def all_gather(self, tensor: Any) -> Any:
        """Join the ranks' tensors along axis 0, in rank order. Collective.

        Lengths may differ, and a 0-d tensor counts as one row. The data passes through the host.
        """
        return Reducer(self._backend, None, self._world.exchange).all_gather(tensor)

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        """Return rank `src`'s `obj`, which may be anything that pickles. Collective."""

        def offer() -> tuple[int, _Value | None]:
            rank, size = self._identity.rank_and_size()
            return whole_number("src", src, 0, size - 1), obj if rank == src else None

        offers = self._world.exchange("broadcast", offer)
        if len(sources := {source for source, _ in offers}) > 1:
            raise InvalidValueError(
                f"broadcast got src={sorted(sources)} from the ranks. Pass the same on every rank."
            )
        return offers[src][1]  # type: ignore[return-value]

    def gather_objects(self, obj: _Value) -> list[_Value]:
        """Return every rank's `obj`, in rank order, on every rank. Collective."""
        return self._world.exchange("gather_objects", lambda: obj)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Run the block on rank 0, and only then on the others. Collective.

        If rank 0 raises, the others raise too. The block may make no other collective call.
        """
        with self._world.main_first():
            yield

    def shutdown(self) -> None:
        """Leave the process group, if there is one. Every rank calls it; it does not wait."""
        self._world.leave()
