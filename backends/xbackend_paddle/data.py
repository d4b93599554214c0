"""The data hooks on Paddle's DataLoader."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import io

from xbackend import Device, UnsupportedError, hookimpl
from xbackend.hookspecs.data import DatasetParts, HostGenerator, Job, WorkerPool
from xbackend_paddle import data_private, private
from xbackend_paddle.core import xb_from_numpy, xb_native_device, xb_to_numpy

_PINNING = ("cuda", "xpu")


class _Tasks(io.Dataset):
    def __init__(self, job: Job, prefetch: int) -> None:
        self.job = job
        self.in_flight: deque[list[Any]] = deque(maxlen=prefetch + 1)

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


def _start(job: Job, tasks: Iterator[Any], num_workers: int, prefetch: int) -> WorkerPool:
    if sys.platform in ("darwin", "win32"):
        raise UnsupportedError("Paddle has no loader workers on this system. Use num_workers=0.")
    loader = io.DataLoader(
        _Tasks(job, prefetch),
        places=paddle.CPUPlace(),
        batch_sampler=_OneAtATime(tasks),
        collate_fn=_only,
        num_workers=num_workers,
        prefetch_factor=prefetch,
        use_buffer_reader=False,
        worker_init_fn=job.start,
    )
    iterator = iter(loader)
    return WorkerPool(map(xb_to_numpy, iterator), lambda: data_private.stop_workers(iterator))


@hookimpl
def xb_start_workers(job: Job, tasks: Iterator[Any], num_workers: int) -> WorkerPool:
    return _start(job, tasks, num_workers, prefetch=2)


@hookimpl
def xb_start_pool(
    job: Job, tasks: Iterator[Any], num_workers: int, prefetch: int, seeds: tuple[int, int, int]
) -> WorkerPool:
    with data_private.base_seed_from(seeds[1]):
        return _start(job, tasks, num_workers, prefetch)


@hookimpl
def xb_dataset_type(iterable: bool) -> type:
    kind: type = io.IterableDataset if iterable else io.Dataset
    return kind


@hookimpl
def xb_dataset_parts(dataset: Any) -> DatasetParts | None:
    read = getattr(type(dataset), "__getitem__", None)
    if read is io.TensorDataset.__getitem__:
        return DatasetParts(dataset.tensors, zipped=True)
    if read is io.Subset.__getitem__:
        return DatasetParts([dataset.dataset], indices=dataset.indices)
    is_joined = read in (io.ConcatDataset.__getitem__, io.ComposeDataset.__getitem__)
    return DatasetParts(dataset.datasets) if is_joined else None


@hookimpl
def xb_row_taker(tensor: Any) -> Callable[[NDArray[Any]], NDArray[Any]] | None:
    if not tensor.is_dense():
        return None
    if tensor.place.is_cpu_place() and tensor.is_contiguous() and tensor.size:
        with suppress(BufferError, RuntimeError):  # numpy has no bfloat16 or fp8
            return np.from_dlpack(tensor.detach()).__getitem__  # of a view
    return lambda indices: xb_to_numpy([tensor.detach()[paddle.to_tensor(indices)]])[0]


def _pinned(tensors: list[Any]) -> list[Any]:
    return [t.pin_memory() if t.place.is_cpu_place() and t.is_dense() else t for t in tensors]


@hookimpl
def xb_host_pinner(device: Device) -> Callable[[list[Any]], list[Any]] | None:
    return _pinned if device.type in _PINNING else None


class _Copier:
    """Copies to a device on a stream of its own."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._side = paddle.device.Stream(target)
        # Paddle would free page-locked memory that a copy still reads from.
        self._sources: deque[tuple[Any, list[Any]]] = deque()

    def __call__(self, tensors: list[Any]) -> Callable[[], list[Any]]:
        while self._sources and self._sources[0][0].query():
            self._sources.popleft()
        # The memory of an earlier batch is free for this stream once Python drops it, even if a
        # step that reads it is still queued.
        self._side.wait_stream(paddle.device.current_stream(self._target))
        with paddle.device.stream_guard(self._side):
            copies = [tensor.to(self._target, blocking=False) for tensor in tensors]
        done = self._side.record_event()
        self._sources.append((done, tensors))

        def finish() -> list[Any]:
            paddle.device.current_stream(self._target).wait_event(done)
            return copies

        return finish


_copier = functools.cache(_Copier)


@hookimpl
def xb_device_copier(device: Device) -> Callable[[list[Any]], Callable[[], list[Any]]] | None:
    return _copier(xb_native_device(device)) if device.type in _PINNING else None
