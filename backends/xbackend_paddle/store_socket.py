"""Making the connection to Paddle's store quick, and safe from signals."""

from __future__ import annotations

import os
import signal
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The asynchronous signals that programs give handlers to. Paddle's own loader handles SIGCHLD.
# SIGUSR1 stays free, since it is how `Run` shows where a stuck thread is.
_NAMES = "SIGALRM SIGCHLD SIGCONT SIGHUP SIGINT SIGPROF SIGTERM SIGUSR2 SIGVTALRM SIGWINCH"
_HANDLED = [getattr(signal, name) for name in _NAMES.split() if hasattr(signal, name)]


@contextmanager
def signals_held() -> Iterator[None]:
    """Hold handled signals back: Paddle takes an interrupted read for a lost connection."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
