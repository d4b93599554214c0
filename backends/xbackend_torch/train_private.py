"""What the train hooks need of torch's private API, besides DDP's."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch

from xbackend_torch import private

BatchNorm = torch.nn.modules.batchnorm._BatchNorm

_FSDP = "torch.distributed.fsdp"


def _by_kind(tensors: list[Any]) -> dict[tuple[Any, Any], list[Any]]:
    found = defaultdict(list)
    for tensor in tensors:
        found[tensor.device, tensor.dtype].append(tensor)
    return found


def norms(tensors: list[Any], order: float, at_least: Any) -> list[Any]:
    """Return the tensors' norms, in any order, in a dtype that is no narrower than `at_least`."""
    return [
        norm
        for (_, dtype), alike in _by_kind(tensors).items()
        for wide in [torch.promote_types(dtype, at_least)]
        for norm in torch._foreach_norm(alike, order, None if wide == dtype else wide)
    ]


def multiply(tensors: list[Any], factor: Any) -> None:
    """Multiply tensors in place by a number or a 0-d tensor."""
    for (device, _), alike in _by_kind(tensors).items():
        torch._foreach_mul_(alike, factor.to(device) if torch.is_tensor(factor) else factor)


def move_towards(tensors: list[Any], ends: list[Any], weight: float) -> None:
    """Move each tensor in place by `weight` towards its end."""
    if tensors:
        torch._foreach_lerp_(tensors, ends, weight)


def meta_buffers_without_state(model: Any) -> dict[str, Any]:
    """Return the buffers on the meta device that no state dict holds."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, layer in model.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if buffer.is_meta and name in layer._non_persistent_buffers_set
    }


def reduce_kept_gradients(model: Any) -> None:
    """Reduce the whole gradients that passes under `no_sync` have left in a sharded model."""
    state = model._get_fsdp_state()
    if state._is_root:  # which is None until the first forward pass
        state._root_post_backward_final_callback()


def whole_copy(model: Any) -> Any:
    """Return a deep copy without sharding, which `fully_shard` by itself forbids."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        if hasattr(parameter, "full_tensor"):
            memo[id(parameter)] = torch.nn.Parameter(parameter.detach().full_tensor())
    for layer in model.modules():
        for name, value in vars(layer).items():
            if torch.is_tensor(value) and not value.is_leaf:  # such as weight_norm's weight
                memo[id(value)] = value.detach().clone()
            elif name.endswith("_hooks") and isinstance(value, dict):
                memo[id(value)] = type(value)()
    sharded = [
        m for m in model.modules() if private.is_loaded_subclass(type(m), _FSDP, "FSDPModule")
    ]
    memo.update({id(layer): object.__new__(type(layer).__bases__[-1]) for layer in sharded})
    for layer in model.modules():
        for name, hooks in vars(layer).items():
            if name.endswith("_hooks") and isinstance(hooks, dict):
                kept = {key: hook for key, hook in hooks.items() if not _is_from_fsdp(hook)}
                memo[id(hooks)].update(copy.deepcopy(kept, memo))
    for layer in sharded:
        own = {name: value for name, value in vars(layer).items() if "_composable_" not in name}
        vars(memo[id(layer)]).update(copy.deepcopy(own, memo))
    twin = copy.deepcopy(model, memo)
    for layer in twin.modules() if sharded else ():
        for mark in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
            vars(layer).pop(mark, None)
    return twin


def _is_from_fsdp(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_FSDP)
