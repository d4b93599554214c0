"""Lock files that the operating system frees when their process dies, however it dies."""

from __future__ import annotations

import errno
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from xbackend._base.errors import WaitTimeoutError

# What flock answers on a file system that has no locks, such as Lustre mounted without them.
# Cray's DVS passes on 524, the kernel's own "not supported", for which there is no name.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524)


class Lock:
    """An exclusive lock, whose file exists only while it is held or after its holder was killed.

    Attributes:
        enforced: False if the file system has no locks, so that holding this one proves nothing.
    """

    def __init__(self, path: Path, descriptor: int | None) -> None:
        self._path = path
        self._descriptor = descriptor
        self.enforced = descriptor is not None

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._path.unlink()
        if self._descriptor is not None:
            try:
                # Closing is not enough: a child forked meanwhile has a copy of the descriptor.
                _flock(self._descriptor, release=True)
            finally:
                os.close(self._descriptor)


def try_lock(path: Path) -> Lock | None:
    """Take the lock at `path`, or return None if a living process holds it."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _flock(descriptor)
        except OSError as error:
            os.close(descriptor)
            if error.errno in _NO_LOCKS:
                return Lock(path, None)
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return None
            raise
        # The last holder may have unlinked the file between our open and our lock.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return Lock(path, descriptor)
        os.close(descriptor)


def wait_for_lock(path: Path, timeout: float) -> Lock:
    """Take the lock at `path`, waiting up to `timeout` seconds for its holder."""
    deadline = time.monotonic() + timeout
    while (lock := try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise WaitTimeoutError(
                f"Another process has held {path} for over {timeout:g} s. End the job that is "
                "stuck there, or give each job a directory of its own."
            )
        time.sleep(0.01)
    return lock


def _flock(descriptor: int, *, release: bool = False) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOSYS, "Windows has no flock")
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN if release else fcntl.LOCK_EX | fcntl.LOCK_NB)
