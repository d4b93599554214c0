"""Batch norms that span the ranks."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from xbackend import UnsupportedError
from xbackend.hookspecs.train import GroupHandle
from xbackend_paddle import private, train_private


def synchronise(layer: Any, group: Any) -> None:
    """Do `xb_sync_norm`. Paddle's SyncBatchNorm runs on no CPU, and takes no group."""
    if not isinstance(layer, private.BATCH_NORMS) or isinstance(layer, nn.SyncBatchNorm):
        return
    if _translated_ops(layer) is not None:
        layer.forward = functools.partial(_translated_across_ranks, layer, GroupHandle(group))
        return
    if all(type(layer).forward is not kind.forward for kind in private.BATCH_NORMS):
        raise UnsupportedError(
            f"sync_norms would bypass the forward method of {type(layer).__name__}. Let that layer "
            "hold a plain batch norm instead of deriving from one."
        )
    layer.forward = functools.partial(_forward_across_ranks, layer, GroupHandle(group))


class _SumOverRanks(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tensor: Any, group: Any) -> Any:
        context.group = group
        return _summed(tensor, group)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _summed(gradient, context.group)


def _summed(tensor: Any, group: Any) -> Any:
    total = tensor.detach().contiguous().clone()
    dist.all_reduce(total, group=group)
    return total


def _forward_across_ranks(layer: Any, group: GroupHandle, x: Any) -> Any:
    if not (train_private.learns_statistics(layer) and dist.is_initialized()):
        return type(layer).forward(layer, x)
    mean_so_far, variance_so_far, momentum, eps, is_last, act = train_private.norm_settings(layer)
    channel = x.ndim - 1 if is_last else 1
    y, mean, variance, _ = _normalised(x, layer.weight, layer.bias, eps, channel, group.native)
    _follow(mean_so_far, mean, 1 - momentum)
    _follow(variance_so_far, variance, 1 - momentum)
    return getattr(nn.functional, act)(y) if act else y


def _translated_ops(layer: Any) -> Any:
    """Return the module of torch's operators that a translated layer calls, or None."""
    ops = getattr(type(layer).forward, "__globals__", {}).get("ops")
    return ops if hasattr(ops, "batch_norm") and hasattr(ops, "_track") else None


def _translated_across_ranks(layer: Any, group: GroupHandle, *inputs: Any, **kwargs: Any) -> Any:
    """Run a translated layer's own code, with another `batch_norm` among its operators."""
    ops = _translated_ops(layer)
    local = ops.batch_norm

    def batch_norm(*args: Any, **keywords: Any) -> Any:
        given = inspect.signature(local).bind(*args, **keywords).arguments
        x, weight, bias, mean_so_far, variance_so_far, training, momentum, eps, *_ = given.values()
        if not (training and dist.is_initialized()):
            return local(*args, **keywords)
        y, mean, variance, count = _normalised(x, weight, bias, eps, 1, group.native)
        _follow(mean_so_far, mean, momentum)
        _follow(variance_so_far, variance * count / (count - 1).clip(min=1), momentum)
        return y

    ops.batch_norm = batch_norm
    try:
        return type(layer).forward(layer, *inputs, **kwargs)
    finally:
        ops.batch_norm = local


def _follow(running: Any, now: Any, rate: float) -> None:
    with train_private.plain_arithmetic():
        running.lerp_(now.detach().astype(running.dtype), rate)


def _normalised(
    x: Any, weight: Any, bias: Any, eps: float, channel: int, group: Any
) -> tuple[Any, Any, Any, Any]:
    """Return the result, and the mean, the biased variance and the count over all ranks."""
    axes = [axis for axis in range(x.ndim) if axis != channel]
    per_channel = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    own = math.prod(x.shape[axis] for axis in axes)
    with paddle.amp.auto_cast(enable=False):
        values = x if x.dtype in (paddle.float32, paddle.float64) else x.astype("float32")
        # Sums around this rank's own mean, since squares around 0 would lose the digits they share.
        centre = values.detach().sum(axes) / max(own, 1)
        centred = values - centre.reshape(per_channel)
        shift, first, second = (
            each.astype("float64")
            for each in (centre, centred.sum(axes), centred.square().sum(axes))
        )
        moments = [
            paddle.full_like(shift, own),
            first + own * shift,
            second + (2 * first + own * shift) * shift,
        ]
        count, total, squares = _SumOverRanks.apply(paddle.stack(moments), group).unbind()
        mean = total / count
        variance = (squares / count - mean.square()).clip(min=0)
        factor = (variance + eps).rsqrt().astype(values.dtype)
        if weight is not None:
            factor = factor * weight
        offset = (mean - shift).astype(values.dtype)
        y = (centred - offset.reshape(per_channel)) * factor.reshape(per_channel)
        if bias is not None:
            y = y + bias.reshape(per_channel)
        return y.astype(x.dtype), mean, variance, count
