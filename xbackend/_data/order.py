"""Which samples each rank gets at each step. The order is a stored format: do not change it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xbackend._base.seeds import digest

_CHUNK = 1 << 16


def permutation(length: int, seed: int, epoch: int) -> NDArray[np.uint64]:
    """Sort the indices by their SplitMix64 hash, which no version of numpy can change."""
    key = np.uint64(int.from_bytes(digest("order", seed, epoch)[:8], "little"))
    low_bits = np.uint64((1 << max(length - 1, 1).bit_length()) - 1)
    packed = np.empty(length, np.uint64)  # the hash above the index, so one array does it all
    for start in range(0, length, _CHUNK):
        indices = np.arange(start, min(start + _CHUNK, length), dtype=np.uint64)
        mixed = key + indices * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
        packed[start : start + _CHUNK] = (mixed & ~low_bits) | indices
    packed.sort()
    packed &= low_bits
    return packed


class Split(NamedTuple):
    """How global batches are cut; `fills` says that `pad` fills the last one to `size`."""

    rank: int
    world_size: int
    size: int
    tail: str
    fills: bool

    def kept(self, count: int) -> int:
        """Return how many samples a global batch has, when `count` are left for it."""
        if count in (0, self.size) or self.tail == "exact":
            return count
        if self.tail == "drop":
            return 0 if self.size else count - count % self.world_size
        return self.size if self.fills else count + -count % self.world_size

    def own(self, start: int, count: int) -> range:
        """Return this rank's positions in the global batch of `count` samples at `start`."""
        return range(start + self.rank, start + self.kept(count), self.world_size)

    def steps(self, length: int) -> int:
        """Return this rank's number of batches in a pass over `length` samples."""
        return length // self.size + bool(self.own(0, length % self.size))


class Step(NamedTuple):
    """One rank's share of a global batch, and the global position after that batch."""

    indices: list[int]
    positions: Sequence[int]
    end: int


def regular_steps(
    split: Split, length: int, order: NDArray[np.uint64] | None, start: int
) -> Iterator[Step]:
    """Cut an order into batches from `start` on. Padding goes round to the order's beginning."""
    for first in range(start, length, split.size):
        count = min(split.size, length - first)
        if positions := split.own(first, count):
            wrapped = np.arange(positions.start, positions.stop, positions.step) % length
            indices = wrapped if order is None else order[wrapped]
            yield Step(indices.tolist(), positions, first + count)


def sampled_steps(split: Split, batches: Iterable[NDArray[np.int64]], start: int) -> Iterator[Step]:
    """Split a sampler's global batches from `start` on. Padding repeats the batch's own samples."""
    end = 0
    for batch in batches:
        first, end = end, end + len(batch)
        offsets = split.own(0, len(batch))
        if first >= start and offsets:
            indices = [int(batch[offset % len(batch)]) for offset in offsets]
            # A repeat gets a position far beyond the order's, and so an augmentation of its own.
            positions = [first + o if o < len(batch) else (1 << 62) + first + o for o in offsets]
            yield Step(indices, positions, end)
