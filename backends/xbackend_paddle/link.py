"""Control traffic on gloo, which stays on the CPU whatever the job's device is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from xbackend_paddle import dist_private

_REUSED_UP_TO = 1 << 13  # bytes


class _Transfer(NamedTuple):
    result: Callable[[], NDArray[Any]]

    def done(self, seconds: float) -> bool:
        return True


class CpuLink:
    """A `Link` among a group's ranks: the group itself if it runs on gloo, or else a twin."""

    patient = False  # Paddle's gloo gives up after 30 s, and nothing changes that

    def __init__(self, group: Any) -> None:
        self._native = group
        self._gloo = group.process_group
        self._size = group.nranks
        self._buffers: dict[tuple[Any, ...], tuple[NDArray[Any], Any]] = {}
        self.connected = group.backend == "GLOO"

    def connect(self, name: str, timeout: float) -> None:
        self._gloo = dist_private.gloo_twin(self._native, name)

    def sum(self, array: NDArray[Any]) -> _Transfer:
        total, tensor = self._buffer("sum", len(array), np.float64)
        total[:] = array
        return self._transfer(total, lambda: self._gloo.all_reduce(tensor, dist_private.SUM, True))

    def gather(self, array: NDArray[Any]) -> _Transfer:
        own, tensor = self._buffer("row", len(array), np.uint8)
        rows, output = self._buffer("rows", len(array) * self._size, np.uint8)
        own[:] = array
        return self._transfer(rows, lambda: self._gloo.all_gather_into_tensor(output, tensor, True))

    def broadcast(self, array: NDArray[Any], src: int) -> _Transfer:
        tensor = paddle.from_dlpack(array)
        return _Transfer(lambda: (self._gloo.broadcast(tensor, src, True), array)[1])

    def close(self) -> None:
        self._buffers.clear()

    def _buffer(self, role: str, size: int, dtype: Any) -> tuple[NDArray[Any], Any]:
        """Return an array and a tensor over it. Making one takes as long as sending it."""
        if (role, size) in self._buffers:
            return self._buffers[role, size]
        array = np.empty(size, dtype)
        pair = array, paddle.from_dlpack(array)
        if array.nbytes <= _REUSED_UP_TO and len(self._buffers) < 16:
            self._buffers[role, size] = pair
        return pair

    def _transfer(self, buffer: NDArray[Any], collective: Callable[[], object]) -> _Transfer:
        def result() -> NDArray[Any]:
            collective()
            return buffer.copy() if buffer.nbytes <= _REUSED_UP_TO else buffer

        return _Transfer(result)
