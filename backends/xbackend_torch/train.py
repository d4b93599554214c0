"""The train hooks on torch."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from xbackend import Device, hookimpl
from xbackend.hookspecs.train import LayerInfo, OptimizerSpec, OptimizerState
from xbackend_torch import (
    ddp_private,
    fsdp,
    gradients,
    meta_tensors,
    norms,
    optimizers,
    private,
    train_private,
)

_FSDP = "torch.distributed.fsdp"
_NORMS = (private.BatchNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_built: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers from xb_optimizer


@hookimpl
def xb_place_model(model: Any, device: Device, is_to_be_sharded: bool) -> bool:
    blank = meta_tensors.meta_names(model)
    if blank and not is_to_be_sharded:
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.is_meta:
                meta_tensors.give_memory(tensor, device)
        meta_tensors.FillCheck(model, blank)
    return is_to_be_sharded


@hookimpl
def xb_wrap(model: Any, strategy: str, device: Device, find_unused_parameters: bool) -> Any:
    return xb_wrap_in_group(model, strategy, device, find_unused_parameters, None)


@hookimpl
def xb_wrap_in_group(
    model: Any, strategy: str, device: Device, find_unused_parameters: bool, group: Any
) -> Any:
    if strategy == "ddp":
        return ddp_private.Replica(model, find_unused_parameters, group)
    return fsdp.shard(model, device, group)


@hookimpl
def xb_sync_norm(layer: Any, group: Any) -> None:
    norms.synchronise(layer, group)


@hookimpl
def xb_is_parallel(model: Any) -> bool:
    return isinstance(model, nn.parallel.DistributedDataParallel) or any(
        private.is_loaded_subclass(type(model), _FSDP, name)
        for name in ("FSDPModule", "FullyShardedDataParallel")
    )


@hookimpl
def xb_no_sync(model: Any) -> AbstractContextManager[Any]:
    return fsdp.no_sync(model) if hasattr(model, "set_requires_gradient_sync") else model.no_sync()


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
    """The `train` method of a frozen norm in a pickle from release 0.1.0."""
    return norms.StayInEval(layer)()


@hookimpl
def xb_freeze_statistics(layer: Any) -> None:
    norms.freeze_statistics(layer)


@hookimpl
def xb_is_optimizer(candidate: object) -> bool:
    return isinstance(candidate, torch.optim.Optimizer)


@hookimpl
def xb_optimizer(spec: OptimizerSpec) -> Any:
    groups = [
        {
            "params": members,
            "lr": spec.lr * group.lr_scale,
            "weight_decay": group.weight_decay,
            optimizers.BASE_LR: spec.lr,
            optimizers.LR_SCALE: group.lr_scale,
        }
        for group in spec.groups
        for members in _sharded_apart(group.parameters)
    ]
    if spec.name == "sgd":
        optimizer = torch.optim.SGD(groups, lr=spec.lr, momentum=spec.momentum)
    else:
        kind = torch.optim.Adam if spec.name == "adam" else torch.optim.AdamW
        optimizer = kind(groups, lr=spec.lr, betas=spec.betas, eps=spec.eps)
    _built.add(optimizer)
    return optimizer


def _sharded_apart(parameters: list[Any]) -> list[list[Any]]:
    # On a GPU a group is stepped by calls that cannot mix plain tensors, or different meshes.
    by_mesh: dict[Any, list[Any]] = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [*by_mesh.values()]


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@hookimpl
def xb_settle_gradients(optimizer: Any) -> None:
    parameters = _parameters(optimizer)
    ddp_private.settle(parameters)
    fsdp.settle(parameters)
    if optimizer not in _built:
        return
    for group in optimizer.param_groups:
        takes_sparse = "momentum" in group and not group["weight_decay"]
        for parameter in group["params"]:
            if not parameter.requires_grad:  # it may have been frozen since its backward pass
                parameter.grad = None
            elif not takes_sparse and parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()


@hookimpl
def xb_clip(optimizer: Any, max_norm: float) -> Any:
    return gradients.clip(_parameters(optimizer), max_norm)


@hookimpl
def xb_unscale(optimizer: Any, scale: float) -> bool:
    is_finite: bool = gradients.unscale(_parameters(optimizer), scale)
    return is_finite


@hookimpl
def xb_step(optimizer: Any) -> None:
    fsdp.require_current(_parameters(optimizer))
    optimizer.step()


@hookimpl
def xb_zero_grad(optimizer: Any) -> None:
    parameters = _parameters(optimizer)
    ddp_private.note_dropped_gradients(parameters)
    fsdp.settle(parameters)  # or what no_sync has kept would come back in the next step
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
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return None
    context: AbstractContextManager[Any] = torch.autocast(device.type, torch.bfloat16)
    return context


@hookimpl
def xb_autocast_float16(device: Device) -> AbstractContextManager[Any] | None:
    context: AbstractContextManager[Any] = torch.autocast(device.type, torch.float16)
    return context


@hookimpl
def xb_copy_model(model: Any) -> Any:
    twin = train_private.whole_copy(model)
    for layer in twin.modules():
        layer.training = False  # a layer's own eval() may do more, such as merge LoRA
    return twin


@hookimpl
def xb_blend(average: Any, model: Any, weight: float) -> None:
    own, followed = [*average.parameters()], [*model.parameters()]
    if [p.shape for p in own] != [p.shape for p in followed]:
        raise ValueError("it has other parameters")
    alike: tuple[list[Any], list[Any]] = ([], [])
    with torch.no_grad():
        for target, source in zip(own, followed, strict=True):
            if hasattr(source, "full_tensor"):  # one at a time, since each is a temporary copy
                source = source.full_tensor()
            elif target.is_floating_point() and source.to(target) is source:
                alike[0].append(target)
                alike[1].append(source)
                continue
            if target.is_floating_point() or target.is_complex():
                target.lerp_(source.to(target), weight)
            else:
                target.copy_(source)
        train_private.move_towards(*alike, weight)
        for twin, layer in zip(average.modules(), model.modules(), strict=False):
            for name, source in layer.named_buffers(recurse=False):
                target = getattr(twin, name, None)
                if target is not None and target.shape == source.shape:  # else a cache has grown
                    target.copy_(source)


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
