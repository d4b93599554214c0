"""What the state hooks need of Paddle's private API."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.nn.utils.spectral_norm_hook import SpectralNorm
from paddle.nn.utils.weight_norm_hook import WeightNorm

from xbackend.hookspecs.state import Normalization

BatchNorm = paddle.nn.layer.norm._BatchNormBase
InstanceNorm = paddle.nn.layer.norm._InstanceNormBase


def children(layer: Any) -> dict[str, Any]:
    """Return a layer's children. `named_children` would skip one that has two names."""
    return {name: child for name, child in layer._sub_layers.items() if child is not None}


def persistent_tensors(layer: Any) -> dict[str, Any]:
    """Return a layer's own parameters and the buffers that its state dict would hold."""
    return {
        name: tensor
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None and name not in layer._non_persistable_buffer_names_set
    }


def norms(layer: Any) -> Iterator[Normalization]:
    """Yield a layer's weight norms and spectral norms."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            yield Normalization("weight", hook.name, None if hook.dim == -1 else hook.dim)
        elif isinstance(hook, SpectralNorm):
            axis = hook.dim % getattr(layer, f"{hook.name}_orig").ndim
            yield Normalization("spectral", hook.name, axis)


def has_values(tensor: Any) -> bool:
    """Tell whether a tensor has the memory that its shape needs."""
    return bool(tensor._is_initialized()) or 0 in tensor.shape


def is_sliced(tensor: Any) -> bool:
    """Tell whether GroupSharded's third stage keeps a parameter's values, as a slice."""
    return getattr(tensor, "fw_storage", None) is not None


def normalized_shape(layer: Any) -> tuple[int, ...]:
    """Return the shape that a LayerNorm covers; its weights are flat."""
    return tuple(layer._normalized_shape)


def note_change(tensor: Any) -> None:
    """Make a backward pass that needs the tensor's earlier values raise."""
    tensor._bump_inplace_version()


def to_static_is_enabled() -> bool:
    """Return what `paddle.jit.enable_to_static` was last given."""
    return bool(paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static)


def buffer_restorer(layer: Any) -> Callable[[], None]:
    """Return a function that undoes any later change to a layer's own buffers."""
    copies = {
        name: (buffer, buffer.clone())
        for name, buffer in layer._buffers.items()
        if buffer is not None and buffer._is_initialized() and buffer.is_dense()
    }

    def restore() -> None:
        for name, (buffer, copy) in copies.items():
            # A cache that the layer has just grown goes with attributes of its own.
            current = layer._buffers.get(name)
            if current is not None and current.shape == copy.shape:
                layer._buffers[name] = buffer
                if buffer.numpy().tobytes() != copy.numpy().tobytes():
                    buffer.copy_(copy, True)

    return restore
