"""Plain sources as the framework's own datasets."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._data.shards import require_iterable


def is_indexed(source: object) -> bool:
    """Tell an indexed dataset from a stream."""
    kind = type(source)
    # Both frameworks' iterable datasets inherit a __getitem__ that only raises.
    streams = any(base.__name__ == "IterableDataset" for base in kind.__mro__)
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not streams


class _Adapter:
    def __init__(self, xb: Backend, source: Any) -> None:
        self.xb = xb
        self.source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dataset, (self.xb, self.source)


class Indexed(_Adapter):
    """What `as_dataset` makes of an indexed source."""

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.source[index]


class _Stream(_Adapter):
    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self.source)
        return items


@functools.cache
def _adapter_type(native: type, indexed: bool) -> type:
    return type(native.__name__, (Indexed if indexed else _Stream, native), {})


def as_dataset(xb: Backend, source: Any) -> Any:
    """Return `source` as a native Dataset or IterableDataset, for a native DataLoader. Local.

    A stream is not split by this: pass it through `shard` first.

    >>> isinstance(xbackend.as_dataset(xb, [1, 2, 3]), torch.utils.data.Dataset)
    True
    """
    runtime_of(xb).require("data")
    require_iterable("source", source)
    indexed = is_indexed(source)
    native = runtime_of(xb).hooks.xb_dataset_type(iterable=not indexed)
    return source if isinstance(source, native) else _adapter_type(native, indexed)(xb, source)
