"""`xb.dist`."""

from __future__ import annotations

import atexit
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from xbackend._base.addresses import Address
from xbackend._base.arguments import whole_number
from xbackend._base.devices import Device
from xbackend._base.errors import ExecutionError, InvalidValueError
from xbackend._front import joining
from xbackend._front.channel import Channel
from xbackend._front.claims import Claims, warn_of_conflicts
from xbackend._front.identity import Identity
from xbackend._front.placement import Placement
from xbackend._front.reducing import Reducer
from xbackend._front.registry import Loaded

_Value = TypeVar("_Value")


class Dist:
    """The collectives. With one process they work without a group.

    A call that fails on one rank raises on all, and so do calls that do not match.
    """

    def __init__(self, backend: Loaded, identity: Identity, placement: Placement) -> None:
        self._backend = backend
        self._hooks = backend.hooks
        self._identity = identity
        self._placement = placement
        self._timeout = 1800.0
        self._address: Address | None = None  # set once we have made a group
        self._live: Channel | None = None
        self._taking_turns = False
        self._claims = Claims()
        atexit.register(self._at_exit, os.getpid())

    def barrier(self) -> None:
        """Wait for every rank. Collective."""
        self._exchange("barrier", lambda: None)

    def all_reduce(self, x: Any, op: str = "sum") -> Any:
        """Return the `sum`, `mean`, `min` or `max` of `x` over the ranks. Collective.

        `x` is a number, a tensor, an array, or a nest of them, and stays as it is. Results keep
        their dtype and device and have no graph; but the mean of integers is float64, and the sum
        of bools is an int64 count.
        """
        return Reducer(self._backend, self._channel("all_reduce"), self._exchange).all_reduce(x, op)

    def all_gather(self, tensor: Any) -> Any:
        """Join the ranks' tensors along axis 0, in rank order. Collective.

        Lengths may differ, and a 0-d tensor counts as one row. The data passes through the host.
        """
        return Reducer(self._backend, None, self._exchange).all_gather(tensor)

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        """Return rank `src`'s `obj`, which may be anything that pickles. Collective."""

        def offer() -> tuple[int, _Value | None]:
            rank, size = self._identity.rank_and_size()
            return whole_number("src", src, 0, size - 1), obj if rank == src else None

        offers = self._exchange("broadcast", offer)
        if len(sources := {source for source, _ in offers}) > 1:
            raise InvalidValueError(
                f"broadcast got src={sorted(sources)} from the ranks. Pass the same on every rank."
            )
        return offers[src][1]  # type: ignore[return-value]

    def gather_objects(self, obj: _Value) -> list[_Value]:
        """Return every rank's `obj`, in rank order, on every rank. Collective."""
        return self._exchange("gather_objects", lambda: obj)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Run the block on rank 0, and only then on the others. Collective.

        If rank 0 raises, the others raise too. The block may make no other collective call.
        """
        channel = None if self._taking_turns else self._channel("main_first")
        if channel is None:
            yield
            return
        if channel.rank != 0:
            self._exchange("main_first", lambda: None)
        self._taking_turns = True
        try:
            yield
        except BaseException as error:
            if channel.rank == 0 and not isinstance(error, KeyboardInterrupt):
                channel.report("main_first", error, self._timeout)
            raise
        finally:
            self._taking_turns = False
        if channel.rank == 0:
            self._exchange("main_first", lambda: None)

    def shutdown(self) -> None:
        """Leave the process group, if there is one. Every rank calls it; it does not wait."""
        self._live = None
        if self._hooks.xb_process_group() is not None:
            self._hooks.xb_leave()

    def _exchange(
        self, call: str, make: Callable[[], _Value], *, patient: bool = False
    ) -> list[_Value]:
        """Return every rank's `make()`; if one raises, all do. Collective.

        A `patient` exchange has no time limit, but still notices a peer's death.
        """
        channel = self._channel(call)
        if channel is None:
            return [make()]
        claims = self._claims.take()
        timeout = math.inf if patient else self._timeout
        replies = channel.exchange(call, lambda: (make(), claims), timeout)
        warn_of_conflicts([theirs for _, theirs in replies])
        return [value for value, _ in replies]

    def _channel(self, call: str) -> Channel | None:
        live = self._hooks.xb_process_group()
        size = (live or self._identity.rank_and_size())[1]
        if size == 1:
            return None
        if self._taking_turns or self._identity.native_worker() is not None:
            where = "main_first" if self._taking_turns else "a loader's worker"
            raise ExecutionError(
                f"{call} is collective and cannot run inside {where}. Move it out."
            )
        if live is None:
            raise ExecutionError(
                f"{call} needs all {size} processes of this job, but no {self._backend.name} "
                "process group has been joined. Call xb.setup() first."
            )
        if self._live is None or (self._live.rank, self._live.world_size) != live:
            self._live = Channel(self._backend, *live, self._placement.own())
        return self._live

    def _join(self, device: Device, timeout: float) -> None:
        place = self._identity.place()
        if self._hooks.xb_process_group() is None and place.world_size > 1:
            self._address = self._address or joining.first_address(self._backend, place, timeout)
            self._placement.activate(device)  # NCCL binds to the current device
            joining.join(self._backend, place, self._address, device, timeout)
            self._live = Channel(self._backend, place.rank, place.world_size, device)
            self._live.introduce()
        self._timeout = timeout

    def _at_exit(self, pid: int) -> None:
        if pid != os.getpid() or self._live is None or self._hooks.xb_process_group() is None:
            return
        if hasattr(sys, "last_value"):  # an uncaught exception, which other machines cannot see
            self._live.meeting.abandon(self._live.rank)
        elif self._address is not None:
            self.shutdown()
