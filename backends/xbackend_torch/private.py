"""What the core, dist, train and data hooks need of torch's private API."""

from __future__ import annotations

import sys
from typing import Any

import torch

# The modules are looked up, not imported: whoever made such a wrapper has imported its module.
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
)

DTENSOR = "torch.distributed.tensor"
BatchNormBase = torch.nn.modules.batchnorm._NormBase  # of batch and instance norms


def is_loaded_subclass(kind: type, module: str, name: str) -> bool:
    """Tell whether `kind` derives from `module.name`, without importing the module."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_spread(tensor: Any) -> bool:
    """Tell whether a tensor is a DTensor."""
    return is_loaded_subclass(type(tensor), DTENSOR, "DTensor")


def inner_attribute(kind: type) -> str | None:
    """Name the attribute in which wrappers of this type keep their model."""
    for module, name, attribute in _WRAPPERS:
        if is_loaded_subclass(kind, module, name):
            return attribute
    return None


def model_in_function(function: Any) -> object | None:
    """Find the model in the plain function that compiling a compiled model gives."""
    original = getattr(function, "_torchdynamo_orig_callable", None)
    owner: object = getattr(getattr(original, "__wrapped__", original), "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else None


def custom_device_type() -> str:
    """Return the name that an out-of-tree accelerator has registered, such as `npu`."""
    return str(torch._C._get_privateuse1_backend_name())


class FixedBucketsDDP(torch.nn.parallel.DistributedDataParallel):
    """The class that release 0.1.0 wrapped models in, which its pickles name."""


def is_fsdp1_parameter(parameter: Any) -> bool:
    """Tell whether FSDP1 has flattened and sharded this parameter."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")
