"""Connections of our own to the default group's store.

torch's client makes every thread wait for the one that is using it, and prints a C++ stack when the
store is gone, as it is whenever rank 0 finishes first. A heartbeat can do with neither.
"""

from __future__ import annotations

import functools
import socket
import struct
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from xbackend_torch import dist_private

_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
_ADD = 4

TCP_OPTIONS = {"use_libuv": False} if sys.platform == "win32" else {}  # its wheels lack libuv


def _server() -> tuple[str, int] | None:
    """Return the store's address, unless it is a file or of another kind."""
    store = dist_private.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def own_store(timeout: timedelta) -> Any:
    """Return a store that does not keep the server running after its group is destroyed."""
    address = _server()
    if address is None:
        return dist_private.default_store()
    return dist.TCPStore(*address, timeout=timeout, wait_for_workers=False, **TCP_OPTIONS)


@functools.lru_cache(1)
def _connection(group: weakref.ref[Any]) -> socket.socket | None:
    """Connect once for each default group."""
    address = _server()
    if address is None:
        return None
    connection = socket.create_connection(address, None)
    weakref.finalize(group(), connection.close).atexit = False
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(_GREETING)
    return connection


def add(key: str, amount: int) -> int:
    """Add to a counter, and return its total."""
    connection = _connection(weakref.ref(dist.group.WORLD))
    if connection is None:
        return int(dist_private.default_store().add(key, amount))
    name = f"/{key}".encode()
    connection.sendall(struct.pack(f"=BQ{len(name)}sq", _ADD, len(name), name, amount))
    reply = connection.recv(8, socket.MSG_WAITALL)
    if len(reply) < 8:
        raise ConnectionError("the store closed the connection")
    return int.from_bytes(reply, sys.byteorder, signed=True)
