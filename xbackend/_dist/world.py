"""This process's membership of its job: joining, exchanging values, and leaving."""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from xbackend._base.devices import Device
from xbackend._base.errors import ExecutionError
from xbackend._cluster.addresses import Address, free_port, master_address
from xbackend._cluster.launchers import Topology
from xbackend._cluster.roll_call import roll_call
from xbackend._dist import rendezvous
from xbackend._dist.channel import Channel
from xbackend._dist.claims import Claims, warn_of_conflicts
from xbackend._plugins import registry
from xbackend._runtime import Runtime, runtime_named

_Value = TypeVar("_Value")


@functools.cache
def world_of(runtime: Runtime) -> World:
    """Return the one `World` of a backend that has the dist hooks."""
    runtime.require("dist")
    return World(runtime)


class World:
    """All the ranks of the job. One process needs no group."""

    def __init__(self, runtime: Runtime) -> None:
        self._backend = runtime.loaded
        self._hooks = runtime.hooks
        self._identity = runtime.identity
        self._placement = runtime.placement
        self._timeout = 1800.0
        self._address: Address | None = None  # set once we have made a group
        self._live: Channel | None = None
        self._taking_turns = False
        self.claims = Claims()
        atexit.register(self._at_exit, os.getpid())

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Do `Dist.main_first`."""
        channel = None if self._taking_turns else self.channel("main_first")
        if channel is None:
            yield
            return
        if channel.rank != 0:
            self.exchange("main_first", lambda: None)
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
            self.exchange("main_first", lambda: None)

    def leave(self) -> None:
        """Leave the process group, if there is one. Every rank calls it; it does not wait."""
        self._live = None
        if self._hooks.xb_process_group() is not None:
            self._hooks.xb_leave()

    def exchange(
        self, call: str, make: Callable[[], _Value], *, patient: bool = False
    ) -> list[_Value]:
        """Return every rank's `make()`; if one raises, all do. Collective.

        A `patient` exchange has no time limit, but still notices a peer's death.
        """
        channel = self.channel(call)
        if channel is None:
            return [make()]
        claims = self.claims.take()
        timeout = math.inf if patient else self._timeout
        replies = channel.exchange(call, lambda: (make(), claims), timeout)
        warn_of_conflicts([theirs for _, theirs in replies])
        return [value for value, _ in replies]

    def channel(self, call: str) -> Channel | None:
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

    def join(self, device: Device, timeout: float) -> None:
        place = self._identity.place()
        if self._hooks.xb_process_group() is None and place.world_size > 1:
            self._address = self._address or self._first_address(place, timeout)
            self._placement.activate(device)  # NCCL binds to the current device
            rendezvous.join(self._backend, place, self._address, device, timeout)
            self._live = Channel(self._backend, place.rank, place.world_size, device)
            self._live.introduce()
        self._timeout = timeout

    def _first_address(self, place: Topology, timeout: float) -> Address:
        """Return where the job's store is to be, once all ranks are ready for it."""
        address = master_address(place)
        for other in registry.imported_besides(self._backend.name):
            if "dist" in other.capabilities and other.hooks.xb_process_group() is not None:
                # The other framework's store has the launcher's port.
                port = world_of(runtime_named(other.name)).exchange("setup", free_port)[0]
                return address._replace(port=port, store_is_running=False)
        if not address.store_is_running:
            roll_call(address, place.rank, place.world_size, timeout)
        return address

    def _at_exit(self, pid: int) -> None:
        if pid != os.getpid() or self._live is None or self._hooks.xb_process_group() is None:
            return
        if hasattr(sys, "last_value"):  # an uncaught exception, which other machines cannot see
            self._live.meeting.abandon(self._live.rank)
        elif self._address is not None:
            self.leave()
