"""SIGTERM as a request to stop, and SIGUSR1 as a request for every thread's stack."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import cast

from xbackend._run.streams import LogFile

_STDERR = 2
_WATCH_SECONDS = 0.1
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
        _tell(log, "xbackend: got SIGTERM; run.should_stop() is now true.\n")

    if threading.current_thread() is not threading.main_thread():
        yield  # Python sets handlers only in the main thread.
        return
    earlier = signal.signal(signal.SIGTERM, handle)
    try:
        if sys.platform != "win32":
            # Paddle's store takes an interrupted system call for a lost connection.
            signal.siginterrupt(signal.SIGTERM, False)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def stacks_on_sigusr1(log: LogFile) -> Iterator[None]:
    """Write every thread's stack to `log` and to stderr on SIGUSR1.

    A Python handler would wait for a stuck native call to return. faulthandler's does not, but its
    walk over all threads can crash while Paddle's native threads come and go. So it writes only the
    interrupted thread's stack, which needs no GIL, and a watcher then adds all of them safely.
    """
    number = getattr(signal, "SIGUSR1", None)
    if number is None or not hasattr(faulthandler, "register"):
        yield
        return
    with ExitStack() as stack:
        # A descriptor of its own, whose offset moves only when faulthandler has written.
        target = os.open(log.path, os.O_WRONLY | os.O_APPEND)
        stack.callback(os.close, target)
        stop = threading.Event()
        watcher = threading.Thread(
            target=_watch, args=(target, log, stop), name="xbackend-stacks", daemon=True
        )
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(stop.set)
        was_registered = cast(Callable[[int], bool], faulthandler.unregister)(number)
        _dump_to(number, target)
        _dump_targets.append(target)
        try:
            yield
        finally:
            _dump_targets.remove(target)
            faulthandler.unregister(number)
            if _dump_targets:
                _dump_to(number, _dump_targets[-1])
            elif was_registered:
                _dump_to(number, _STDERR, all_threads=True)


def _dump_to(number: int, descriptor: int, *, all_threads: bool = False) -> None:
    # Chain only to the user's own handler. The default action would end the process, and a
    # chaining faulthandler lets system calls be interrupted, which Paddle's store does not survive.
    faulthandler.register(number, descriptor, all_threads, callable(signal.getsignal(number)))


def _watch(target: int, log: LogFile, stop: threading.Event) -> None:
    seen, stopping = 0, False
    while not stopping:
        stopping = stop.wait(_WATCH_SECONDS)
        if (offset := os.lseek(target, 0, os.SEEK_CUR)) != seen:
            seen = offset
            _tell(log, _all_stacks())


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = [f"xbackend: got SIGUSR1 in process {os.getpid()}; every thread's stack follows.\n"]
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            lines.append(f"Thread {names.get(ident, ident)} (most recent call last):\n")
            lines += traceback.format_stack(frame)
    return "".join(lines)


def _tell(log: LogFile, text: str) -> None:
    log.write(text)
    with suppress(OSError):  # Not through sys.stderr, which may be in the middle of a write.
        os.write(_STDERR, text.encode(errors="backslashreplace"))
