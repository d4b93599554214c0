"""SIGTERM as a request to stop, and SIGUSR1 as a request for every thread's stack."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import cast

from xbackend._run.streams import LogFile

_Handler = Callable[[int, FrameType | None], None]
_STDERR = 2
# Where each open run wants the stacks. faulthandler has room for one, and cannot be asked.
_dump_targets: list[int] = []


@contextmanager
def stop_on_sigterm(request_stop: Callable[[], None], log: LogFile) -> Iterator[None]:
    """Call `request_stop` on SIGTERM instead of ending the process."""
    owner = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != owner:
            # A forked child inherits this handler, and Pool.terminate waits for it to die.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return
        request_stop()
        notice = "xbackend: got SIGTERM; run.should_stop() is now true.\n"
        log.write(notice)
        _tell(notice)

    with _handling(signal.SIGTERM, handle):
        yield


@contextmanager
def stacks_on_sigusr1(log: LogFile) -> Iterator[None]:
    """Write every thread's stack to `log` on SIGUSR1, even while native code holds the GIL."""
    number = getattr(signal, "SIGUSR1", None)
    if number is None or not hasattr(faulthandler, "register") or log.descriptor is None:
        yield
        return
    earlier = signal.getsignal(number)

    def handle(number: int, frame: FrameType | None) -> None:
        _tell(f"xbackend: got SIGUSR1; every thread's stack is in {log.path}\n")
        if callable(earlier):
            earlier(number, frame)

    # faulthandler's handler is native, and must be installed last to run before Python's.
    was_registered = cast(Callable[[int], bool], faulthandler.unregister)(number)
    try:
        with _handling(number, handle) as handled:
            # Chaining to the default action would end the process.
            faulthandler.register(number, log.descriptor, chain=handled or callable(earlier))
            _dump_targets.append(log.descriptor)
            try:
                yield
            finally:
                _dump_targets.remove(log.descriptor)
                faulthandler.unregister(number)
    finally:
        if _dump_targets or was_registered:
            target = _dump_targets[-1] if _dump_targets else _STDERR
            faulthandler.register(number, target, chain=callable(signal.getsignal(number)))


@contextmanager
def _handling(number: int, handler: _Handler) -> Iterator[bool]:
    """Install `handler` and yield True; off the main thread, where Python forbids it, False."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    earlier = signal.signal(number, handler)
    try:
        if sys.platform != "win32":
            # A native collective takes an interrupted system call for a lost peer.
            signal.siginterrupt(number, False)
        yield True
    finally:
        signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _tell(notice: str) -> None:
    # Not through sys.stderr: the handler may have interrupted a write to it.
    with suppress(OSError):
        os.write(_STDERR, notice.encode(errors="backslashreplace"))
