"""A save's private work folder, and the removal of those whose process has died."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

from xbackend._storage.locks import Lock, try_lock, wait_for_lock

PREFIX = ".xbackend-work-"
STAGED = "staged"
_WORK = re.compile(rf"({re.escape(PREFIX)}[0-9a-f]{{16}})(\.lock)?")
_DEAD_WITHOUT_LOCKS = 24 * 3600


def lock(folder: Path) -> Lock:
    """Take a work folder's lock. That comes first, so that no job sees the folder without it."""
    return wait_for_lock(_lock_of(folder), timeout=60)


def remove_leftovers(directory: Path) -> None:
    """Delete the work folders of dead processes, and leave those of living ones."""
    found = {match[1] for name in os.listdir(directory) if (match := _WORK.fullmatch(name))}
    for name in sorted(found):
        folder = directory / name
        try:
            held = try_lock(_lock_of(folder))
        except PermissionError:
            continue  # Another user's, who will clean it up.
        if held is not None:
            with held:
                if held.enforced or _is_old(folder):
                    remove(folder)


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents so that they outlast a power cut."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable, where the system can."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(folder.name + ".lock")


def _is_old(folder: Path) -> bool:
    try:
        return time.time() - folder.stat().st_mtime > _DEAD_WITHOUT_LOCKS
    except FileNotFoundError:
        return False


def remove(folder: Path) -> None:
    """Delete a work folder, with its contents."""
    if folder.is_symlink():
        return
    # Where locks do not reach across machines the owner may be alive. With its staged folder gone
    # in one move, its save fails instead of publishing a checkpoint that lacks some files.
    with suppress(OSError):
        os.rename(folder / STAGED, folder / "dropped")
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        warnings.warn(
            f"Could not delete {folder}. It holds nothing of use; the next save tries again.",
            RuntimeWarning,
            stacklevel=2,
        )
