"""Nested mappings as flat ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xbackend._base.arguments import kind_of
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._base.nests import MAX_DEPTH


def flatten(mapping: Mapping[Any, Any], separator: str = "/") -> dict[str, Any]:
    """Return one dict of all that nested mappings hold, with their keys joined. Local.

    Keys become strings. A value that is no mapping, a list included, stays as it is, and an empty
    mapping leaves nothing.

    Raises:
        ValueError: Two values would get the same key, or a mapping holds itself.

    Example:
        >>> xbackend.flatten({"loss": {"train": 0.5, "test": 0.7}, "epoch": 3})
        {'loss/train': 0.5, 'loss/test': 0.7, 'epoch': 3}
    """
    if not isinstance(mapping, Mapping):
        raise InvalidTypeError(f"flatten takes a mapping such as a dict, not a {kind_of(mapping)}.")
    if not isinstance(separator, str):
        raise InvalidTypeError(f"separator must be a string such as '/', not {separator!r}.")
    flat: dict[str, Any] = {}
    _collect(mapping, "", separator, 0, flat)
    return flat


def _collect(
    mapping: Mapping[Any, Any], prefix: str, separator: str, depth: int, flat: dict[str, Any]
) -> None:
    if depth > MAX_DEPTH:
        raise InvalidValueError(
            f"The mapping at {prefix[:40]!r}... is nested too deeply, or holds itself. "
            "Break the cycle."
        )
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            _collect(value, name + separator, separator, depth + 1, flat)
        elif name in flat:
            raise InvalidValueError(f"The key {name!r} is given twice. Rename one.")
        else:
            flat[name] = value
