"""Live models and tensors, seen as layers and lazy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._base.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from xbackend._formats import dtypes
from xbackend._formats.copying import Array
from xbackend._formats.lazy import HeldArray, LazyArray, read_all
from xbackend._front import registry
from xbackend._front.backend import Backend, backend_named
from xbackend._front.dtypes import dtype_named
from xbackend.hookspecs.state import LayerParts


def model_backend(model: object) -> Backend | None:
    """Return the backend that has `model` as a model, if any."""
    name = registry.maker_of(type(model))
    if name is None:
        return None
    xb = backend_named(name)
    if isinstance(model, xb._loaded.tensor_types):
        return None
    xb._require("state")
    return xb if isinstance(model, xb._loaded.model_types) else None


def backend_of(model: object) -> Backend:
    """Return the backend of an argument that must be a model."""
    xb = model_backend(model)
    if xb is None:
        raise InvalidTypeError(
            "model must be a model, such as a torch.nn.Module or a paddle.nn.Layer, not a "
            f"{type(model).__name__}. It is the first argument."
        )
    return xb


@dataclass(eq=False)
class Node:
    """A layer at one place in a model, with the wrappers around it and its children removed."""

    layer: Any
    parts: LayerParts
    children: dict[str, Node]

    def locate(self, path: str) -> tuple[Node, str] | None:
        """Return the layer that holds the tensor at a dotted path, and its name there."""
        if path in self.parts.tensors:
            return self, path
        head, _, rest = path.partition(".")
        return self.children[head].locate(rest) if head in self.children else None

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def layer_tree(xb: Backend, model: Any, path: str = "model", above: tuple[int, ...] = ()) -> Node:
    """Describe `model` and everything in it."""
    layer = xb.unwrap(model)
    if id(layer) in above:
        raise InvalidValueError(f"{path} is a layer that contains itself. Break the cycle.")
    try:
        parts = xb._hooks.xb_layer_parts(layer=layer)
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from None
    children = {
        name: layer_tree(xb, child, f"{path}.{name}", (*above, id(layer)))
        for name, child in parts.children.items()
    }
    return Node(layer, parts, children)


def lazy_tensors(xb: Backend, tensors: list[Any]) -> list[LazyArray]:
    """Show tensors as lazy arrays. Reading one that is spread over ranks is collective."""

    def lazy(tensor: Any, shape: tuple[int, ...], dtype: str) -> LazyArray:
        if dtype not in dtypes.NAMES:
            raise UnsupportedError(f"A tensor is {dtype}, which numpy cannot hold. Cast it first.")
        return HeldArray(lambda: _values(xb, tensor), shape, dtype_named(dtype))

    infos = xb._hooks.xb_tensor_info(tensors=tensors)
    return [lazy(t, info.shape, info.dtype) for t, info in zip(tensors, infos, strict=True)]


def memory_of(xb: Backend, tensor: Any, *, writable: bool = False) -> Array | None:
    """Return an array over a plain CPU tensor's own memory, or None for any other tensor.

    The frameworks' own ways will not do: Paddle's `numpy()` copies, torch's pins the storage so
    that FSDP can no longer free it, and DLPack cannot hand numpy bfloat16 or fp8.
    """
    address = xb._hooks.xb_tensor_address(tensor=tensor, writable=writable)
    if not address:
        return None
    (lazy,) = lazy_tensors(xb, [tensor])
    if not lazy.nbytes:
        return None
    return (
        np.asarray(_Bytes(tensor, address, lazy.nbytes, writable))
        .view(lazy.dtype)
        .reshape(lazy.shape)
    )


class _Bytes:
    """Memory as numpy takes it. It keeps its tensor alive for as long as any array over it."""

    def __init__(self, tensor: Any, address: int, size: int, writable: bool) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


def _values(xb: Backend, tensor: Any) -> Array:
    memory = memory_of(xb, tensor)
    if memory is not None:
        return memory
    whole = xb._hooks.xb_whole_tensor(tensor=tensor)
    return xb._hooks.xb_to_numpy(tensors=[tensor if whole is None else whole])[0]


def fill_tensors(xb: Backend, pairs: Iterable[tuple[Any, LazyArray]]) -> None:
    """Put values into tensors of their shapes. A CPU tensor is filled where it lies."""

    def in_place() -> Iterator[tuple[LazyArray, Array]]:
        for tensor, values in pairs:
            (target,) = lazy_tensors(xb, [tensor])
            assert values.shape == target.shape, (values.shape, target.shape)
            memory = memory_of(xb, tensor, writable=True)
            if memory is not None:
                yield values, memory
                continue
            staged = np.empty(target.shape, target.dtype)
            values.read_into(staged)
            xb._hooks.xb_assign(tensor=tensor, value=xb._hooks.xb_from_numpy(arrays=[staged])[0])

    read_all(in_place())
