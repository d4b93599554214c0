"""Control traffic that stays on the CPU whatever the job's device is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from xbackend.hookspecs.dist import Transfer
from xbackend_paddle import board, dist_private


class _Blocking:
    patient = False  # Paddle's gloo gives up after 30 s, and nothing changes that

    def __init__(self, collective: Callable[[], object], output: NDArray[Any]) -> None:
        self._collective = collective
        self._output = output

    def done(self, seconds: float) -> bool:
        return True

    def result(self) -> NDArray[Any]:
        self._collective()
        return self._output


class CpuLink:
    """A `Link` among a group's ranks: the group itself if it runs on gloo, or else a twin."""

    connected = False

    def __init__(self, group: Any) -> None:
        self._group = group
        self._gloo = group.process_group
        self._board: board.Board | None = None

    def connect(self, name: str, timeout: float) -> None:
        group = self._group
        if group.backend != "GLOO":
            self._gloo = dist_private.gloo_twin(group, name, timeout)
        if group.nranks <= board.MOST_RANKS:
            owner = group.ranks.index(0) if 0 in group.ranks else None
            self._board = board.Board(name, group.rank, group.nranks, owner)

    def sum(self, array: NDArray[Any]) -> Transfer:
        total = array.copy()
        tensor = paddle.from_dlpack(total)
        return _Blocking(lambda: self._gloo.all_reduce(tensor, dist_private.SUM, True), total)

    def gather(self, array: NDArray[Any]) -> Transfer:
        if self._board is not None and len(array) <= board.MOST_BYTES:
            return board.Gather(self._board, array)
        rows = np.empty(len(array) * self._group.nranks, np.uint8)
        output, tensor = paddle.from_dlpack(rows), paddle.from_dlpack(array)
        return _Blocking(lambda: self._gloo.all_gather_into_tensor(output, tensor, True), rows)

    def broadcast(self, array: NDArray[Any], src: int) -> Transfer:
        tensor = paddle.from_dlpack(array)
        return _Blocking(lambda: self._gloo.broadcast(tensor, src, True), array)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
