"""Gradients of any kind, dense, sparse or sharded: their norm and their scale."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import paddle
import paddle.distributed as dist

from xbackend_paddle import sharded_private, train_private


def _own_gradients(parameters: list[Any]) -> dict[Any, list[Any]]:
    """Return this rank's gradients, keyed by the group over which they are spread, if any."""
    found = defaultdict(list)
    for parameter in parameters:
        if wrapper := sharded_private.sharding_of(parameter):
            group, gradient = wrapper.process_group, parameter.bw_storage
        else:
            group, gradient = None, train_private.gradient_of(parameter)
        if gradient is not None and not parameter.stop_gradient and 0 not in gradient.shape:
            found[group].append(gradient)
    return found


def _total_norm(gradients: dict[Any, list[Any]], dtype: str) -> Any:
    totals = []
    for group, tensors in gradients.items():
        squares = [train_private.sum_of_squares(tensor, dtype) for tensor in tensors]
        totals.append(paddle.concat(squares).sum())
        if group is not None:
            dist.all_reduce(totals[-1], group=group)
    return sum(totals[1:], totals[0]).sqrt()


def clip(parameters: list[Any], max_norm: float) -> Any:
    """Do `xb_clip`."""
    if not (gradients := _own_gradients(parameters)):
        return paddle.zeros([], "float32")
    tensors = [tensor for each in gradients.values() for tensor in each]
    dtype = "float64" if any(tensor.dtype == paddle.float64 for tensor in tensors) else "float32"
    with train_private.plain_arithmetic():
        norm = _total_norm(gradients, dtype)
        # Squares overflow from 2e19 on. Only on the CPU is it free to look whether they have.
        if norm.place.is_cpu_place() and math.isinf(norm):
            norm = _total_norm(gradients, "float64")
        if max_norm != math.inf:
            factor = (max_norm / (norm + 1e-6)).clip(max=1.0).astype(dtype)
            for tensor in tensors:
                train_private.multiply(tensor, factor)
        return norm.astype(dtype)


def unscale(parameters: list[Any], scale: float) -> bool:
    """Do `xb_unscale`."""
    tensors = [tensor for each in _own_gradients(parameters).values() for tensor in each]
    with train_private.plain_arithmetic():
        for tensor in tensors if scale != 1 else ():
            train_private.multiply(tensor, 1 / scale)
        flags = [train_private.values_of(tensor).isfinite().all() for tensor in tensors]
        return not flags or bool(paddle.stack(flags).all())
