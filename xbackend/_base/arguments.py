"""Checks of plain arguments, so that every call words its refusals alike."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable

from xbackend._base.errors import InvalidTypeError, InvalidValueError


def whole_number(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    """Return `value` as an int within `low..high`. numpy integers pass; bools do not."""
    wanted = f"a whole number from {low} " + ("up" if high is None else f"to {high}")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be {wanted}, not {value!r} ({type(value).__name__}).")
    number = int(value)
    if number < low or (high is not None and number > high):
        raise InvalidValueError(f"{name} must be {wanted}, not {number}.")
    return number


def real_number(
    name: str, value: object, *, at_least: float | None = None, above: float | None = None
) -> float:
    """Return `value` as a finite float that respects the given lower bound."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r} ({type(value).__name__}).")
    number = float(value)
    if not math.isfinite(number):
        raise InvalidValueError(f"{name} must be finite, not {number}.")
    if at_least is not None and number < at_least:
        raise InvalidValueError(f"{name} must be at least {at_least}, not {number}.")
    if above is not None and number <= above:
        raise InvalidValueError(f"{name} must be above {above}, not {number}.")
    return number


def switch(name: str, value: object) -> bool:
    """Return `value` as a bool. 0 and 1 pass; text does not, since "false" would be true."""
    is_whole = isinstance(value, numbers.Integral) or kind_of(value).startswith("numpy.bool")
    if not (is_whole and value in (0, 1)):
        raise InvalidTypeError(
            f"{name} must be True or False, not {value!r} ({type(value).__name__})."
        )
    return bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(map(repr, choices))
    raise InvalidValueError(
        f"{name} must be one of {listed}, not {value!r}.{did_you_mean(str(value), choices)}"
    )


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest candidate, or "" if none is near."""
    import difflib

    near = difflib.get_close_matches(word.lower(), list(candidates), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def kind_of(value: object) -> str:
    """Name a value's type, with its module: both frameworks call theirs `Tensor`."""
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
