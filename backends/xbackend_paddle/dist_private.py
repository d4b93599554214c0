"""What the dist hooks need of Paddle's private API."""

from __future__ import annotations

import itertools
import math
import socket
import time
import zlib
from ipaddress import IPv4Address
from typing import Any

import paddle

from xbackend_paddle import store_client

_core = paddle.base.core
_groups = itertools.count()
_FIRST_ID = 1 << 30  # far above the ids that Paddle counts out

SUM = _core.ReduceOp.SUM
Group = paddle.distributed.communication.group.Group


def has_gloo() -> bool:
    """Tell whether this build of Paddle has gloo."""
    return hasattr(_core, "ProcessGroupGloo")


def _fresh_store(name: str, serves: bool, timeout: float) -> Any:
    """Return a store for one new gloo group, which one of its ranks `serves`.

    All of Paddle's gloo groups post their addresses under the same keys. In a store that an earlier
    group has used, a quick rank reads a stale address, and fails to connect.
    """
    if serves:
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        store = _core.TCPStore("127.0.0.1", port, True, 0, math.ceil(timeout))
        store_client.add(name, int(IPv4Address(store_client.own_host())) << 16 | port)
        return store
    deadline = time.monotonic() + timeout
    while not (posted := store_client.add(name, 0)):
        if time.monotonic() > deadline:
            raise TimeoutError("timed out waiting for the group's first rank")
        time.sleep(0.01)
    address = IPv4Address(posted >> 16)
    host = store_client.store_address()[0] if address.is_loopback else str(address)
    return _core.TCPStore(host, posted & 0xFFFF, False, 0, math.ceil(timeout))


def gloo_twin(group: Any, name: str, timeout: float) -> Any:
    """Connect a group's ranks over gloo. Unlike `new_group`, it involves no other rank."""
    identity = _FIRST_ID + zlib.crc32(name.encode()) % _FIRST_ID
    store = _fresh_store(f"{name}/store", group.rank == 0, timeout)
    return _core.ProcessGroupGloo.create(store, group.rank, group.nranks, identity)


def new_group(ranks: list[int], timeout: float) -> Any:
    """Do Paddle's `new_group`, which on gloo is safe only with a store of its own."""
    collective, job = paddle.distributed.collective, paddle.distributed.get_group()
    name, shared = f"xbackend/group/{next(_groups)}", collective._default_store
    if job.backend == "GLOO" and job.rank in ranks:
        collective._set_default_store(_fresh_store(name, job.rank == ranks[0], timeout))
    try:
        return paddle.distributed.new_group(ranks)
    finally:
        collective._set_default_store(shared)


def revive_group() -> bool:
    """Bring back a destroyed default group, which `init_parallel_env` returns but leaves dead."""
    collective = paddle.distributed.collective
    group = collective._get_group_map_by_name().get(collective._default_group_name)
    if group is not None:
        paddle.distributed.communication.group._add_new_group(group)
    return group is not None
