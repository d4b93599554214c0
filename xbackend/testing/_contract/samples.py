"""Datasets for the data group's contract. They are importable, for spawned workers."""

from __future__ import annotations

import os
import random
import signal
from collections.abc import Iterator
from typing import Any

import numpy as np

from xbackend import Backend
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
