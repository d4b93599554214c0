"""A group's own collectives, on its own device: for tensors, and where there is no CPU link."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend._base.devices import Device
from xbackend._plugins.manager import Hooks
from xbackend._runtime.conversion import prepare


class _Deferred:
    """A transfer that happens, and blocks, when its result is asked for."""

    patient = False

    def __init__(self, work: Callable[[], NDArray[Any]]) -> None:
        self.result = work

    def done(self, seconds: float) -> bool:
        return True


class DeviceLink:
    """A `Link` over the tensor hooks. `native` is None for the default group."""

    connected = True

    def __init__(self, hooks: Hooks, native: Any, rank: int, size: int, device: Device) -> None:
        self._hooks = hooks
        self._native = native
        self._rank = rank
        self._size = size
        self._device = device

    def connect(self, name: str, timeout: float) -> None:
        """Do nothing: the group is connected."""

    def close(self) -> None:
        """Do nothing: the group belongs to the framework."""

    def sum(self, array: NDArray[Any]) -> _Deferred:
        """Do `Link.sum`."""
        return _Deferred(lambda: self.reduce_array(array, "sum"))

    def gather(self, array: NDArray[Any]) -> _Deferred:
        """Do `Link.gather`."""
        if self._native is None:
            return _Deferred(lambda: self._run(self._hooks.xb_all_gather, array))
        rows = np.zeros((self._size, len(array)), np.uint8)
        rows[self._rank] = array
        return _Deferred(lambda: self._overlay(rows.reshape(-1)))

    def broadcast(self, array: NDArray[Any], src: int) -> _Deferred:
        """Do `Link.broadcast`."""
        if self._native is None:
            return _Deferred(lambda: self._run(self._hooks.xb_broadcast, array, src=src))
        return _Deferred(lambda: self._overlay(array * np.uint8(src == self._rank)))

    def reduce_tensor(self, tensor: Any, op: str) -> Any:
        """Return the `sum`, `min` or `max` of a tensor, on the group's device."""
        if self._native is None:
            return self._hooks.xb_all_reduce(tensor=self._moved(tensor), op=op)
        return self._hooks.xb_group_all_reduce(
            group=self._native, tensor=self._moved(tensor), op=op
        )

    def reduce_array(self, array: NDArray[Any], op: str) -> NDArray[Any]:
        """Return the `sum`, `min` or `max` of an array."""
        return self._run(self.reduce_tensor, array, op=op)

    def _overlay(self, data: NDArray[Any]) -> NDArray[Any]:
        """Join bytes that are 0 on all ranks but one, so that a subgroup needs only one hook."""
        words = np.pad(data, (0, -len(data) % 8)).view(np.int64)
        return self.reduce_array(words, "sum").view(np.uint8)[: len(data)]

    def _run(self, collective: Any, array: NDArray[Any], **arguments: Any) -> NDArray[Any]:
        (tensor,) = self._hooks.xb_from_numpy(arrays=[prepare(array, "A message", copy=False)])
        result = collective(tensor=self._moved(tensor), **arguments)
        return self._hooks.xb_to_numpy(tensors=[result])[0]

    def _moved(self, tensor: Any) -> Any:
        move = self._hooks.xb_move
        return move(tensors=[tensor], device=self._device, dtype=None, non_blocking=False)[0]
