"""Telling whether another process on this machine still runs. It needs Linux's /proc."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple


class ProcessMark(NamedTuple):
    """Identifies a process: the space in which its pid is unique, the pid, and when it began."""

    space: str
    pid: int
    started: str


def _status(pid: int) -> tuple[str, str]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


def own_mark() -> ProcessMark | None:
    """Return this process's mark, or None where the system does not tell."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        space = f"{os.uname().nodename} {boot} {os.getuid()} {os.readlink('/proc/self/ns/pid')}"
        return ProcessMark(space, os.getpid(), _status(os.getpid())[1])
    except OSError:
        return None


def has_ended(mark: ProcessMark | None, observer: ProcessMark | None) -> bool:
    """Tell whether the marked process is known to be gone; one on another machine never is."""
    if mark is None or observer is None or mark.space != observer.space:
        return False
    try:
        state, started = _status(mark.pid)
    except OSError as error:
        return isinstance(error, (FileNotFoundError, ProcessLookupError))
    return state in "ZX" or started != mark.started
