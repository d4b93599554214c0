"""Making Paddle's store answer at once."""

from __future__ import annotations

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress


def store_sockets() -> Iterator[socket.socket]:
    """Yield each of this process's connections to the store, for as long as it is looked at."""
    address = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
    port = address.split(",")[0].rpartition(":")[2]
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            blocking = os.get_blocking(int(name))
            with socket.socket(fileno=os.dup(int(name))) as twin:
                os.set_blocking(twin.fileno(), blocking)  # a default timeout would have changed it
                is_tcp = twin.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and str(twin.getpeername()[1]) == port:
                    yield twin


def send_without_delay() -> None:
    """Paddle writes a request in pieces, with Nagle's algorithm on, so each one takes 44 ms."""
    for connection in store_sockets():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
