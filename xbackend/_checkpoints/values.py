"""State that may hold native tensors, on its way to the store and back."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from xbackend._backend import Backend, backend_named, runtime_of
from xbackend._base.devices import CPU
from xbackend._base.nests import flatten
from xbackend._formats.checksums import crc32
from xbackend._formats.copies import Array, bytes_of
from xbackend._formats.lazy import HeldArray, LazyArray
from xbackend._storage import decode, encode
from xbackend._weights.live import lazy_tensors


def path_of(name: str) -> str:
    """Return what errors call the object of that name."""
    return f"objects[{name!r}]"


def checksum(array: LazyArray) -> int:
    """Return a checksum of an array's values."""
    crc = 0
    for block in array.blocks():
        crc = crc32(bytes_of(block), crc)
    return crc


class Detached(NamedTuple):
    """A storable value that no longer refers to a framework, and so can go to another rank."""

    tree: Any
    arrays: dict[str, Array]
    on_cpu: list[bool]

    def fingerprint(self) -> tuple[int, ...]:
        """Return something small that is equal for equal values."""
        arrays = (checksum(HeldArray.of(array)) for array in self.arrays.values())
        return (crc32(json.dumps(self.tree).encode()), *arrays)

    def storable(self) -> dict[str, Any]:
        """Return the form for the store, which `attach` undoes."""
        arrays = {key: HeldArray.of(array) for key, array in self.arrays.items()}
        return {"value": decode(self.tree, arrays, unread), "on_cpu": self.on_cpu}


def unread(array: LazyArray) -> LazyArray:
    """Leave a stored tensor lazy."""
    return array


def detach(xb: Backend, value: Any, path: str) -> Detached:
    """Check that `value` can be stored. CPU tensors are not copied; sharded ones are gathered."""
    on_cpu = []

    def from_tensor(tensor: Any) -> LazyArray | None:
        owner = runtime_of(xb).converter.owner(tensor)
        if owner is None:
            return None
        on_cpu.append(owner.hooks.xb_tensor_info(tensors=[tensor])[0].device == CPU)
        return lazy_tensors(backend_named(owner.name), [tensor])[0]

    tree, arrays = encode(value, path, from_tensor)
    return Detached(tree, {key: array.values() for key, array in arrays.items()}, on_cpu)


def attach(xb: Backend, stored: dict[str, Any]) -> Any:
    """Return a stored value with its tensors, on the CPU or on this process's device as before."""
    flat = flatten(stored["value"], lambda node: isinstance(node, LazyArray), "state")
    tensors = []
    for array, on_cpu in zip(flat.leaves, stored["on_cpu"], strict=True):
        tensor = runtime_of(xb).converter.to_tensor(array.read(), copy=False)
        tensors.append(tensor if on_cpu else xb.move(tensor))
    return flat.rebuild(tensors)
