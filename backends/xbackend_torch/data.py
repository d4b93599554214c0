"""The data hooks on torch's DataLoader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils import data

from xbackend import Device, hookimpl
from xbackend.hookspecs.data import DatasetParts, HostGenerator, Job, WorkerPool
from xbackend_torch import data_private
from xbackend_torch.core import xb_to_numpy

_SHARE_FROM_BYTES = 1 << 16  # below this, the pipe is quicker than shared memory


class _Tasks(data.Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __getitem__(self, task: Any) -> list[Any]:
        chunks = self.job(task)
        for index, chunk in enumerate(chunks):
            if len(chunk) >= _SHARE_FROM_BYTES:
                chunks[index] = data_private.shared_bytes(len(chunk))
                chunks[index].numpy()[:] = chunk  # type: ignore[attr-defined]
        return chunks


@hookimpl
def xb_host_generator() -> HostGenerator:
    generator = torch.default_generator  # torch.manual_seed is slow, and seeds the GPUs too
    return HostGenerator(generator.manual_seed, generator.get_state, generator.set_state)


def _start(job: Job, tasks: Iterator[Any], num_workers: int, **options: Any) -> WorkerPool:
    loader = data.DataLoader(
        _Tasks(job),
        batch_size=None,
        sampler=tasks,
        num_workers=num_workers,
        collate_fn=list,
        worker_init_fn=job.start,
        **options,
    )
    iterator = iter(loader)
    results = ([c.numpy() if torch.is_tensor(c) else c for c in chunks] for chunks in iterator)
    return WorkerPool(results, lambda: data_private.stop_workers(iterator))


@hookimpl
def xb_start_workers(job: Job, tasks: Iterator[Any], num_workers: int) -> WorkerPool:
    return _start(job, tasks, num_workers)


@hookimpl
def xb_start_pool(
    job: Job, tasks: Iterator[Any], num_workers: int, prefetch: int, seeds: tuple[int, int, int]
) -> WorkerPool:
    generator = torch.Generator().manual_seed(seeds[2])
    return _start(job, tasks, num_workers, prefetch_factor=prefetch, generator=generator)


@hookimpl
def xb_hide_worker() -> AbstractContextManager[None]:
    return data_private.worker_hidden()


@hookimpl
def xb_dataset_type(iterable: bool) -> type:
    kind: type = data.IterableDataset if iterable else data.Dataset
    return kind


@hookimpl
def xb_dataset_parts(dataset: Any) -> DatasetParts | None:
    read = getattr(type(dataset), "__getitem__", None)
    if read is data.TensorDataset.__getitem__:
        return DatasetParts(dataset.tensors, zipped=True)
    if read is data.Subset.__getitem__:
        return DatasetParts([dataset.dataset], indices=dataset.indices)
    if read is data.ConcatDataset.__getitem__:
        return DatasetParts(dataset.datasets)
    if read is data.StackDataset.__getitem__:
        parts = dataset.datasets
        return DatasetParts([*parts.values()]) if type(parts) is dict else DatasetParts(parts, True)
    return None


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


@hookimpl
def xb_row_taker(tensor: Any) -> Callable[[NDArray[Any]], NDArray[Any]] | None:
    if not _is_dense(tensor):
        return None
    if tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
        return xb_to_numpy([tensor])[0].__getitem__  # of a view
    return lambda indices: xb_to_numpy([tensor.detach()[indices.tolist()]])[0]


@hookimpl
def xb_stack(tensors: list[Any]) -> NDArray[Any] | None:
    # torch.stack would promote mixed dtypes in silence.
    if not _is_dense(tensors[0]) or len({tensor.dtype for tensor in tensors}) > 1:
        return None
    try:
        return xb_to_numpy([torch.stack(tensors)])[0]
    except (RuntimeError, TypeError):
        return None


def _streams_of(device: Device) -> Any:
    """Return the module of a device that has streams, as CUDA and its likes do."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    has_streams = all(hasattr(module, name) for name in ("Stream", "stream", "current_stream"))
    return module if has_streams else None


def _pinned(tensors: list[Any]) -> list[Any]:
    return [t.pin_memory() if t.is_cpu and _is_dense(t) else t for t in tensors]


@hookimpl
def xb_host_pinner(device: Device) -> Callable[[list[Any]], list[Any]] | None:
    return None if _streams_of(device) is None else _pinned


@functools.cache  # the allocator keeps a pool of memory for each stream
def _copy_stream(stream_type: Any, target: Any) -> Any:
    return stream_type(target)


@hookimpl
def xb_device_copier(device: Device) -> Callable[[list[Any]], Callable[[], list[Any]]] | None:
    module, target = _streams_of(device), torch.device(str(device))
    if module is None:
        return None
    side = _copy_stream(module.Stream, target)

    def start(tensors: list[Any]) -> Callable[[], list[Any]]:
        with module.stream(side):
            copies = {
                position: tensor.to(target, non_blocking=True)
                for position, tensor in enumerate(tensors)
                if tensor.is_cpu and _is_dense(tensor)
            }
        done = side.record_event()

        def finish() -> list[Any]:
            current = module.current_stream(target)
            current.wait_event(done)
            for copy in copies.values():
                copy.record_stream(current)  # or a later copy could get its memory too early
            return [copies.get(position, tensor) for position, tensor in enumerate(tensors)]

        return finish

    return start
