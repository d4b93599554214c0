"""Splitting a stream over ranks and workers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar

from xbackend._backend import Backend
from xbackend._base.errors import InvalidTypeError, InvalidValueError

_Item = TypeVar("_Item")

loader_is_splitting: ContextVar[bool] = ContextVar("loader_is_splitting", default=False)


def require_iterable(name: str, source: object) -> None:
    """Refuse what cannot be iterated, and text, which is rarely meant as a dataset."""
    iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if not iterable or isinstance(source, (str, bytes)):
        raise InvalidTypeError(
            f"{name} must be iterable, or have __len__ and __getitem__; "
            f"a {type(source).__name__} will not do."
        )


def refuse_iterator_in_workers(source: object) -> None:
    """Refuse an iterator, whose copies in the workers may share one file position."""
    if isinstance(source, Iterator):
        raise InvalidTypeError(
            f"Workers cannot share a {type(source).__name__}, which is read only once. Pass an "
            "object whose __iter__ starts afresh, or use num_workers=0."
        )


class Shard(Generic[_Item]):
    """The result of `shard`."""

    def __init__(self, xb: Backend, source: Iterable[_Item]) -> None:
        self.xb = xb
        self.source = source

    def __iter__(self) -> Iterator[_Item]:
        rank, world_size, worker, num_workers = self.xb.worker_info()
        if loader_is_splitting.get():
            raise InvalidValueError(
                "This dataset calls shard() itself, so the Loader would split it a second time "
                "and lose samples. Pass sharded=True to the Loader."
            )
        # Ranks first, so that a rank's share does not depend on its number of workers.
        return itertools.islice(
            self.source, rank + worker * world_size, None, world_size * num_workers
        )

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to a source that takes one."""
        tell_epoch(self.source, epoch)


def tell_epoch(source: object, epoch: int) -> None:
    """Call `source.set_epoch`, if it has one."""
    if callable(set_epoch := getattr(source, "set_epoch", None)):
        set_epoch(epoch)


def shard(xb: Backend, iterable: Iterable[_Item]) -> Iterable[_Item]:
    """Split a stream over the ranks and the loader workers, each item exactly once. Local.

    The result is lazy, and as re-iterable and picklable as `iterable`. Every reader goes through
    the whole stream, which must come in the same order for all, and keeps its share.
    """
    require_iterable("The argument of shard", iterable)
    return iterable if isinstance(iterable, Shard) else Shard(xb, iterable)
