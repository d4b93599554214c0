"""What people log, as strict JSON."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import json
import numbers
import os
import uuid
from collections.abc import Mapping, Sequence, Set
from math import isfinite
from typing import Any

import numpy as np

from xbackend._backend import backend_named
from xbackend._base.arguments import switch, whole_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._base.nests import MAX_DEPTH
from xbackend._plugins.registry import tensor_owner

dumps = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def to_json(value: object, *, indent: int | str | None = None, sort_keys: bool = False) -> str:
    """Return `value` as strict JSON, as `Run.log` writes it. Local.

    Tensors and numpy values become numbers and lists; dates and times ISO 8601 text; durations
    seconds; enums their values; paths and UUIDs text; dataclasses objects; sets sorted lists. NaN
    and infinities become null. Keys that are not text are converted alike, and then written out.
    An object with a `__json__()` method becomes what that returns, converted in turn.

    Args:
        value: What to write.
        indent: The spaces for each level, or the text itself. None gives one line.
        sort_keys: Whether to sort each object's keys, as text.

    Raises:
        TypeError: Something has no JSON form. The message gives its path.

    Example:
        >>> xbackend.to_json({"b": np.array([1.5, np.nan]), "a": {2, 1}}, sort_keys=True)
        '{"a": [1, 2], "b": [1.5, null]}'
    """
    if indent is not None and not (isinstance(indent, str) and not indent.strip(" \t")):
        indent = whole_number("indent", indent)
    sort_keys = switch("sort_keys", sort_keys)
    return json.dumps(plain(value, "value"), indent=indent, sort_keys=sort_keys, allow_nan=False)


def plain(value: Any, path: str, depth: int = 0) -> Any:
    """Return `value` in the types that `json` writes strictly. `path` is its name in errors."""
    kind = type(value)
    if kind is float:
        return value if isfinite(value) else None
    if kind is int or kind is str or kind is bool or value is None:
        return value
    if depth > MAX_DEPTH:
        raise InvalidValueError(f"{path[:60]}... holds itself, or is nested too deeply for JSON.")
    if kind is not dict and callable(getattr(kind, "__json__", None)):
        return plain(value.__json__(), path, depth + 1)
    if kind is dict or isinstance(value, Mapping):
        return _plain_mapping(value, path, depth + 1)
    if kind is list:
        return [plain(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    return plain(_simpler(value, path), path, depth + 1)


def _plain_mapping(mapping: Mapping[Any, Any], path: str, depth: int) -> dict[str, Any]:
    result = {}
    for key, item in mapping.items():
        name = key if type(key) is str else _key(key, path, depth)
        if name in result:
            raise InvalidValueError(f"Two keys of {path} are both {name!r} in JSON. Rename one.")
        # Numbers skip the call, and the making of a path that no error will need.
        if type(item) is float:
            result[name] = item if isfinite(item) else None
        else:
            result[name] = item if type(item) is int else plain(item, f"{path}[{key!r}]", depth)
    return result


def _key(key: object, path: str, depth: int) -> str:
    converted = plain(key, f"a key of {path}", depth)
    return converted if isinstance(converted, str) else dumps(converted)


def _simpler(value: Any, path: str) -> Any:
    """One step towards a plain value."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, uuid.UUID):
        return str(value)
    if (owner := tensor_owner(type(value))) is not None:
        return backend_named(owner.name).to_numpy(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Set):
        try:
            return sorted(value)
        except TypeError:
            return sorted(value, key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise InvalidTypeError(
        f"{path} is a {type(value).__qualname__}, which has no JSON form. Convert it to a number, "
        "a string, a list or a dict, or give its class a __json__ method."
    )


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind == "M":  # tolist makes bare integers of nanoseconds.
        return np.where(np.isnat(value), np.array(None), np.datetime_as_string(value)).tolist()
    if value.dtype.kind == "m":
        return (value / np.timedelta64(1, "s")).tolist()
    if value.dtype.type in (np.longdouble, np.clongdouble):  # tolist leaves these as they are.
        return value.astype(float if value.dtype.kind == "f" else complex).tolist()
    return value.tolist()
