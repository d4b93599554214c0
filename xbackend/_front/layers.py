"""Walking a model's layers under the names that they have without any wrapper."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xbackend._base.arguments import kind_of
from xbackend._base.errors import InvalidTypeError
from xbackend._front.plugins import Hooks
from xbackend._front.registry import Loaded
from xbackend.hookspecs.train import LayerInfo


def require_model(backend: Loaded, model: object) -> None:
    """Refuse what is not a model of this backend's framework."""
    if not isinstance(model, backend.model_types):
        raise InvalidTypeError(
            f"Expected a {backend.name} model, not a {kind_of(model)}. "
            "Pass the model itself, to the backend from xbackend.get(like=model)."
        )


def wrapper_chain(hooks: Hooks, model: Any) -> Iterator[Any]:
    """Yield `model`, then what it wraps, and so on."""
    while model is not None:
        yield model
        model = hooks.xb_unwrap(model=model)


def named_layers(backend: Loaded, model: Any) -> Iterator[tuple[str, Any, LayerInfo]]:
    """Yield each layer once, parents first. The model's own name is empty."""
    require_model(backend, model)
    seen: set[int] = set()
    pending = [("", model)]
    while pending:
        name, wrapped = pending.pop()
        *_, layer = wrapper_chain(backend.hooks, wrapped)
        if id(layer) not in seen:
            seen.add(id(layer))
            info = backend.hooks.xb_layer_info(layer=layer)
            yield name, layer, info
            pending += [
                (joined(name, key), child) for key, child in reversed(info.children.items())
            ]


def joined(prefix: str, name: str) -> str:
    """Return the path of `name` inside the layer at `prefix`."""
    return f"{prefix}.{name}" if prefix else name
