"""`all_reduce` and `all_gather`, right for every dtype and shape.

The ranks first compare what they hold, so a mismatch raises everywhere before a native collective
could corrupt it. Small values travel in that same message.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend._base.arguments import kind_of, one_of
from xbackend._base.containers import is_container
from xbackend._base.devices import Device
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._base.nests import Flat, flatten, render
from xbackend._dist.channel import Channel
from xbackend._plugins.registry import Loaded
from xbackend._runtime.conversion import SHARED_DTYPES, is_number, is_numeric_array, prepare

_UFUNCS: dict[str, Any] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_INLINE_ELEMENTS = 64

Exchange = Callable[[str, Callable[[], Any]], list[Any]]


def _is_halved(dtype: np.dtype[Any], op: str) -> bool:
    return dtype.name == "int64" and op in ("sum", "mean")


def _widened(array: NDArray[Any], op: str) -> NDArray[Any]:
    """Return `array` in a form that every transport takes, and whose sum cannot wrap round."""
    dtype = array.dtype
    if _is_halved(dtype, op):
        return np.stack([array >> 32, array & 0xFFFFFFFF]).astype("int64")
    floating = dtype.name if dtype.kind == "c" or dtype.itemsize == 8 else "float32"
    return array.astype("int64" if dtype.kind in "biu" else floating, order="C")


def _finish(total: Any, dtype: np.dtype[Any], op: str, count: int, name: str) -> NDArray[Any]:
    """Turn the total of widened arrays into the result."""
    fits = True
    if _is_halved(dtype, op):
        high, low = total[0] + (total[1] >> 32), total[1] & 0xFFFFFFFF
        fits = bool(np.all((high >= -(2**31)) & (high < 2**31)))
        total = high * 2.0**32 + low if op == "mean" else (high << 32) | low
    wide: NDArray[Any] = np.asarray(total / count if op == "mean" else total)
    if dtype.kind in "biu" and (op == "mean" or (op, dtype.kind) == ("sum", "b")):
        return wide
    with np.errstate(over="ignore"):
        result = wide.astype(dtype)
    if dtype.kind in "iu" and not (fits and np.array_equal(result, wide)):
        raise InvalidValueError(
            f"The sum of {name} does not fit in {dtype}. Cast it to a wider dtype."
        )
    return result


def _reduce_numbers(values: list[Any], op: str) -> Any:
    if op in ("sum", "mean"):
        return sum(values) / len(values) if op == "mean" else sum(values)
    return (
        math.nan
        if any(value != value for value in values)
        else {"min": min, "max": max}[op](values)
    )


class Reducer:
    """One call of `all_reduce` or `all_gather`; `channel` is None in a world of one."""

    def __init__(self, backend: Loaded, channel: Channel | None, exchange: Exchange) -> None:
        self._backend = backend
        self._hooks = backend.hooks
        self._channel = channel
        self._exchange = exchange

    def all_reduce(self, x: Any, op: str) -> Any:
        """Reduce every leaf of `x`, pairing leaves by their path."""
        flat = Flat([], [], list)
        names: list[str] = []

        def offer() -> tuple[str, dict[str, tuple[str, Any]]]:
            nonlocal flat
            one_of("op", op, _UFUNCS)
            flat = flatten(
                x,
                lambda node: isinstance(node, self._backend.tensor_types),
                "x",
                is_item=lambda node: node is not None and not is_container(type(node)),
            )
            names.extend(render("x", path) for path in flat.paths)
            leaves = zip(names, flat.leaves, strict=True)
            return op, {name: self._offer(name, leaf, op) for name, leaf in leaves}

        offers = self._exchange("all_reduce", offer)
        _require_alike(offers)
        results = {}
        for name, leaf in sorted(zip(names, flat.leaves, strict=True), key=lambda pair: pair[0]):
            values = [leaves[name][1] for _, leaves in offers]
            results[name] = self._reduce(name, leaf, values, op)
        return flat.rebuild([results[name] for name in names])

    def all_gather(self, tensor: Any) -> Any:
        """Join every rank's tensor along axis 0."""

        def offer() -> NDArray[Any]:
            self._form("The argument of all_gather", tensor)
            return np.atleast_1d(self._array(tensor))

        arrays = self._exchange("all_gather", offer)
        filled = [(rank, array) for rank, array in enumerate(arrays) if len(array)] or [
            (0, arrays[0])
        ]
        first_rank, first = filled[0]
        for rank, array in filled:  # a rank without rows cannot know their shape, so it is excused
            if (array.dtype, array.shape[1:]) != (first.dtype, first.shape[1:]):
                raise InvalidValueError(
                    f"all_gather got {first.dtype}{list(first.shape)} on rank {first_rank} and "
                    f"{array.dtype}{list(array.shape)} on rank {rank}. Only axis 0 may differ."
                )
        return self._like(tensor, np.concatenate([array for _, array in filled]))

    def _form(self, name: str, leaf: Any) -> tuple[str, tuple[int, ...]]:
        if isinstance(leaf, self._backend.tensor_types):
            shape, dtype, _ = self._hooks.xb_tensor_info(tensors=[leaf])[0]
        elif is_numeric_array(leaf):
            shape, dtype = leaf.shape, leaf.dtype.name
        else:
            raise InvalidTypeError(
                f"{name} is a {kind_of(leaf)}, not a "
                f"{self._backend.name} tensor or an array. Send other values with gather_objects."
            )
        if dtype not in SHARED_DTYPES and dtype not in ("uint16", "uint32"):
            raise InvalidTypeError(f"{name} has dtype {dtype}. Cast it to int64 or float32 first.")
        return dtype, shape

    def _offer(self, name: str, leaf: Any, op: str) -> tuple[str, Any]:
        """Return a leaf's form, and its value unless that is too large to come along."""
        if is_number(leaf):
            dtype, offer = type(leaf).__name__, ("a Python number", leaf)
        else:
            dtype, shape = self._form(name, leaf)
            inline = self._channel is None or math.prod(shape) <= _INLINE_ELEMENTS
            offer = (f"{dtype}{list(shape)}", self._array(leaf) if inline else None)
        if dtype.startswith("complex") and op in ("min", "max"):
            raise InvalidTypeError(f"{name} is complex, and so has no {op}. Reduce its parts.")
        return offer

    def _array(self, leaf: Any) -> NDArray[Any]:
        if isinstance(leaf, self._backend.tensor_types):
            return self._hooks.xb_to_numpy(tensors=[leaf])[0]
        return np.asarray(leaf)

    def _like(self, leaf: Any, result: NDArray[Any]) -> Any:
        if not isinstance(leaf, self._backend.tensor_types):
            return result[()] if isinstance(leaf, np.generic) and not result.ndim else result
        (tensor,) = self._hooks.xb_from_numpy(arrays=[prepare(result, "The result", copy=False)])
        return self._moved(tensor, self._hooks.xb_tensor_info(tensors=[leaf])[0].device)

    def _moved(self, tensor: Any, device: Device) -> Any:
        return self._hooks.xb_move(tensors=[tensor], device=device, dtype=None, non_blocking=False)[
            0
        ]

    def _reduce(self, name: str, leaf: Any, values: list[Any], op: str) -> Any:
        if is_number(leaf):
            return _reduce_numbers(values, op)
        if values[0] is not None:
            dtype = values[0].dtype
            with np.errstate(all="ignore"):
                total = _UFUNCS[op].reduce(np.stack([_widened(value, op) for value in values]))
            return self._like(leaf, _finish(total, dtype, op, len(values), name))
        assert self._channel is not None
        if op in ("sum", "mean") and isinstance(leaf, self._backend.tensor_types):
            info = self._hooks.xb_tensor_info(tensors=[leaf])[0]
            if info.dtype in ("float32", "float64"):  # the one case that can stay on its device
                total = self._channel.run("all_reduce", self._hooks.xb_all_reduce, leaf, op="sum")
                return self._moved(total / len(values) if op == "mean" else total, info.device)
        array = self._array(leaf)
        total = self._reduce_array(self._channel, _widened(array, op), op)
        return self._like(leaf, _finish(total, array.dtype, op, len(values), name))

    def _reduce_array(self, channel: Channel, array: NDArray[Any], op: str) -> NDArray[Any]:
        work = array.reshape(-1)
        buffer = work.view(work.real.dtype)
        native_op = "sum" if op == "mean" else op
        flag_nan = native_op != "sum" and work.dtype.kind == "f"
        if flag_nan:  # gloo's min and max keep or lose a NaN depending on which rank holds it
            flags = np.isnan(buffer).astype(buffer.dtype)
            buffer = np.concatenate([buffer, flags if op == "max" else -flags])
        total = channel.run_on_array("all_reduce", self._hooks.xb_all_reduce, buffer, op=native_op)
        if flag_nan:
            total = np.where(total[work.size :] != 0, np.nan, total[: work.size])
        return np.asarray(total.view(work.dtype).reshape(array.shape))


def _require_alike(offers: list[tuple[str, dict[str, tuple[str, Any]]]]) -> None:
    first_op, first = offers[0]
    for rank, (op, leaves) in enumerate(offers[1:], 1):
        if op != first_op:
            raise InvalidValueError(
                f"all_reduce got op={first_op!r} on rank 0 and op={op!r} on rank {rank}. "
                "Pass the same on every rank."
            )
        for name in sorted(first.keys() | leaves.keys()):
            ours, theirs = (each.get(name, ("missing",))[0] for each in (first, leaves))
            if ours != theirs:
                raise InvalidValueError(
                    f"all_reduce: {name} is {ours} on rank 0 but {theirs} on rank {rank}. Every "
                    "rank must pass the same keys, shapes and dtypes."
                )
