"""The `fsdp` strategy: `fully_shard`, applied one block at a time."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from xbackend import Device, UnsupportedError
from xbackend_torch import meta_tensors, train_private

_LARGE = 1 << 20  # the elements from which a member of a Sequential is worth a gather of its own
# Parameters that fully_shard has replaced, for as long as an earlier optimizer holds on to them.
_replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Models whose latest pass kept its gradients, in an order that is the same on every rank.
_keeping: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inside_no_sync: Counter[int] = Counter()


def shard(model: Any, device: Device, group: Any) -> Any:
    """Shard a model in place. No more than one block is whole on the device at any time."""
    if device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise UnsupportedError(
            f"fully_shard needs a GPU in torch {torch.__version__}, and this process is on the "
            "CPU. Use strategy='ddp', or upgrade torch."
        )
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    blank = meta_tensors.meta_names(model)
    group = group or dist.group.WORLD
    mesh = DeviceMesh.from_group(group, device.type)
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    done: set[int] = set()
    for part in (*_blocks(model, {key for key, count in uses.items() if count > 1}), model):
        for tensor in itertools.chain(part.parameters(), part.buffers()):
            if id(tensor) not in done and not hasattr(tensor, "device_mesh"):
                _take_from_first_rank(tensor, device, group)
        before = {id(parameter): parameter for parameter in part.parameters()}
        # Or the root would show gathered copies, which freezing and optimizers would mistake.
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
        _replaced.update({key: before[key] for key in before.keys() - map(id, part.parameters())})
        done.update(map(id, part.buffers()))
        del before
    if blank:
        meta_tensors.FillCheck(model, blank)
    return model


def _take_from_first_rank(tensor: Any, device: Device, group: Any) -> None:
    """Move a tensor to the device, with rank 0's values: `fully_shard` would mix the ranks' own."""
    if tensor.is_meta:
        meta_tensors.give_memory(tensor, device)
    elif tensor.device != torch.device(device):
        tensor.data = tensor.data.to(device)
    shared = tensor.detach().contiguous()
    dist.broadcast(shared.view(-1).view(torch.uint8), dist.get_global_rank(group, 0), group)
    tensor.detach().copy_(shared)


def _blocks(layer: Any, tied: set[int]) -> Iterator[Any]:
    """Yield the members of the outermost ModuleLists, and the large ones of other Sequentials."""
    children = [*layer.children()]
    for index, child in enumerate(children):
        own = {id(parameter): parameter.numel() for parameter in child.parameters()}
        fits = type(child).forward is not nn.Module.forward and own and tied.isdisjoint(own)
        if fits and isinstance(layer, nn.ModuleList):
            yield child
        elif inner := [*_blocks(child, tied)]:
            yield from inner
        elif fits and isinstance(layer, nn.Sequential) and sum(own.values()) >= _LARGE:
            # A block misses its backward pass if its output is a view that is changed in place.
            later = children[index + 1 :]
            between = [*itertools.takewhile(lambda each: not [*each.parameters()], later)]
            if between != later and not any(getattr(each, "inplace", False) for each in between):
                yield child


@contextmanager
def no_sync(model: Any) -> Iterator[None]:
    """Do `xb_no_sync`."""
    _keeping[id(model)] = model
    _inside_no_sync[id(model)] += 1
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        _inside_no_sync[id(model)] -= 1
        if not _inside_no_sync[id(model)]:
            del _inside_no_sync[id(model)]
            model.set_requires_gradient_sync(True)


def settle(parameters: list[Any]) -> None:
    """Reduce what `no_sync` has kept in the models that these parameters belong to."""
    for key, model in [*_keeping.items()]:
        if not {*map(id, parameters)}.isdisjoint(map(id, model.parameters())):
            model.set_requires_gradient_sync(True)
            train_private.reduce_kept_gradients(model)
            if key in _inside_no_sync:
                model.set_requires_gradient_sync(False)
            else:
                del _keeping[key]


def require_current(parameters: list[Any]) -> None:
    """Refuse parameters that sharding has replaced."""
    if _replaced and any(id(parameter) in _replaced for parameter in parameters):
        raise UnsupportedError(
            "This optimizer holds parameters that wrap(model, 'fsdp') has since replaced by "
            "shards, so it would train nothing. Build it after wrapping the model."
        )
