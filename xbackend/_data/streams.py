"""When a pass over a stream ends."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from xbackend._backend import Backend, runtime_of
from xbackend._data import order
from xbackend._data.readers import Read
from xbackend._data.workers import Reads
from xbackend._dist.ranks import Ranks


def until_all_end(reads: Reads, readers: int) -> Iterator[Read]:
    """Yield batches until `readers` results in a row say that their stream has ended."""
    ended = 0
    for read in reads:
        ended = ended + 1 if read is None else 0
        if read is not None:
            yield read
        elif ended == readers:
            return


def in_lockstep(
    xb: Backend, reads: Iterator[Read], split: order.Split, start: int
) -> Iterator[Read]:
    """Skip to `start`, and stop on every rank as soon as one has nothing left."""

    def fetch(into: list[Read]) -> bool:
        into.extend(itertools.islice(reads, 1))
        return bool(into)

    ranks = Ranks(runtime_of(xb), "a Loader's step")
    together = split.world_size > 1 and split.tail != "exact"
    for _ in itertools.islice(reads, start // split.size):
        pass
    for end in itertools.count(start + split.size, split.size):
        fetched: list[Read] = []
        step = functools.partial(fetch, fetched)
        if not all(ranks.gather(step) if together else [step()]):
            return
        yield Read(fetched[0].batch, end)
