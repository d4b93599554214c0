"""A connection of our own to Paddle's store.

Paddle's client cannot be shared between threads, takes an interrupted read for a lost connection,
and writes a request in pieces with Nagle's algorithm on, so that each one takes 44 ms.
"""

from __future__ import annotations

import functools
import os
import socket
import struct
import sys

_ADD = 0


@functools.cache
def _connection() -> socket.socket:
    """Connect to the address that Paddle reads. It has one store for the life of a process."""
    address = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    host, _, port = address.split(",")[0].rpartition(":")
    connection = socket.create_connection((socket.gethostbyname(host), int(port)), None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def add(key: str, amount: int) -> int:
    """Add to a counter, and return its total."""
    name, connection = f"/{key}".encode(), _connection()
    connection.sendall(struct.pack(f"=iQ{len(name)}sq", _ADD, len(name), name, amount))
    if len(reply := connection.recv(8, socket.MSG_WAITALL)) < 8:
        raise ConnectionError("Paddle's store closed the connection")
    return int.from_bytes(reply, sys.byteorder, signed=True)
