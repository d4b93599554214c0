"""The checkpoint hooks on torch."""

from __future__ import annotations

import functools
import itertools
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from xbackend import hookimpl
from xbackend.hookspecs.checkpoints import TensorShard
from xbackend_torch import optimizer_private, private, state

_RUN = 1 << 22


@hookimpl
def xb_open_shards(model: Any, writable: bool) -> AbstractContextManager[Any] | None:
    if (dtensor := sys.modules.get(private.DTENSOR)) is None:
        return None
    tensors = itertools.chain(model.parameters(), model.buffers())
    kinds = {type(way) for t in tensors if private.is_spread(t) for way in t.placements}
    # A partial sum, or the strided shard of FSDP over tensor parallelism, is not one box.
    if kinds and kinds <= {dtensor.Shard, dtensor.Replicate}:
        return state.xb_unshard(model, writable)
    return None


@hookimpl
def xb_shard(tensor: Any, parameter: Any) -> TensorShard | None:
    if not private.is_spread(tensor):
        return None
    start, ranks, is_first = _place(tensor.shape, tensor.device_mesh, tensor.placements)
    with torch.no_grad():
        return TensorShard(tensor.to_local(), start, ranks, is_first)


@functools.lru_cache(1024)
def _place(shape: Any, mesh: Any, placements: Any) -> tuple[tuple[int, ...], int, bool]:
    start, lengths, coordinate = [0] * len(shape), list(shape), mesh.get_coordinate()
    is_first = coordinate is not None
    for way, index, count in zip(placements, coordinate or (), mesh.shape, strict=False):
        if way.is_shard():  # as torch.chunk cuts: the last ranks get less, or nothing
            step = -(-lengths[way.dim] // count)
            skipped = min(index * step, lengths[way.dim])
            start[way.dim] += skipped
            lengths[way.dim] = min(step, lengths[way.dim] - skipped)
        elif index:
            is_first = False
    return tuple(start), mesh.size(), is_first


@hookimpl
def xb_digest(tensor: Any) -> str | None:
    # mps has no float64.
    if tensor.is_cpu or tensor.is_mps or tensor.is_complex() or private.is_spread(tensor):
        return None
    flat = tensor.detach().reshape(-1)
    ramp = torch.arange(1, min(len(flat), _RUN) + 1, dtype=torch.float64, device=flat.device)
    sums = [(run.double() * ramp[: len(run)].sqrt()).sum() for run in flat.split(_RUN)]
    return repr(torch.stack(sums).tolist())


@hookimpl
def xb_state_loaded(thing: Any) -> None:
    if isinstance(thing, torch.nn.Module):
        thing.zero_grad(set_to_none=True)
        for layer in thing.modules():
            optimizer_private.drop_unreduced_gradients(layer)
