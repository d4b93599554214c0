"""The train hooks on torch."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from xbackend import Device, UnsupportedError, hookimpl
from xbackend.hookspecs.train import LayerInfo, OptimizerSpec, OptimizerState
from xbackend_torch import optimizers, private

_FSDP = "torch.distributed.fsdp"
_NORMS = (private.BatchNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# Parameters that fully_shard has replaced, for as long as an earlier optimizer holds on to them.
_replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@hookimpl
def xb_wrap(model: Any, strategy: str, device: Device, find_unused_parameters: bool) -> Any:
    if strategy == "ddp":
        # Looking for unused parameters fixes the buckets too, and two ranks sum alike in any order.
        if not find_unused_parameters and torch.distributed.get_world_size() > 2:
            return private.FixedBucketsDDP(model)
        return nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=find_unused_parameters
        )
    if device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise UnsupportedError(
            f"fully_shard needs a GPU in torch {torch.__version__}, and this process is on the "
            "CPU. Use strategy='ddp', or upgrade torch."
        )
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for tensor in itertools.chain(model.parameters(), model.buffers()):
        shared = tensor.detach().contiguous()  # fully_shard would mix the ranks' own weights
        torch.distributed.broadcast(shared.view(-1).view(torch.uint8), 0)
        tensor.detach().copy_(shared)
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    before = {id(parameter): parameter for parameter in model.parameters()}
    for part in (*_blocks(model), model):
        fully_shard(part, mesh=mesh)
    _replaced.update({key: before[key] for key in before.keys() - map(id, model.parameters())})
    return model


def _blocks(model: Any) -> list[Any]:
    """Return the members of the outermost ModuleLists, which are gathered one at a time."""
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    tied = {key for key, run in itertools.groupby(sorted(uses)) if len(list(run)) > 1}
    found, pending = [], [model]
    while pending:
        layer = pending.pop()
        for child in layer.children():
            own = {id(parameter) for parameter in child.parameters()}
            callable_block = type(child).forward is not nn.Module.forward
            if isinstance(layer, nn.ModuleList) and callable_block and own and not own & tied:
                found.append(child)
            else:
                pending.append(child)
    return found


@hookimpl
def xb_is_parallel(model: Any) -> bool:
    return isinstance(model, nn.parallel.DistributedDataParallel) or any(
        private.is_loaded_subclass(type(model), _FSDP, name)
        for name in ("FSDPModule", "FullyShardedDataParallel")
    )


@hookimpl
@contextmanager
def xb_no_sync(model: Any) -> Iterator[None]:
    if not hasattr(model, "set_requires_gradient_sync"):
        with model.no_sync():
            yield
        return
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)


@hookimpl
def xb_layer_info(layer: Any) -> LayerInfo:
    return LayerInfo(
        dict(layer.named_children()),
        dict(layer.named_parameters(recurse=False, remove_duplicate=False)),
        isinstance(layer, _NORMS),
        isinstance(layer, private.BatchNormBase) and layer.running_mean is not None,
    )


@hookimpl
def xb_trainable(parameters: list[Any]) -> list[bool]:
    return [parameter.requires_grad for parameter in parameters]


@hookimpl
def xb_set_trainable(parameters: list[Any], flag: bool) -> None:
    for parameter in parameters:
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.requires_grad_(flag)


def _stay_in_eval(layer: Any, mode: bool = True) -> Any:
    return type(layer).train(layer, False)


@hookimpl
def xb_freeze_statistics(layer: Any) -> None:
    layer.train = functools.partial(_stay_in_eval, layer)  # unlike a closure, this is copied right
    layer.train()


@hookimpl
def xb_is_optimizer(candidate: object) -> bool:
    return isinstance(candidate, torch.optim.Optimizer)


@hookimpl
def xb_optimizer(spec: OptimizerSpec) -> Any:
    groups = [
        {
            "params": group.parameters,
            "lr": spec.lr * group.lr_scale,
            "weight_decay": group.weight_decay,
            optimizers.BASE_LR: spec.lr,
            optimizers.LR_SCALE: group.lr_scale,
        }
        for group in spec.groups
    ]
    if spec.name == "sgd":
        return torch.optim.SGD(groups, lr=spec.lr, momentum=spec.momentum)
    kind = torch.optim.Adam if spec.name == "adam" else torch.optim.AdamW
    return kind(groups, lr=spec.lr, betas=spec.betas, eps=spec.eps)


@hookimpl
def xb_clip(optimizer: Any, max_norm: float) -> Any:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(map(private.is_fsdp1_parameter, parameters)):
        raise UnsupportedError(
            "Each rank sees only its shard of an FSDP1 model's gradients. Call the wrapper's own "
            "clip_grad_norm_, or wrap the model with xb.train.wrap(model, 'fsdp')."
        )
    norm = nn.utils.clip_grad_norm_(parameters, max_norm)
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm


@hookimpl
def xb_step(optimizer: Any) -> None:
    if _replaced and any(id(p) in _replaced for g in optimizer.param_groups for p in g["params"]):
        raise UnsupportedError(
            "This optimizer holds parameters that wrap(model, 'fsdp') has since replaced by "
            "shards, so it would train nothing. Build it after wrapping the model."
        )
    optimizer.step()


@hookimpl
def xb_zero_grad(optimizer: Any) -> None:
    optimizer.zero_grad(set_to_none=True)


@hookimpl
def xb_set_lr(optimizer: Any, lr: float) -> None:
    scales = optimizers.learning_rates(optimizer)[1]
    for group, scale in zip(optimizer.param_groups, scales, strict=True):
        optimizers.set_rate(group, lr, scale)


@hookimpl
def xb_optimizer_state(optimizer: Any) -> OptimizerState:
    return optimizers.describe(optimizer)


@hookimpl
def xb_prepare_optimizer(optimizer: Any, state: OptimizerState) -> Callable[[], None]:
    return optimizers.prepare(optimizer, state)


@hookimpl
def xb_no_grad() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch.no_grad()
    return context


@hookimpl
def xb_autocast(device: Device) -> AbstractContextManager[Any] | None:
    if device.type == "cuda" and not torch.cuda.is_bf16_supported():
        return None
    context: AbstractContextManager[Any] = torch.autocast(device.type, torch.bfloat16)
    return context


def _wide(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return torch.scalar_tensor(value, dtype=torch.float64)
    plain = value.detach().reshape(())
    return (plain.cpu() if plain.is_mps else plain).double()  # mps has no float64


@hookimpl
def xb_accumulate(totals: list[Any], values: list[Any], weight: Any) -> list[Any]:
    if isinstance(weight, torch.Tensor):
        wide = _wide(weight)
        terms = [torch.where(wide == 0, 0.0, _wide(value) * wide) for value in values]
    else:
        terms = [_wide(value) * weight for value in values]
    return [
        term if total is None else total + term for total, term in zip(totals, terms, strict=True)
    ]
