"""Batch norms that are frozen, and batch norms that span the ranks."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from xbackend.hookspecs.train import FROZEN_AFFINE, GroupHandle
from xbackend_torch import train_private

_frozen: weakref.WeakSet[Any] = weakref.WeakSet()


class StayInEval:
    """A frozen norm's `train` method. Unlike a closure, it is copied and pickled with the layer."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        _frozen.add(layer)
        _watch_conversions()

    def __reduce__(self) -> tuple[Any, ...]:
        return StayInEval, (self._layer,)

    def __call__(self, mode: bool = True) -> Any:
        return type(self._layer).train(self._layer, False)


def freeze_statistics(layer: Any) -> None:
    """Do `xb_freeze_statistics`."""
    layer.train = StayInEval(layer)
    layer.train()


@functools.cache
def _watch_conversions() -> None:
    nn.modules.module.register_module_buffer_registration_hook(_freeze_successor)


def _freeze_successor(layer: Any, name: str, buffer: Any) -> None:
    # convert_sync_batchnorm and its like build a new layer, and hand it only the old one's tensors.
    if name == "running_mean" and buffer is not None and layer not in _frozen:
        for old in [*_frozen]:
            if getattr(old, name, None) is buffer:
                freeze_statistics(layer)
                setattr(layer, FROZEN_AFFINE, getattr(old, FROZEN_AFFINE, False))
                return


def synchronise(layer: Any, group: Any) -> None:
    """Do `xb_sync_norm`. torch's SyncBatchNorm runs on no CPU, and drops a subclass's own code."""
    if isinstance(layer, train_private.BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
        layer.forward = functools.partial(_forward_across_ranks, layer, GroupHandle(group))


def _forward_across_ranks(layer: Any, group: GroupHandle, *inputs: Any, **kwargs: Any) -> Any:
    if not (layer.training and dist.is_initialized()):
        return type(layer).forward(layer, *inputs, **kwargs)
    with _AcrossRanks(group.native):
        return type(layer).forward(layer, *inputs, **kwargs)


class _AcrossRanks(torch.overrides.TorchFunctionMode):
    """Replaces the one call in which a layer normalises, and leaves it its own bookkeeping."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is nn.functional.batch_norm:
            function = functools.partial(_batch_norm, self._group)
        return function(*args, **(kwargs or {}))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Any, group: Any) -> Any:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return _SumOverRanks.apply(gradient, context.group), None


def _batch_norm(
    group: Any,
    x: Any,
    mean_so_far: Any,
    variance_so_far: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        return nn.functional.batch_norm(x, mean_so_far, variance_so_far, weight, bias, eps=eps)
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    axes, per_channel = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    if own := x.numel() // x.shape[1]:
        variance, mean = torch.var_mean(values, axes, correction=0)
    else:
        variance = mean = values.sum(axes)
    # In float64, since a mean square less a squared mean loses the digits that they share.
    variance, mean = variance.double(), mean.double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * own
    count, total, squares = _SumOverRanks.apply(moments, group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if mean_so_far is not None:
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            mean_so_far.lerp_(mean.to(mean_so_far.dtype), momentum)
            variance_so_far.lerp_(unbiased.to(variance_so_far.dtype), momentum)
    factor = (variance + eps).rsqrt().to(values.dtype) * (1 if weight is None else weight)
    y = (values - mean.to(values.dtype).view(per_channel)) * factor.view(per_channel)
    return (y if bias is None else y + bias.view(per_channel)).to(x.dtype)
