"""From a list of samples to one batch of arrays, alike on every framework."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any

import numpy as np

from xbackend._base.containers import STORAGE, is_container, take_apart
from xbackend._base.errors import InvalidValueError
from xbackend._base.nests import MAX_DEPTH, Path, render
from xbackend._runtime.conversion import Converter, is_numeric_array, numbers_to_array

_NUMBERS = (bool, int, float, complex)
_DTYPE = operator.attrgetter("dtype")
_FIX = "Make the samples alike, or pass collate=."


def collate(converter: Converter, samples: list[Any], path: Path = ()) -> Any:
    """Stack numbers, arrays and tensors; keep containers; list the rest. All None gives None."""
    kinds = set(map(type, samples))
    if kinds == {np.ndarray} and is_numeric_array(samples[0]):
        return _stack(samples, path)
    if kinds.issubset(_NUMBERS):
        return numbers_to_array(samples, kinds, render("sample", path))
    if kinds in ({tuple}, {dict}):
        return _collate_containers(converter, samples, path)
    if len(kinds) == 1 and (owner := converter.owner(samples[0])):
        stacked = owner.hooks.xb_stack(tensors=samples)
        if stacked is not None:
            return stacked
    examples = {type(sample): sample for sample in samples}.values()
    numeric = [
        isinstance(e, _NUMBERS) or is_numeric_array(e) or bool(converter.owner(e)) for e in examples
    ]
    if all(numeric):
        return _stack(_as_arrays(converter, samples, path), path)
    if len(kinds) == 1 and is_container(type(samples[0])):
        return _collate_containers(converter, samples, path)
    if any(numeric) or any(map(is_container, kinds)):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise InvalidValueError(f"{render('sample', path)} is {names} in one batch. {_FIX}")
    return None if kinds == {type(None)} else list(samples)


def _as_arrays(converter: Converter, samples: list[Any], path: Path) -> list[Any]:
    kinds = set(map(type, samples))
    if len(kinds) == 1 and (owner := converter.owner(samples[0])):
        return owner.hooks.xb_to_numpy(tensors=samples)
    arrays = []
    for sample in samples:
        if isinstance(sample, _NUMBERS) and not isinstance(sample, np.generic):
            kind = next(kind for kind in _NUMBERS if isinstance(sample, kind))
            sample = numbers_to_array(sample, {kind}, render("sample", path))
        arrays.append(converter.to_numpy(sample, copy=False) if converter.owner(sample) else sample)
    return arrays


def _stack(arrays: list[Any], path: Path) -> Any:
    if len(set(map(_DTYPE, arrays))) == 1:
        # A masked array is refused later, by its path, so its mask must not be lost here.
        stack = np.ma.stack if hasattr(arrays[0], "mask") else np.array
        with suppress(ValueError):  # numpy finds unequal shapes quicker than we could
            return stack(arrays)
    forms = sorted({f"{array.dtype}{list(array.shape)}" for array in arrays})
    raise InvalidValueError(
        f"{render('sample', path)} differs in shape or dtype within one batch: "
        f"{', '.join(forms[:4])}. {_FIX}"
    )


def _collate_containers(converter: Converter, samples: list[Any], path: Path) -> Any:
    if len(path) >= MAX_DEPTH:
        raise InvalidValueError(f"{render('sample', path)} is nested too deeply, or holds itself.")
    first = samples[0]
    if type(first) in (tuple, list) and len(set(map(len, samples))) == 1:
        columns = enumerate(zip(*samples, strict=True))
        return type(first)(collate(converter, list(c), (*path, i)) for i, c in columns)
    if isinstance(first, (set, frozenset)):
        return list(samples)
    parts = take_apart(first)
    rows = samples if type(first) is dict else [dict(take_apart(s).contents) for s in samples]
    for row in rows:
        if row.keys() != rows[0].keys():
            odd = ", ".join(sorted(map(repr, row.keys() ^ rows[0].keys()))[:5])
            raise InvalidValueError(
                f"{render('sample', path)} differs in keys or length within one batch: only some "
                f"have {odd}. {_FIX}"
            )
    values = [
        collate(converter, [row[key] for row in rows], path if key is STORAGE else (*path, key))
        for key in rows[0]
    ]
    return parts.build(values, [value for _, value in parts.extras])
