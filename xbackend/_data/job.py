"""What runs in a loader's worker."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend._backend import runtime_of
from xbackend._data.failures import from_worker, located
from xbackend._data.generators import Generators
from xbackend._data.readers import Course, Feed, Reader
from xbackend._data.shards import tell_epoch

_OUT_OF_BAND_BYTES = 1 << 16
# A scheduler sends these to every process of a job, and the parent needs batches until it stops.
_STOP_NAMES = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
_STOP_SIGNALS = {getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)}
_CAN_MASK = hasattr(signal, "pthread_sigmask")

Task = tuple[int, Course, Any]  # the pool's count of passes, that pass, and its reader's task


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Block those signals, so that new workers inherit that until they have their own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if _CAN_MASK else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_with_parent(parent: int) -> None:
    creator = multiprocessing.parent_process()  # a fork server, not our parent, may have forked us
    while os.getppid() == parent and (creator is None or creator.is_alive()):
        time.sleep(0.25)
    os._exit(0)


class Job:
    """Reads in a worker. Results leave as bytes, since Paddle's pool mangles much else."""

    _reader: Reader

    def __init__(self, feed: Feed, workers: int) -> None:
        self._feed = feed
        self._worker, self._workers = 0, workers
        self._pass = 0
        self._collects = gc.isenabled()

    def start(self, worker: int) -> None:
        gc.freeze()
        if self._collects:
            gc.enable()
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        if _CAN_MASK:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
        self._worker = worker

    def __call__(self, task: Task | tuple[()]) -> list[NDArray[Any]]:
        if not task:
            return _pack(None)
        number, course, work = task
        try:
            if number != self._pass:
                self._begin(number, course)
            result = self._reader.read(work)
            try:
                return _pack(result and result._replace(batch=self._arrays(result.batch)))
            except Exception as error:
                raise located(error, "Sending a batch from a worker")  # noqa: B904
        except (Exception, SystemExit) as error:
            return _pack(from_worker(error, self._worker))

    def _begin(self, number: int, course: Course) -> None:
        xb, dataset = self._feed.xb, self._feed.dataset
        # For the first pass, the parent told the dataset before it made this copy.
        if number > 1 and hasattr(dataset, "set_epoch"):
            Generators(xb).seed(course.key)
            tell_epoch(dataset, course.epoch)
        self._reader = course.reader(self._feed, course, self._worker, self._workers)
        self._pass = number

    def _arrays(self, batch: Any) -> Any:
        if self._feed.collate is None:
            return batch
        return runtime_of(self._feed.xb).converter.to_numpy(batch, copy=False)


def _pack(result: object) -> list[NDArray[Any]]:
    large = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _OUT_OF_BAND_BYTES:
            large.append(np.frombuffer(raw, np.uint8))
        return raw.nbytes < _OUT_OF_BAND_BYTES

    body = pickle.dumps(result, protocol=5, buffer_callback=stays_in_band)
    return [np.frombuffer(bytearray(body), np.uint8), *large]


def unpack(chunks: list[NDArray[Any]]) -> Any:
    """Return the result that a worker packed."""
    return pickle.loads(chunks[0].data, buffers=[chunk.data for chunk in chunks[1:]])
