"""The data hooks on torch's DataLoader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from xbackend import hookimpl
from xbackend.hookspecs.data import HostGenerator, Job, WorkerPool
from xbackend_torch import private

_SHARE_FROM_BYTES = 1 << 16  # below this, the pipe is quicker than shared memory


class _Tasks(data.Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __getitem__(self, task: Any) -> list[Any]:
        chunks = self.job(task)
        for index, chunk in enumerate(chunks):
            if len(chunk) >= _SHARE_FROM_BYTES:
                chunks[index] = private.shared_bytes(len(chunk))
                chunks[index].numpy()[:] = chunk  # type: ignore[attr-defined]
        return chunks


@hookimpl
def xb_host_generator() -> HostGenerator:
    generator = torch.default_generator  # torch.manual_seed is slow, and seeds the GPUs too
    return HostGenerator(generator.manual_seed, generator.get_state, generator.set_state)


@hookimpl
def xb_start_workers(job: Job, tasks: Iterator[Any], num_workers: int) -> WorkerPool:
    loader = data.DataLoader(
        _Tasks(job),
        batch_size=None,
        sampler=tasks,
        num_workers=num_workers,
        collate_fn=list,
        worker_init_fn=job.start,
    )
    iterator = iter(loader)
    results = ([c.numpy() if torch.is_tensor(c) else c for c in chunks] for chunks in iterator)
    return WorkerPool(results, lambda: private.stop_workers(iterator))


@hookimpl
def xb_dataset_type(iterable: bool) -> type:
    kind: type = data.IterableDataset if iterable else data.Dataset
    return kind
