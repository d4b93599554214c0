"""Connections of our own to Paddle's store.

Paddle's client cannot be shared between threads, takes an interrupted read for a lost connection,
and writes a request in pieces with Nagle's algorithm on, so that each one takes 44 ms.
"""

from __future__ import annotations

import functools
import os
import socket
import struct
import sys
import threading

_ADD, _GET, _SET = 0, 1, 3

_lock = threading.Lock()


@functools.cache
def store_address() -> tuple[str, int]:
    """Return the address that Paddle reads. It has one store for the life of a process."""
    address = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    host, _, port = address.split(",")[0].rpartition(":")
    return socket.gethostbyname(host), int(port)


def connect() -> socket.socket:
    """Return a new connection to the store."""
    connection = socket.create_connection(store_address(), None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


_shared = functools.cache(connect)


def _request(command: int, key: str) -> bytes:
    name = f"/{key}".encode()
    return struct.pack("=iQ", command, len(name)) + name


def get_request(key: str) -> bytes:
    """Ask for a key that is set. The reply is the value's length in 8 bytes, and the value."""
    return _request(_GET, key)


def set_request(key: str, value: bytes) -> bytes:
    """Set a key. There is no reply."""
    return _request(_SET, key) + struct.pack("=Q", len(value)) + value


def own_host() -> str:
    """Return the address from which this process reaches the store."""
    with _lock:
        return str(_shared().getsockname()[0])


def add(key: str, amount: int) -> int:
    """Add to a counter, and return its total."""
    with _lock:
        _shared().sendall(_request(_ADD, key) + struct.pack("=q", amount))
        reply = _shared().recv(8, socket.MSG_WAITALL)
    if len(reply) < 8:
        raise ConnectionError("Paddle's store closed the connection")
    return int.from_bytes(reply, sys.byteorder, signed=True)
