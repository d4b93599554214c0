"""Noticing readers that split different orders, which silently loses some samples."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from xbackend._data.readers import Read
from xbackend._front.backend import Backend

_SAME_ORDER = (
    "Each keeps a share of another order, so some samples are lost and others repeated. Give the "
    "Loader the same dataset, batch size, seed and epoch on every rank. For generators that differ "
    "by rank, call xb.seed(seed, per_rank=True) with one seed."
)
_SAME_STREAM = (
    "Splitting different streams again loses samples. If the dataset splits itself, pass "
    "sharded=True to the Loader; if it shuffles itself, use the same seed on every rank."
)


def _claim(xb: Backend, choice: str, advice: str) -> None:
    if "dist" in xb.capabilities and xb.world_size > 1:
        xb.dist._claims.add(choice, advice)


def claim_order(xb: Backend, description: str) -> None:
    """Have the next collective compare this pass's order with the other ranks'."""
    _claim(xb, f"loaded {description}", _SAME_ORDER)


def watch_beginnings(xb: Backend, reads: Iterator[Read]) -> Iterator[Read]:
    """Warn if the workers or the ranks, who must all see one stream, saw it begin differently."""
    beginnings = set()
    for read in reads:
        if read.beginning is not None and read.beginning not in beginnings:
            beginnings.add(read.beginning)
            choice = f"loaded a stream whose first item has the checksum {read.beginning:08x}"
            _claim(xb, choice, _SAME_STREAM)
            if len(beginnings) == 2:
                warnings.warn(
                    f"The workers see different streams. {_SAME_STREAM}",
                    RuntimeWarning,
                    stacklevel=5,
                )
        yield read
