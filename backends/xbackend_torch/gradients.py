"""Gradients of any kind, dense, sparse or sharded: their norm, their scale and their average."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from xbackend import UnsupportedError
from xbackend_torch import private, train_private

_BUCKET_BYTES = 25 << 20
_ABSENT, _SPARSE, _DENSE = range(3)


def _local_values(parameters: list[Any]) -> dict[Any, list[Any]]:
    """Return this rank's gradient values as plain tensors, keyed by how they are spread."""
    found: dict[Any, list[Any]] = defaultdict(list)
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()  # an index may repeat
            found[None].append(parameter.grad.values())
        elif hasattr(gradient, "device_mesh"):
            if any(placement.is_partial() for placement in gradient.placements):
                parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
            found[gradient.device_mesh, gradient.placements].append(gradient.to_local())
        else:
            found[None].append(gradient)
    return found


def _joined(scalars: Iterable[Any]) -> Any:
    first, *rest = scalars
    is_apart = any(scalar.device != first.device for scalar in rest)
    return torch.stack([first, *((each.to(first.device) for each in rest) if is_apart else rest)])


def _total_norm(values: dict[Any, list[Any]], at_least: Any) -> Any:
    totals = []
    for spread, tensors in values.items():
        total = torch.linalg.vector_norm(_joined(train_private.norms(tensors, 2, at_least)))
        if spread is not None:
            mesh, placements = spread
            total = total.square()
            for axis, placement in enumerate(placements):
                if not placement.is_replicate():
                    dist.all_reduce(total, group=mesh.get_group(axis))
            total = total.sqrt()
        totals.append(total)
    return totals[0] if len(totals) == 1 else torch.linalg.vector_norm(_joined(totals))


@torch.no_grad()  # type: ignore[untyped-decorator]
def clip(parameters: list[Any], max_norm: float) -> Any:
    """Do `xb_clip`."""
    if any(map(private.is_fsdp1_parameter, parameters)):
        raise UnsupportedError(
            "Each rank sees only its shard of an FSDP1 model's gradients. Call the wrapper's own "
            "clip_grad_norm_, or wrap the model with xb.train.wrap(model, 'fsdp')."
        )
    if not (values := _local_values(parameters)):
        return torch.tensor(0.0)
    norm = _total_norm(values, torch.float32)
    dtype = norm.dtype
    # Squares overflow from 2e19 on. Only on the CPU is it free to look whether they have.
    if norm.is_cpu and math.isinf(norm):
        norm = _total_norm(values, torch.float64)
    if max_norm != math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).to(dtype)
        train_private.multiply([tensor for each in values.values() for tensor in each], factor)
    return norm.to(dtype)


@torch.no_grad()  # type: ignore[untyped-decorator]
def unscale(parameters: list[Any], scale: float) -> bool:
    """Do `xb_unscale`."""
    tensors = [t for each in _local_values(parameters).values() for t in each if t.numel()]
    if not tensors:
        return True
    if scale != 1:
        train_private.multiply(tensors, 1 / scale)
    return bool(_joined(train_private.norms(tensors, math.inf, torch.float16)).isfinite().all())


@torch.no_grad()  # type: ignore[untyped-decorator]
def average_gradients(parameters: list[Any], group: Any) -> None:
    """Average gradients over the ranks. One that no rank has stays absent. Collective."""
    own = [
        _ABSENT if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters
    ]
    kinds = torch.tensor(own, device=parameters[0].device)
    dist.all_reduce(kinds, dist.ReduceOp.MAX, group)
    size = dist.get_world_size(group)
    buckets: dict[Any, list[Any]] = defaultdict(list)
    filled: dict[Any, int] = defaultdict(int)
    for parameter, kind in zip(parameters, kinds.tolist(), strict=True):
        gradient = parameter.grad
        if kind == _SPARSE:
            gradient = torch.zeros_like(parameter).to_sparse(1) if gradient is None else gradient
            parameter.grad = gradient.coalesce() / size
            dist.all_reduce(parameter.grad, group=group)
        elif kind == _DENSE:
            parameter.grad = (
                torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            )
            filled[parameter.dtype] += parameter.nbytes
            buckets[parameter.dtype, filled[parameter.dtype] // _BUCKET_BYTES].append(
                parameter.grad
            )
    for gradients in buckets.values():
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(size)
        dist.all_reduce(flat, group=group)
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))
