"""Exchanging Python values between the ranks. Every collective starts with one exchange."""

from __future__ import annotations

import io
import os
import pickle
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from xbackend._base.devices import CPU, Device
from xbackend._base.errors import ExecutionError, InvalidTypeError, describe_error
from xbackend._cluster.processes import own_mark
from xbackend._dist.barrier import Meeting
from xbackend._plugins import registry
from xbackend._plugins.registry import Loaded
from xbackend._runtime import runtime_named
from xbackend._runtime.conversion import prepare

_Value = TypeVar("_Value")
_FRAME = 2048  # most messages fit in the first gather, which also tells each one's length
_LENGTH = 8


def _tensor_from(name: str, array: Any, on_cpu: bool) -> Any:
    return runtime_named(name).to_tensor(array, CPU if on_cpu else None)


class _Pickler(pickle.Pickler):
    """Sends tensors as arrays: pickled natively, they would land on the sender's GPU."""

    def reducer_override(self, obj: Any) -> Any:
        owner = registry.tensor_owner(type(obj))
        if owner is None:
            return NotImplemented
        on_cpu = owner.hooks.xb_tensor_info(tensors=[obj])[0].device == CPU
        return _tensor_from, (owner.name, owner.hooks.xb_to_numpy(tensors=[obj])[0], on_cpu)


def _pickled(call: str, message: object) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5).dump(message)
    except Exception as error:
        raise InvalidTypeError(
            f"{call} cannot send this value, which does not pickle ({describe_error(error)}). "
            "Send plain data, arrays or tensors."
        ) from error
    return stream.getvalue()


class Channel:
    """A live group of two or more processes."""

    def __init__(self, backend: Loaded, rank: int, world_size: int, device: Device) -> None:
        self._hooks = backend.hooks
        self.rank = rank
        self.world_size = world_size
        self.device = backend.hooks.xb_group_device(device=device)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self.meeting = Meeting(backend.hooks, rank, world_size, f"xbackend{restarts}")

    def introduce(self) -> None:
        """Learn the peers' processes, and agree on store keys that no earlier attempt has used."""
        hello = pickle.dumps((own_mark(), secrets.token_hex(8)))
        everyone = [pickle.loads(message) for message in self._gather("Joining", hello)]
        self.meeting = Meeting(self._hooks, self.rank, self.world_size, everyone[0][1])
        self.meeting.marks = [mark for mark, _ in everyone]

    def exchange(self, call: str, make: Callable[[], _Value], timeout: float) -> list[_Value]:
        """Return every rank's `make()`. If one raises, or is in another call, all raise."""
        try:
            own = make()
            message = _pickled(call, (call, None, own))
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                self.report(call, error, timeout)
            raise
        messages = self._send(call, message, timeout)
        replies = [
            (call, None, own) if rank == self.rank else pickle.loads(message)
            for rank, message in enumerate(messages)
        ]
        for rank, (their_call, failure, _) in enumerate(replies):
            if failure is not None:
                raise failure[0](f"Rank {rank} failed in {their_call}: {failure[1]}")
            if their_call != call:
                raise ExecutionError(
                    f"Rank {self.rank} is in {call}, but rank {rank} is in {their_call}. Every "
                    "rank must make the same collective calls in the same order."
                )
        return [value for _, _, value in replies]

    def report(self, call: str, error: BaseException, timeout: float) -> None:
        """Take this rank's turn in an exchange, to make the others raise."""
        ours = (k for k in type(error).__mro__ if k.__module__ == ExecutionError.__module__)
        shared = next(ours, ExecutionError)  # the peers can catch the same built-in
        with suppress(ExecutionError, TimeoutError):  # if the peers are gone, `error` says more
            self._send(call, pickle.dumps((call, (shared, describe_error(error)), None)), timeout)

    def _send(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        self.meeting.wait(call, timeout)
        if not self.meeting.marks:  # the program made the group by itself
            self.introduce()
        return self._gather(call, message)

    def _gather(self, call: str, message: bytes) -> list[bytes]:
        room = _FRAME - _LENGTH
        head = len(message).to_bytes(_LENGTH, "little") + message[:room]
        frames = self._native(call, self._hooks.xb_all_gather, head, _FRAME).reshape(-1, _FRAME)
        lengths = frames[:, :_LENGTH].copy().view("<u8")[:, 0].tolist()
        parts = [frames[r, _LENGTH : _LENGTH + n].tobytes() for r, n in enumerate(lengths)]
        long = [rank for rank, length in enumerate(lengths) if length > room]
        if not long:
            return parts
        width = max(lengths) - room
        if len(long) == 1:
            tail = message[room:] if long[0] == self.rank else b""
            rest = self._native(call, self._hooks.xb_broadcast, tail, width, src=long[0])
            parts[long[0]] += rest.tobytes()
        else:
            rows = self._native(call, self._hooks.xb_all_gather, message[room:], width)
            for rank in long:
                parts[rank] += rows[rank * width :][: lengths[rank] - room].tobytes()
        return parts

    def _native(self, call: str, hook: Any, data: bytes, size: int, **arguments: Any) -> Any:
        buffer = np.zeros(size, np.uint8)
        buffer[: len(data)] = np.frombuffer(data, np.uint8)
        return self.run_on_array(call, hook, buffer, **arguments)

    def run_on_array(self, call: str, hook: Any, array: Any, **arguments: Any) -> Any:
        """Run a collective hook on an array, and return the result as one."""
        (tensor,) = self._hooks.xb_from_numpy(arrays=[prepare(array, call, copy=False)])
        return self._hooks.xb_to_numpy(tensors=[self.run(call, hook, tensor, **arguments)])[0]

    def run(self, call: str, hook: Any, tensor: Any, **arguments: Any) -> Any:
        """Run a collective hook on the group's device."""
        (tensor,) = self._hooks.xb_move(
            tensors=[tensor], device=self.device, dtype=None, non_blocking=False
        )
        try:
            return hook(tensor=tensor, **arguments)
        except (RuntimeError, OSError, SystemError) as error:
            self.meeting.abandon(self.rank)
            raise ExecutionError(
                f"{call} was cut off: a peer died, or the network failed. See the other ranks' "
                "output."
            ) from error
