"""What the data hooks need of Paddle's private API."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import paddle

_starting = threading.Lock()


def stop_workers(iterator: Any) -> None:
    """End a DataLoader's workers: politely, and then by force."""
    # Paddle would report a worker that we kill.
    paddle.base.core._erase_process_pids(id(iterator))
    iterator._try_shutdown_all(2)
    # A traceback may keep the iterator until a forked process collects it, where the reader's
    # destructor would wait for good for threads that were not forked.
    iterator._reader = None
    for worker in iterator._workers:
        worker.kill()
        worker.join()
        # Batches that were on their way when a pass ended early would stay in memory for good.
        for leftover in Path("/dev/shm").glob(f"paddle_{worker.pid}_*"):
            leftover.unlink(missing_ok=True)


class _NumpyWithGenerator:
    def __init__(self, seed: int) -> None:
        self.random = np.random.RandomState(seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


@contextmanager
def base_seed_from(seed: int) -> Iterator[None]:
    """Keep a DataLoader that starts in this block from drawing on numpy's global generator."""
    module = paddle.io.dataloader.dataloader_iter
    with _starting:
        module.np = _NumpyWithGenerator(seed)
        try:
            yield
        finally:
            module.np = np
