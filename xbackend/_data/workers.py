"""The framework's workers, kept for one pass or for many."""

from __future__ import annotations

import itertools
import multiprocessing.util
import os
import pickle
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from xbackend._backend import runtime_of
from xbackend._base.collector import collector_paused
from xbackend._base.errors import ExecutionError, XBackendError, describe_error
from xbackend._base.seeds import generator_seeds
from xbackend._data.failures import in_parent, require_picklable
from xbackend._data.generators import Generators, is_loop_thread
from xbackend._data.job import Job, Task, stop_signals_held, unpack
from xbackend._data.readers import Course, Feed, Read, ShardedReader
from xbackend._data.settings import DEFAULT_PREFETCH, Settings
from xbackend.hookspecs.data import WorkerPool

Reads = Generator[Read | None, None, None]


class _Tasks:
    """The endless iterator that a pool draws from. Between passes it gives empty tasks.

    Attributes:
        number: The count of passes.
        sent: For each task whose result is still to come, its pass, or 0 for an empty task.
    """

    def __init__(self) -> None:
        self.number = 0
        self.sent: deque[int] = deque()
        self._waiting: Iterator[Task | tuple[()]] = iter(())
        self._count = 0

    def load(self, course: Course, tasks: Iterator[Any], workers: int) -> None:
        """Begin a pass, and forget what was not yet sent of the one before."""
        self.number += 1
        # A stream that splits itself must begin with worker 0.
        filler = [()] * (-self._count % workers if course.reader is ShardedReader else 0)
        real = zip(itertools.repeat(self.number), itertools.repeat(course), tasks)
        self._waiting = itertools.chain(filler, real)

    def __iter__(self) -> _Tasks:
        return self

    def __next__(self) -> Task | tuple[()]:
        task = next(self._waiting, ())
        self.sent.append(task[0] if task else 0)
        self._count += 1
        return task


class Pool:
    """Workers that start with their first pass, and end when this object is closed or dropped."""

    def __init__(self, settings: Settings, feed: Feed) -> None:
        self._settings, self._feed = settings, feed
        self._tasks = _Tasks()
        self._running: WorkerPool | None = None
        self._finalizer: multiprocessing.util.Finalize | None = None
        self._made_for = self._circumstances()

    def _circumstances(self) -> tuple[Any, ...]:
        settings = self._settings
        return os.getpid(), settings.split(), len(settings.dataset) if settings.indexed else None

    def is_usable(self) -> bool:
        """Tell whether the workers run, and their copy of the dataset is not plainly outdated."""
        return self._running is not None and self._made_for == self._circumstances()

    def close(self) -> None:
        """End the workers."""
        self._running = None
        if self._finalizer is not None:
            self._finalizer()

    def read(self, course: Course, tasks: Iterator[Any]) -> Reads:
        """Yield the results of one pass. An error ends the workers."""
        first = list(itertools.islice(tasks, 1))
        if not first:
            return
        self._tasks.load(course, itertools.chain(first, tasks), self._settings.num_workers)
        try:
            running = self._running or self._start(course.key)
            while True:
                chunks = _next_result(running)
                if self._tasks.sent.popleft() == self._tasks.number:
                    result = unpack(chunks)
                    if isinstance(result, Exception):
                        raise in_parent(result)
                    yield result
                    if result is not None and result.is_last:
                        return
        except GeneratorExit:
            raise
        except BaseException:
            self.close()
            raise

    def _start(self, key: bytes) -> WorkerPool:
        xb, count, prefetch = self._feed.xb, self._settings.num_workers, self._settings.prefetch
        runtime = runtime_of(xb)
        work: dict[str, Any] = {"job": Job(self._feed, count), "tasks": self._tasks}
        is_usual = prefetch == DEFAULT_PREFETCH and is_loop_thread(xb)
        try:
            # New workers must not collect the parent's garbage, whose destructors can hang there.
            with stop_signals_held(), collector_paused():
                if is_usual or not runtime.implements("xb_start_pool"):
                    with Generators(xb).borrowed(key):
                        pool = runtime.hooks.xb_start_workers(**work, num_workers=count)
                else:
                    pool = runtime.hooks.xb_start_pool(
                        **work, num_workers=count, prefetch=prefetch, seeds=generator_seeds(key)
                    )
        except (pickle.PicklingError, AttributeError, TypeError):
            require_picklable("dataset", self._feed.dataset)
            require_picklable("collate", self._feed.collate)
            raise
        # This runs at exit too, before multiprocessing waits for workers that ignore its SIGTERM.
        self._finalizer = multiprocessing.util.Finalize(self, pool.close, exitpriority=20)
        self._running = pool
        return pool


def _next_result(pool: WorkerPool) -> list[Any]:
    try:
        return next(pool.results)
    except (RuntimeError, SystemError, OSError, EOFError, StopIteration) as error:
        if isinstance(error, (XBackendError, TimeoutError)):
            raise
        raise ExecutionError(
            "A loader worker died: it crashed or was killed, perhaps for lack of memory "
            "or of room in /dev/shm. Try num_workers=0 to see why. The framework says: "
            + describe_error(error)
        ) from error
