"""Trouble with stored checkpoints: damage, refusals and what the file system would not do."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from xbackend._base.errors import InvalidValueError, StorageError, XBackendError


class CorruptCheckpointError(InvalidValueError):
    """A checkpoint is not as it was written. An older one may be taken in its place."""


class RefusedCheckpointError(InvalidValueError):
    """A checkpoint is intact but must not be read. No older one is taken in its place."""


class MovedError(StorageError):
    """Another job pruned or replaced a checkpoint while it was being opened."""


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that begins "Could not <action>" and keeps its errno."""
    try:
        yield
    except XBackendError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = " Free some space, lower `keep` or choose another directory." if full else ""
        failure = StorageError(f"Could not {action}: {error}.{fix}")
        failure.errno = error.errno
        raise failure from error
