"""One job at a time in a run's folder."""

from __future__ import annotations

import json
import os
import platform
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xbackend._base.errors import ExecutionError
from xbackend._cluster.processes import ProcessMark, has_ended, own_mark
from xbackend._storage.locks import Lock, try_lock

_LOCK, _TENANT = ".run.lock", ".run.tenant"
_WAIT_SECONDS = 1.0  # for a job that is just ending, or the workers of one that was killed


@contextmanager
def occupied(directory: Path) -> Iterator[None]:
    """Hold `directory` for this process, or refuse if a living job holds it."""
    with _take(directory):
        note = {"who": f"process {os.getpid()} on {platform.node()}", "mark": own_mark()}
        try:
            (directory / _TENANT).write_text(json.dumps(note))
            yield
        finally:
            with suppress(OSError):
                (directory / _TENANT).unlink()


def _take(directory: Path) -> Lock:
    deadline = time.monotonic() + _WAIT_SECONDS
    while (lock := try_lock(directory / _LOCK)) is None and time.monotonic() < deadline:
        time.sleep(0.02)
    who, mark = _tenant(directory)
    own = own_mark()
    if has_ended(mark, own):
        if lock is None:  # a child that it had forked has outlived it, and holds its lock
            (directory / _LOCK).unlink(missing_ok=True)
            lock = try_lock(directory / _LOCK)
    elif lock is not None and not lock.enforced and who:
        if mark is not None and own is not None and mark.space == own.space:
            lock = None
        else:
            warnings.warn(
                f"{directory} was last used by {who}, which was killed or is still running. This "
                "file system has no locks to tell which. Make sure that only one job uses it.",
                RuntimeWarning,
                stacklevel=2,
            )
    if lock is None:
        raise ExecutionError(
            f"{directory} is in use by another job ({who or 'which is just starting'}). Wait for "
            "it to end, or give each job a folder of its own, such as 'runs/{date}'."
        )
    return lock


def _tenant(directory: Path) -> tuple[str | None, ProcessMark | None]:
    try:
        note = json.loads((directory / _TENANT).read_bytes())
        return note["who"], note["mark"] and ProcessMark(*note["mark"])
    except (OSError, ValueError, LookupError, TypeError):
        return None, None
