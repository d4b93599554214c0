"""Weighted means over batches and ranks."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xbackend._backend import Backend, runtime_of
from xbackend._base.arguments import kind_of, real_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._base.nests import MAX_DEPTH
from xbackend._dist.ranks import Ranks
from xbackend._runtime.conversion import is_numeric_array

STATE_VERSION = 1


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    if prefix.count("/") > MAX_DEPTH:
        raise InvalidValueError("These metrics are nested too deeply, or hold themselves.")
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        elif value is not None:
            yield f"{prefix}{key}", value


class Metrics:
    """Exact weighted means, kept in float64. Tensors are summed on their device."""

    def __init__(self, xb: Backend) -> None:
        self._xb = xb
        self._host: dict[str, list[float]] = {}  # the weighted sum and the weight of each key
        self._device: tuple[dict[str, Any], dict[str, Any]] = ({}, {})  # the same, as tensors

    def update(self, values: Mapping[str, Any], n: Any = 1) -> None:
        """Add means over `n` samples. Local; it neither waits for the device nor keeps a graph.

        Args:
            values: Numbers or one-element tensors. Nested keys are joined with `/`, and None is
                skipped.
            n: The weight: a number, or a one-element tensor such as a count of tokens.
        """
        if not isinstance(values, Mapping):
            raise InvalidTypeError(
                f"values must be a mapping such as {{'loss': loss}}, not a {type(values).__name__}."
            )
        checked: dict[str, Any] = {}
        for key, value in _flattened(values):
            if key in checked:
                raise InvalidValueError(f"The metric {key!r} is given twice. Rename one.")
            checked[key] = self._scalar(f"The metric {key!r}", value)
        weight = self._scalar("n", n)
        on_host = isinstance(weight, float)
        if on_host and not real_number("n", weight, at_least=0):
            return
        on_device = {k: v for k, v in checked.items() if not (on_host and isinstance(v, float))}
        if on_device:
            self._accumulate(self._device[0], on_device, weight)
        if not on_host:
            self._accumulate(self._device[1], dict.fromkeys(checked, 1.0), weight)
            return
        for key, value in checked.items():
            pair = self._host.setdefault(key, [0.0, 0.0])
            pair[0] += 0.0 if key in on_device else value * weight
            pair[1] += weight

    def compute(self, prefix: str = "") -> dict[str, float]:
        """Return each key's mean over all updates and ranks, with `prefix` before it. Collective.

        It does not reset. A key that only some ranks saw is the mean over those.
        """
        merged = sorted(
            _merged(Ranks(runtime_of(self._xb), "Metrics.compute").gather(self._totals)).items()
        )
        return {prefix + key: total / weight for key, (total, weight) in merged if weight}

    def reset(self) -> None:
        """Forget every update. Local."""
        self._host, self._device = {}, ({}, {})

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums. Local."""
        return {"version": STATE_VERSION, "totals": self._totals()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace this rank's sums by those of `state_dict`. Local."""
        totals = _totals_of(state)
        self.reset()
        self._host = totals

    def _scalar(self, name: str, value: Any) -> Any:
        """Return a number as a float, and a tensor as it is."""
        if isinstance(value, numbers.Real):
            return float(value)
        xb = self._xb
        is_tensor = xb.is_tensor(value)
        if not is_tensor and not is_numeric_array(value):
            raise InvalidTypeError(
                f"{name} is a {kind_of(value)}. Pass a number or a one-element {xb.name} tensor."
            )
        if any(size != 1 for size in value.shape) or "complex" in str(value.dtype):
            raise InvalidValueError(
                f"{name} must be one real number, but it is {value.dtype} of shape "
                f"{list(value.shape)}. Take its mean, and pass its length as n."
            )
        if is_tensor and "train" in xb.capabilities:
            return value
        return float(np.asarray(xb.to_numpy(value)).reshape(()))

    def _accumulate(self, totals: dict[str, Any], values: dict[str, Any], weight: Any) -> None:
        sums = runtime_of(self._xb).hooks.xb_accumulate(
            totals=[totals.get(key) for key in values], values=[*values.values()], weight=weight
        )
        totals.update(zip(values, sums, strict=True))

    def _totals(self) -> dict[str, list[float]]:
        totals = {key: list(pair) for key, pair in self._host.items()}
        for column, tensors in enumerate(self._device):
            arrays = runtime_of(self._xb).hooks.xb_to_numpy(tensors=[*tensors.values()])
            for key, array in zip(tensors, arrays, strict=True):
                totals.setdefault(key, [0.0, 0.0])[column] += array.item()
        return totals


def merge_states(states: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Return one state that stands for several ranks' states, or for none."""
    return {"version": STATE_VERSION, "totals": _merged([_totals_of(state) for state in states])}


def _totals_of(state: Mapping[str, Any]) -> dict[str, list[float]]:
    try:
        version = state["version"]
        totals = {key: [float(total), float(n)] for key, (total, n) in state["totals"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InvalidValueError(
            "This is not a Metrics state. Pass what state_dict() returned."
        ) from None
    if version != STATE_VERSION:
        raise InvalidValueError(
            f"This Metrics state has format version {version}. Upgrade xbackend."
        )
    return totals


def _merged(ranks: list[dict[str, list[float]]]) -> dict[str, list[float]]:
    merged: dict[str, list[float]] = {}
    for totals in ranks:
        for key, (total, weight) in totals.items():
            pair = merged.setdefault(key, [0.0, 0.0])
            pair[0] += total
            pair[1] += weight
    return merged
