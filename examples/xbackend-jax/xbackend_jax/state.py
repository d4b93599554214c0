"""The state hooks. A layer's tensors are flax's variables, since JAX's arrays cannot change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx

from xbackend import hookimpl
from xbackend.hookspecs.state import LayerKind, LayerParts, Layout, WeightRule

_KINDS: dict[type, LayerKind] = {
    nnx.Linear: "linear",
    nnx.Conv: "conv",
    nnx.Embed: "embedding",
    nnx.BatchNorm: "batch_norm",
    nnx.LayerNorm: "layer_norm",
    nnx.GroupNorm: "group_norm",
}
_SCALE = WeightRule("weight", "scale")
_RULES = {
    "linear": [WeightRule("weight", "kernel", transpose=True)],
    "conv": [WeightRule("weight", "kernel", axes=(..., 1, 0))],
    "embedding": [WeightRule("weight", "embedding")],
    "batch_norm": [_SCALE, WeightRule("running_mean", "mean"), WeightRule("running_var", "var")],
    "layer_norm": [_SCALE],
    "group_norm": [_SCALE],
}
_MODE_FLAGS = ("deterministic", "use_running_average")


@hookimpl
def xb_weight_layout() -> Layout:
    return Layout("flax", _RULES)


@hookimpl
def xb_layer_parts(layer: Any) -> LayerParts:
    holder = layer.layers if isinstance(layer, nnx.Sequential) else layer  # torch says just "0"
    parts = {str(name): part for name, part in vars(holder).items()}
    return LayerParts(
        {name: part for name, part in parts.items() if isinstance(part, nnx.Module)},
        {name: part for name, part in parts.items() if isinstance(part, nnx.Variable)},
        next((kind for base, kind in _KINDS.items() if isinstance(layer, base)), None),
    )


@hookimpl
def xb_assign(tensor: Any, value: Any) -> None:
    tensor.set_value(jax.device_put(value, tensor[...].sharding, may_alias=False))


@hookimpl
def xb_watch(layer: Any, callback: Callable[[Any], None]) -> Callable[[], object]:
    own = type(layer)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = own.__call__(self, *args, **kwargs)
        callback(output)
        return output

    # flax has no hooks on calls, and Python looks for __call__ on the class only.
    object.__setattr__(layer, "__class__", type(own.__name__, (own,), {"__call__": call}))
    return lambda: object.__setattr__(layer, "__class__", own)


@hookimpl
@contextmanager
def xb_inference(model: Any) -> Iterator[None]:
    layers = [layer for _, layer in nnx.iter_modules(model)]
    flags = [(each, f, vars(each)[f]) for each in layers for f in _MODE_FLAGS if f in vars(each)]
    values = nnx.to_pure_dict(nnx.state(model))
    model.eval()
    try:
        yield
    finally:
        nnx.update(model, values)
        for flag in flags:
            setattr(*flag)
