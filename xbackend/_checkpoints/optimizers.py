"""An optimizer in a checkpoint: its state under its parameters' portable names.

A weight's `parts` are the parameters that hold it: three for Paddle's q, k and v, else one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from xbackend._backend import Backend, runtime_of
from xbackend._base.errors import InvalidValueError, UnsupportedError
from xbackend._checkpoints.values import attach, detach, path_of, unread
from xbackend._formats.lazy import HeldArray, LazyArray
from xbackend._storage import Checkpoint, Entry
from xbackend._weights.live import fill_tensors, lazy_tensors
from xbackend._weights.weight_map import Weight, WeightMap
from xbackend.hookspecs.train import OptimizerState, ParameterState


class _Optimized(NamedTuple):
    """A weight, all of its names as `model/path`, and the optimizer's state for each part."""

    weight: Weight
    names: list[str]
    parts: list[ParameterState | None]


def _describe(xb: Backend, optimizer: Any, path: str) -> OptimizerState:
    try:
        return runtime_of(xb).hooks.xb_optimizer_state(optimizer=optimizer)
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from None


def _optimized(
    state: OptimizerState, plans: Mapping[str, WeightMap], path: str
) -> list[_Optimized]:
    entries = {id(entry.parameter): entry for entry in state.parameters}
    found: dict[tuple[int, ...], _Optimized] = {}
    for model, plan in plans.items():
        for name, weight in plan.weights.items():
            key = tuple(map(id, weight.tensors))
            if not entries.keys().isdisjoint(key):
                parts = [entries.get(part) for part in key]
                found.setdefault(key, _Optimized(weight, [], parts)).names.append(f"{model}/{name}")
    if strays := entries.keys() - {part for key in found for part in key}:
        shapes = [list(entries[stray].parameter.shape) for stray in strays]
        raise InvalidValueError(
            f"{path} trains {len(strays)} parameters that are in none of the given models, such as "
            f"one of shape {min(shapes)}. Its state is kept by parameter name, so pass its model "
            "too. If you did, build the optimizer after wrapping the model."
        )
    return sorted(found.values(), key=lambda each: min(each.names))


def optimizer_entry(
    xb: Backend, optimizer: Any, plans: Mapping[str, WeightMap], path: str
) -> Entry:
    """Describe an optimizer. Local, and it reads no moment."""
    state = _describe(xb, optimizer, path)
    arrays: dict[str, LazyArray] = {}
    records, natives = {}, {}
    for weight, names, parts in _optimized(state, plans, path):
        name = min(names)
        arrays.update({f"{name}/{moment}": value for moment, value in _moments(xb, weight, parts)})
        natives[name] = [part and part.native for part in parts]
        records[name] = {
            "names": sorted(names),
            "parts": [
                part
                and {"settings": part.settings, "step": part.step, "moments": sorted(part.moments)}
                for part in parts
            ],
        }
    native = detach(xb, {"optimizer": state.native, "weights": natives}, path).storable()
    stored = {"kind": state.kind, "portable": state.is_portable, "lr": state.lr, "weights": records}
    return Entry("optimizer", arrays, {**stored, "native": native}, path=path)


def _moments(
    xb: Backend, weight: Weight, parts: list[ParameterState | None]
) -> Iterator[tuple[str, LazyArray]]:
    for moment in sorted({moment for part in parts if part for moment in part.moments}):
        present = {i: p.moments[moment] for i, p in enumerate(parts) if p and moment in p.moments}
        lazy = dict(zip(present, lazy_tensors(xb, [*present.values()]), strict=True))
        like = next(iter(lazy.values()))
        zeros = HeldArray.of(np.broadcast_to(np.zeros((), like.dtype), like.shape))
        yield moment, weight.to_portable([lazy.get(index, zeros) for index in range(len(parts))])


def prepare_optimizer(
    xb: Backend, optimizer: Any, plans: Mapping[str, WeightMap], checkpoint: Checkpoint, name: str
) -> Callable[[], None]:
    """Check the saved state against the optimizer, and return what loads it."""
    path = path_of(name)
    live, saved = _describe(xb, optimizer, path), checkpoint.state(name, unread)
    at_home = checkpoint.backend == xb.name
    if not at_home and not saved["portable"]:
        raise UnsupportedError(
            f"{path} was saved from {saved['kind']}, which resumes only on {checkpoint.backend}; "
            "SGD, Adam and AdamW with their common options are portable. "
            "Leave it out of the objects."
        )
    if live.kind != saved["kind"]:
        raise InvalidValueError(
            f"{path} was saved from {saved['kind']}, but it is {live.kind} now. Build the same "
            "optimizer, or leave it out of the objects."
        )
    native = attach(xb, saved["native"]) if at_home else None
    arrays, unclaimed = checkpoint.arrays(name), dict(saved["weights"])
    aliases = {alias: key for key, record in unclaimed.items() for alias in record["names"]}
    entries, values, problems = [], {}, []
    for weight, names, parts in _optimized(live, plans, path):
        key = next((aliases[alias] for alias in names if alias in aliases), names[0])
        records = _per_part(
            unclaimed.pop(key, {"parts": [None]})["parts"], len(parts), f"{path}: {key}"
        )
        for index, (part, record) in enumerate(zip(parts, records, strict=True)):
            if part is None or record is None:
                if record and record["moments"]:
                    problems.append(f"{key} has saved state, but the optimizer does not train it")
                if part and runtime_of(xb).hooks.xb_trainable(parameters=[part.parameter])[0]:
                    problems.append(f"{key} was not in the saved optimizer")
                continue
            stored = {moment: arrays[f"{key}/{moment}"] for moment in record["moments"]}
            if any(array.shape != weight.shape for array in stored.values()):
                problems.append(f"{key} has another shape than its saved moments")
                continue
            values[id(part.parameter)] = {m: weight.to_native(a)[index] for m, a in stored.items()}
            dtypes = {moment: array.dtype.name for moment, array in stored.items()}
            own = native["weights"][key][index] if native else None
            entries.append(
                ParameterState(part.parameter, record["settings"], dtypes, record["step"], own)
            )
    problems += [
        f"{key} has saved state, but the optimizer does not train it"
        for key, record in unclaimed.items()
        if any(part and part["moments"] for part in record["parts"])
    ]
    wanted = live._replace(
        lr=saved["lr"], parameters=entries, native=native and native["optimizer"]
    )
    try:
        if problems:
            raise ValueError("; ".join(problems[:10]) + ("; and more" if problems[10:] else ""))
        install = runtime_of(xb).hooks.xb_prepare_optimizer(optimizer=optimizer, state=wanted)
    except ValueError as error:
        raise InvalidValueError(
            f"{path} does not fit the checkpoint: {error}. Build it as it was saved, or leave it "
            "out of the objects."
        ) from error

    def load() -> None:
        install()
        tensors = {id(e.parameter): e.moments for e in _describe(xb, optimizer, path).parameters}
        # In name order, since this may be collective.
        fill_tensors(
            xb,
            [(tensors[key][m], value) for key, own in values.items() for m, value in own.items()],
        )

    return load


def _per_part(records: list[Any], count: int, label: str) -> list[Any]:
    if len(records) == count:
        return records
    if any(record != records[0] for record in records):
        raise UnsupportedError(
            f"{label} is one parameter here, but its parts were trained differently. Resume on the "
            "framework that saved it, or leave the optimizer out of the objects."
        )
    return records[:1] * count
