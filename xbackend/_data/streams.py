"""When a pass over a stream ends."""

from __future__ import annotations

import functools
import itertools
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

from xbackend._backend import runtime_of
from xbackend._base.errors import InvalidValueError
from xbackend._data.readers import Course, Read
from xbackend._data.settings import Settings
from xbackend._dist.ranks import Ranks

_Item = TypeVar("_Item")

_EVEN_OUT = (
    "Give every rank the same number of samples, in at least one file each, or leave sharded=True "
    'out. To evaluate, use tail="exact".'
)


def until_all_end(reads: Iterable[Read | None], readers: int) -> Iterator[Read]:
    """Yield batches until `readers` results in a row say that their stream has ended."""
    ended = 0
    for read in reads:
        ended = ended + 1 if read is None else 0
        if read is not None:
            yield read
        elif ended == readers:
            return


def one_ahead(items: Iterator[_Item]) -> Iterator[tuple[_Item, bool]]:
    """Yield each item once the next is there, and whether it is the last. Errors wait in line."""
    waiting = list(itertools.islice(items, 1))
    while waiting:
        try:
            waiting.extend(itertools.islice(items, 1))
        except Exception:
            yield waiting.pop(), False
            raise
        yield waiting.pop(0), not waiting


def _fingerprinted(reads: Iterator[Read], rank: int) -> Iterator[Read]:
    """Join the workers' fingerprints into one of this rank's batches."""
    running = 0
    for read in reads:
        running = zlib.crc32(str(read.fingerprint).encode(), running)
        yield read._replace(fingerprint=f"{rank}:{running:08x}")


def in_lockstep(settings: Settings, reads: Iterator[Read], course: Course) -> Iterator[Read]:
    """Skip to the start, and stop on every rank as soon as one has nothing left."""
    split, start = course.split, course.start
    reads = _fingerprinted(reads, split.rank)
    replayed = None

    def fetch(into: list[Read], skip: int) -> bool:
        nonlocal replayed
        for read in itertools.islice(reads, skip):
            replayed = read.fingerprint
        into.extend(itertools.islice(reads, 1))
        return bool(into)

    ranks = Ranks(runtime_of(settings.xb), "a Loader's step", group=settings.group)
    together = split.world_size > 1 and split.tail != "exact"
    for step, end in enumerate(itertools.count(start + split.size, split.size)):
        fetched: list[Read] = []
        work = functools.partial(fetch, fetched, 0 if step else start // split.size)
        ready = sum(ranks.gather(work)) if together else work()
        if ready < (split.world_size if together else 1):
            break
        yield fetched[0]._replace(end=end, replayed=replayed)
    if ready and end == split.size:
        raise InvalidValueError(
            f"Only {ready} of the {split.world_size} ranks got a batch from this stream, so the "
            f"epoch would have no step. It may have fewer shards than there are ranks. {_EVEN_OUT}"
        )
    if fetched and next(reads, None) is not None:  # one batch more is to be expected
        warnings.warn(
            f"The pass ends after {end // split.size - 1} steps because another rank's stream has "
            f"run out, so rank {split.rank} leaves two or more batches unread. {_EVEN_OUT}",
            RuntimeWarning,
            stacklevel=2,
        )
