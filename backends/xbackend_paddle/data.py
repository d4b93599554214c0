"""The data hooks on Paddle's DataLoader."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import io

from xbackend import UnsupportedError, hookimpl
from xbackend.hookspecs.data import HostGenerator, Job, WorkerPool
from xbackend_paddle import private
from xbackend_paddle.core import xb_from_numpy, xb_to_numpy

_PREFETCH = 2


class _Tasks(io.Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.in_flight: deque[list[Any]] = deque(maxlen=_PREFETCH + 1)

    def __getitem__(self, task: Any) -> list[Any]:
        # Paddle would copy an array once more than a tensor. But it sends a tensor later, from
        # another thread and without holding on to it, so each is kept until it must have gone.
        self.in_flight.append(xb_from_numpy(self.job(task)))
        return self.in_flight[-1]


class _OneAtATime(io.BatchSampler):
    def __init__(self, tasks: Iterator[Any]) -> None:
        self.tasks = tasks

    def __iter__(self) -> Iterator[list[Any]]:
        return ([task] for task in self.tasks)


def _only(batch: list[Any]) -> Any:
    return batch[0]


@hookimpl
def xb_host_generator() -> HostGenerator:
    generator = private.cpu_generator()
    return HostGenerator(generator.manual_seed, generator.get_state, generator.set_state)


@hookimpl
def xb_start_workers(job: Job, tasks: Iterator[Any], num_workers: int) -> WorkerPool:
    if sys.platform in ("darwin", "win32"):
        raise UnsupportedError("Paddle has no loader workers on this system. Use num_workers=0.")
    loader = io.DataLoader(
        _Tasks(job),
        places=paddle.CPUPlace(),
        batch_sampler=_OneAtATime(tasks),
        collate_fn=_only,
        num_workers=num_workers,
        prefetch_factor=_PREFETCH,
        use_buffer_reader=False,
        worker_init_fn=job.start,
    )
    iterator = iter(loader)
    return WorkerPool(map(xb_to_numpy, iterator), lambda: private.stop_workers(iterator))


@hookimpl
def xb_dataset_type(iterable: bool) -> type:
    kind: type = io.IterableDataset if iterable else io.Dataset
    return kind
