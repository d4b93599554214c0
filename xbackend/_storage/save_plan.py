"""What a save is to write, checked in full before the disk is touched."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._formats import safetensors_files
from xbackend._formats.copies import Array
from xbackend._formats.dtypes import safetensors_code
from xbackend._formats.lazy import HeldArray, LazyArray
from xbackend._storage.codec import FromTensor, encode
from xbackend._storage.manifest import ObjectRecord

SHARD_BYTES = 512 << 20


@dataclass(frozen=True)
class Entry:
    """One named object of a checkpoint.

    Attributes:
        kind: Any word. `model_files` looks for "model", and `summary` shows it.
        arrays: They go, under these keys, into safetensors shards that hold nothing else.
        state: Anything that the codec takes. Its arrays go into other shards.
        metadata: Strings for the header of each shard of `arrays`, and for the manifest.
        path: What errors call `state`; `objects['name']` by default.
    """

    kind: str
    arrays: Mapping[str, LazyArray | Array] = field(default_factory=dict)
    state: object = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    path: str | None = None


class SavePlan:
    """The files of one checkpoint. Making it checks every entry, and fetches no array.

    Args:
        objects: The entries by name.
        from_tensor: Lets the codec store native tensors; see `encode`.
        shard_bytes: The most array bytes in a shard. A larger array gets a shard to itself.

    Raises:
        TypeError, ValueError: Something cannot be stored. The message gives its path.
    """

    def __init__(
        self,
        objects: Mapping[str, Entry],
        *,
        from_tensor: FromTensor | None = None,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        self.records: dict[str, ObjectRecord] = {}
        self._shard_bytes = shard_bytes
        self._texts: dict[str, bytes] = {}
        self._shards: dict[str, tuple[dict[str, LazyArray], dict[str, str]]] = {}
        for index, (name, entry) in enumerate(objects.items()):
            if not isinstance(name, str):
                raise InvalidTypeError(f"The name of a saved object must be a str, not {name!r}.")
            path = entry.path or f"objects[{name!r}]"
            metadata = dict(entry.metadata)
            if not all(
                isinstance(text, str) for text in (entry.kind, *metadata, *metadata.values())
            ):
                raise InvalidTypeError(f"The kind and the metadata of {path} must be strings.")
            # The number keeps apart names that differ only in case or in characters dropped here.
            stem = f"{index:02d}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:64]}"
            arrays = {key: _checked(key, array, path) for key, array in entry.arrays.items()}
            shards = self._add_shards(stem, arrays, metadata)
            tree, state_arrays = encode(entry.state, path, from_tensor)
            state = None if tree is None else f"{stem}.state.json"
            if state is not None:
                self._texts[state] = json.dumps(tree, separators=(",", ":")).encode()
            state_shards = self._add_shards(f"{stem}.state", state_arrays, {})
            self.records[name] = ObjectRecord(entry.kind, metadata, shards, state, state_shards)

    def files(self) -> Iterator[tuple[str, Iterator[bytes | memoryview]]]:
        """Yield each file's name and pieces. A piece is valid until the next is asked for."""
        for name, (arrays, metadata) in self._shards.items():
            yield name, _shard_pieces(name, arrays, metadata)
        for name, text in self._texts.items():
            yield name, iter([text])

    def rehearse(self) -> None:
        """Fetch every array in the order that a save does, and write nothing.

        It is for the other ranks, where fetching is collective.
        """
        for _, pieces in self.files():
            for _ in pieces:
                pass

    def _add_shards(
        self, stem: str, arrays: Mapping[str, LazyArray], metadata: dict[str, str]
    ) -> list[str]:
        groups: list[dict[str, LazyArray]] = []
        size = 0
        for key, array in arrays.items():
            if not groups or size + array.nbytes > self._shard_bytes:
                groups.append({})
                size = 0
            groups[-1][key] = array
            size += array.nbytes
        names = [f"{stem}.{number:04d}.safetensors" for number in range(len(groups))]
        for name, group in zip(names, groups, strict=True):
            self._shards[name] = (group, metadata)
        return names


def _checked(key: object, array: object, path: str) -> LazyArray:
    if not isinstance(key, str) or key == "__metadata__" or re.search("[\ud800-\udfff]", key):
        raise InvalidValueError(f"Cannot store {path}: safetensors allows no key {key!r}.")
    if not isinstance(array, LazyArray | np.ndarray):
        raise InvalidTypeError(f"Cannot store {path}[{key!r}]: {type(array).__name__} is no array.")
    if safetensors_code(array.dtype) is None:
        raise InvalidTypeError(
            f"Cannot store {path}[{key!r}]: safetensors has no {array.dtype}. Cast it first."
        )
    return array if isinstance(array, LazyArray) else HeldArray.of(array)


def _shard_pieces(
    name: str, arrays: Mapping[str, LazyArray], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    pieces = safetensors_files.encode(arrays, metadata)
    yield next(pieces)
    left = sum(array.nbytes for array in arrays.values())
    for piece in pieces:
        left -= len(piece)
        yield piece
    if left:
        raise InvalidValueError(f"An array for {name} is not of the size that it announced.")
