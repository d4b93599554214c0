"""Finding the first layer at which two traces part."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xbackend._base.arguments import real_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._formats.copies import Array
from xbackend._trace.recorder import ROOT, Trace

_MAX_LISTED = 8


class _Row(NamedTuple):
    layer: str
    shape: str
    error: float | None
    problem: str | None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It is true if `ok`, and `str()` gives the table.

    Attributes:
        first_mismatch: The first layer whose outputs differ, or None.
        errors: The largest absolute difference at each layer that both traces have, in order.
            It is infinite where the shapes differ, and NaN where either output has one.
    """

    first_mismatch: str | None
    errors: Mapping[str, float] = field(repr=False)
    _table: str = field(repr=False)

    @property
    def ok(self) -> bool:
        """Whether every layer that both traces have agrees."""
        return self.first_mismatch is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._table


def compare(
    a: Trace | str | os.PathLike[str],
    b: Trace | str | os.PathLike[str],
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    quiet: bool = False,
) -> Comparison:
    """Compare two traces layer by layer, by name, and print a table. Local.

    Values agree if `abs(a - b) <= atol + rtol * size`, where `size` is `abs(b)` or, if that is
    larger, its median over the values of that output that differ. Integers must be equal, and NaN
    agrees with nothing. Layers and outputs that only one trace has are listed, and do not count.

    Args:
        a: A trace, or the path of one. Its order is the table's.
        b: The other.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        quiet: Do not print.

    Raises:
        ValueError: The traces have no layer in common.
    """
    rtol, atol = real_number("rtol", rtol, at_least=0), real_number("atol", atol, at_least=0)
    first, second = _as_trace("a", a), _as_trace("b", b)
    shared = [layer for layer in first if layer in second]
    # Every trace has the model itself, so that counts only if there is nothing inside either.
    if not shared or (shared == [ROOT] and len(first) + len(second) > 2):
        raise InvalidValueError(
            f"The traces have no layer in common, so nothing was compared. One has "
            f"{_listed(list(first))}; the other has {_listed(list(second))}. Give the layers of "
            "both models the same names."
        )
    rows = [_compare_layer(layer, first[layer], second[layer], rtol, atol) for layer in shared]
    worst = next((row for row in rows if row.problem), None)
    lines = [*_table(rows), *_leftovers("a", first, second), *_leftovers("b", second, first)]
    if worst is None:
        lines.append(f"All {len(rows)} layers agree (rtol={rtol:g}, atol={atol:g}).")
    else:
        lines.append(
            f"First mismatch: {worst.layer}: {worst.problem} (rtol={rtol:g}, atol={atol:g})."
        )
    errors = {row.layer: np.inf if row.error is None else row.error for row in rows}
    result = Comparison(None if worst is None else worst.layer, errors, "\n".join(lines))
    if not quiet:
        print(result)
    return result


def _as_trace(name: str, value: object) -> Trace:
    if isinstance(value, str | os.PathLike):
        return Trace.load(value)
    if not isinstance(value, Trace):
        raise InvalidTypeError(
            f"{name} must be a Trace or the path of one, not a {type(value).__name__}. "
            "Make one with xbackend.trace(model, *inputs)."
        )
    return value


def _compare_layer(
    layer: str, ours: Mapping[str, Array], theirs: Mapping[str, Array], rtol: float, atol: float
) -> _Row:
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
    if not pairs and len(ours) == len(theirs):  # A tuple on one side and a dict on the other.
        pairs = list(zip(ours.values(), theirs.values(), strict=True))
    if not pairs:
        return _Row(layer, "", None, f"its outputs are {list(ours)} against {list(theirs)}")
    shape = " ".join("x".join(map(str, x.shape)) or "scalar" for x, _ in pairs)
    for x, y in pairs:
        if x.shape != y.shape:
            return _Row(layer, shape, None, f"its shape is {x.shape} against {y.shape}")
    results = [_difference(x, y, rtol, atol) for x, y in pairs]
    error = float(np.max([size for size, _ in results]))
    if np.isnan(error):
        return _Row(layer, shape, error, "its output has NaN")
    agree = all(close for _, close in results)
    return _Row(layer, shape, error, None if agree else f"it is off by up to {error:.3g}")


def _difference(x: Array, y: Array, rtol: float, atol: float) -> tuple[float, bool]:
    exact = x.dtype.kind in "biu" and y.dtype.kind in "biu"
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    ours, theirs = x.astype(wide), y.astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(ours == theirs, 0.0, np.abs(ours - theirs))  # Equal infinities agree.
    error = float(gaps.max(initial=0.0))
    if exact or not 0 < error < np.inf:
        return error, np.array_equal(x, y) if exact else error == 0
    # A sum of large terms that comes out near zero keeps their rounding error, so each value is
    # given the tolerance of a typical one at least. Equal values, such as a mask's, have no say.
    sizes, gaps = np.abs(theirs[gaps > 0]), gaps[gaps > 0]
    return error, bool((gaps <= atol + rtol * np.maximum(sizes, np.median(sizes))).all())


def _table(rows: list[_Row]) -> Iterator[str]:
    cells = [("layer", "shape", "max error", "")]
    for layer, shape, error, problem in rows:
        size = "-" if error is None else f"{error:.2e}"
        cells.append((layer, shape, size, "DIFFERS" if problem else "ok"))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def _leftovers(name: str, own: Trace, other: Trace) -> Iterator[str]:
    alone = [layer for layer in own if layer not in other]
    alone += [
        f"{layer}[{key}]"
        for layer in own
        if layer in other and len(own[layer]) != len(other[layer])
        for key in own[layer]
        if key not in other[layer]
    ]
    if alone:
        yield f"Only in {name} ({own.backend}), so not compared: {_listed(alone)}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more or "no layer"
