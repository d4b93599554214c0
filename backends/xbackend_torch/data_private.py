"""What the data hooks need of torch's private API."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def shared_bytes(size: int) -> Any:
    """Return a uint8 tensor born in shared memory, which a worker hands over without a copy."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def stop_workers(iterator: Any) -> None:
    """End a DataLoader's workers: politely, and then by force."""
    if iterator._worker_pids_set:  # or torch would report a worker that we kill as a failure
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()
        worker.join()


@contextmanager
def worker_hidden() -> Iterator[None]:
    """Make `get_worker_info` return None for a block."""
    module = torch.utils.data._utils.worker
    info, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = info
