"""Datasets for the data group's contract. They are importable, for spawned workers."""

from __future__ import annotations

import errno
import os
import random
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from xbackend import Backend, shard
from xbackend.testing._harness import Harness


class Noisy:
    """Each sample is its index and a draw from each generator."""

    def __init__(self, harness: Harness, length: int) -> None:
        self.harness, self.length = harness, length
        self.read: list[int] = []

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        self.read.append(index)
        return np.array(
            [index, random.random(), np.random.standard_normal(), self.harness.random()]
        )


class NoisyStream:
    """`Noisy`, as a stream."""

    def __init__(self, harness: Harness, length: int) -> None:
        self.samples = Noisy(harness, length)

    def __iter__(self) -> Iterator[Any]:
        return map(self.samples.__getitem__, range(len(self.samples)))


class Uneven:
    """A stream that splits itself, and gives later ranks and workers more."""

    def __init__(self, xb: Backend) -> None:
        self.xb = xb

    def __iter__(self) -> Iterator[int]:
        rank, _, worker, _ = self.xb.worker_info()
        return (rank * 100 + worker * 10 + i for i in range(2 + 2 * rank + 4 * worker))


class Faulty:
    """Raises `error` at index 5, or kills its process there if that is None."""

    def __init__(self, error: Exception | None) -> None:
        self.error = error

    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> int:
        if index == 5:
            self.go_wrong()
        return index

    def go_wrong(self) -> None:
        """Fail, under a name that a traceback must show."""
        if self.error is not None:
            raise self.error
        os.kill(os.getpid(), signal.SIGKILL)


class PickyError(OSError):
    """An error that does not pickle by itself: its constructor does not take its `args`."""

    def __init__(self, file: str, attempts: int) -> None:
        super().__init__(errno.EIO, f"gave up after {attempts} attempts", file)
        self.attempts = attempts
        self.lock = threading.Lock()


class Opaque:
    """Hides what kind of dataset it reads from, and so gets no quick read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]


class Dated:
    """Each sample is its index, the epoch that the dataset was told, and the reading process."""

    length, epoch = 8, -1

    def set_epoch(self, epoch: int) -> None:
        """Note the epoch."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return np.array([index, self.epoch, os.getpid()])


class Rotating:
    """A stream of eight items whose order, after the first, depends on `turn`."""

    def __init__(self, turn: int) -> None:
        self.turn = turn

    def __iter__(self) -> Iterator[Any]:
        numbers = [0, *np.roll(range(1, 8), self.turn)]
        return ({"image": np.full((40, 40), number), "label": 0} for number in numbers)


class SplitsItself:
    """A stream that calls `shard` while it is read."""

    def __init__(self, xb: Backend) -> None:
        self.xb = xb

    def __iter__(self) -> Iterator[int]:
        return iter(shard(self.xb, range(8)))
