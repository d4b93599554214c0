"""Running a reader here or in the framework's workers."""

from __future__ import annotations

import gc
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend._backend import runtime_of
from xbackend._base.errors import ExecutionError, XBackendError, describe_error
from xbackend._data.failures import Failure, located, require_picklable
from xbackend._data.generators import Generators
from xbackend._data.readers import Read, Reader

_OUT_OF_BAND_BYTES = 1 << 16
_CAN_MASK = hasattr(signal, "pthread_sigmask")

Reads = Generator[Read | None, None, None]


def read_here(reader: Reader, tasks: Iterator[Any]) -> Reads:
    """Read in this process, leaving its generators as they were after each batch."""
    generators = Generators(reader.source.xb)
    with generators.borrowed():
        reader.start(0)
    for task in tasks:
        with generators.borrowed():
            result = reader.read(task)
        yield result


def read_in_workers(reader: Reader, tasks: Iterator[Any], num_workers: int) -> Reads:
    """Read in the framework's workers, which end when this generator does."""
    xb, dataset, collate, key = reader.source
    try:
        job = _Job(reader)
        with Generators(xb).borrowed(key), _sigterm_held(), _collector_paused():
            pool = runtime_of(xb).hooks.xb_start_workers(
                job=job, tasks=tasks, num_workers=num_workers
            )
    except (pickle.PicklingError, AttributeError, TypeError):
        require_picklable("dataset", dataset)
        require_picklable("collate", collate)
        raise
    # This runs at exit too, before multiprocessing waits for workers that ignore its SIGTERM.
    close = multiprocessing.util.Finalize(None, pool.close, exitpriority=20)
    try:
        while True:
            try:
                chunks = next(pool.results)
            except StopIteration:
                return
            except (RuntimeError, SystemError, OSError, EOFError) as error:
                if isinstance(error, (XBackendError, TimeoutError)):
                    raise
                raise ExecutionError(
                    "A loader worker died: it crashed or was killed, perhaps for lack of memory "
                    "or of room in /dev/shm. Try num_workers=0 to see why. The framework says: "
                    + describe_error(error)
                ) from error
            result = pickle.loads(chunks[0].data, buffers=[chunk.data for chunk in chunks[1:]])
            if isinstance(result, Failure):
                raise result.error()
            yield result
    finally:
        close()


@contextmanager
def _sigterm_held() -> Iterator[None]:
    """Block SIGTERM, so that new workers inherit that until they have a handler of their own."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if _CAN_MASK else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Keep new workers from collecting the parent's garbage, whose destructors can hang there."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _end_with_parent(parent: int) -> None:
    creator = multiprocessing.parent_process()  # a fork server, not our parent, may have forked us
    while os.getppid() == parent and (creator is None or creator.is_alive()):
        time.sleep(0.25)
    os._exit(0)


class _Job:
    """A reader in a worker. Results leave as bytes, since Paddle's pool mangles much else."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._worker = 0
        self._collects = gc.isenabled()

    def start(self, worker: int) -> None:
        gc.freeze()
        if self._collects:
            gc.enable()
        # Pre-emption signals the whole process group, and the parent needs batches until it stops.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if _CAN_MASK:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
        self._worker = worker
        self._reader.start(worker)

    def __call__(self, task: Any) -> list[NDArray[Any]]:
        try:
            result = self._reader.read(task)
            try:
                return _pack(result and result._replace(batch=self._arrays(result.batch)))
            except Exception as error:
                raise located(error, "Sending a batch from a worker") from error
        except (Exception, SystemExit) as error:
            return _pack(Failure.of(error, self._worker))

    def _arrays(self, batch: Any) -> Any:
        xb, _, custom, _ = self._reader.source
        return batch if custom is None else runtime_of(xb).converter.to_numpy(batch, copy=False)


def _pack(result: object) -> list[NDArray[Any]]:
    large = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _OUT_OF_BAND_BYTES:
            large.append(np.frombuffer(raw, np.uint8))
        return raw.nbytes < _OUT_OF_BAND_BYTES

    body = pickle.dumps(result, protocol=5, buffer_callback=stays_in_band)
    return [np.frombuffer(bytearray(body), np.uint8), *large]
