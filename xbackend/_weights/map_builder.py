"""Drawing up the plan of a live model from its layers' types."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from xbackend._backend import Backend, runtime_of
from xbackend._base.errors import InvalidValueError
from xbackend._formats.lazy import HeldArray, Shape
from xbackend._weights.live import Layer, layers_of, lazy_tensors, locate
from xbackend._weights.rules import LayerRules, rules_for
from xbackend._weights.weight_map import Form, Weight, WeightMap, part_shape
from xbackend.hookspecs.state import WeightRule


@contextmanager
def open_map(xb: Backend, model: Any, *, writable: bool = False) -> Iterator[WeightMap]:
    """Yield the plan of `model`. For a sharded model it is collective, and valid only inside."""
    runtime_of(xb).require("state")
    unsharded = runtime_of(xb).hooks.xb_unshard(model=model, writable=writable)
    with nullcontext() if unsharded is None else unsharded:
        yield _MapBuilder(WeightMap(xb, is_sharded=unsharded is not None)).run(layers_of(xb, model))


class _Prefixes(NamedTuple):
    """A layer's path in each layout, with a final dot unless it is the root."""

    torch: str
    paddle: str


class _MapBuilder:
    def __init__(self, plan: WeightMap) -> None:
        self._plan = plan
        self._is_torch = runtime_of(plan.xb).hooks.xb_weight_layout() == "torch"
        self._claimed: set[tuple[Layer, str]] = set()
        self._first_places: dict[str, tuple[Layer, str]] = {}

    def run(self, root: Layer) -> WeightMap:
        plan = self._plan
        self._visit(root, _Prefixes("", ""))
        places = [(node, name) for node in root.walk() for name in node.parts.tensors]
        order = {place: index for index, place in enumerate(places)}
        names = sorted(plan.weights, key=lambda name: order[self._first_places[name]])
        plan.weights = {name: plan.weights[name] for name in names}
        return plan

    def _visit(self, node: Layer, prefixes: _Prefixes) -> None:
        plan = self._plan
        plan.layer_names.setdefault(id(node.layer), prefixes.torch[:-1])
        if node.parts.has_extra_state:
            plan.extra_state[prefixes.torch[:-1]] = node.layer
        rules = rules_for(node)
        if not self._is_torch:
            self._claimed.update((node, alias) for alias in rules.aliases)
        renamed: dict[str, tuple[str, str]] = {}
        for rule in [*self._plugin_rules(node), *rules.weights]:
            first = self._native_names(rule)[0]
            if first in node.children:
                renamed.setdefault(first, (rule.torch, _paddle_names(rule)[0]))
            else:
                self._add(node, prefixes, rule, rules)
        for name in node.parts.tensors:
            self._add(
                node, prefixes, WeightRule(name, () if name == rules.counter else name), rules
            )
        self._note_spares(node, prefixes, rules)
        for name, child in node.children.items():
            in_torch, in_paddle = renamed.get(name, (name, name))
            self._visit(
                child, _Prefixes(f"{prefixes.torch}{in_torch}.", f"{prefixes.paddle}{in_paddle}.")
            )

    def _native_names(self, rule: WeightRule) -> tuple[str, ...]:
        return (rule.torch,) if self._is_torch else _paddle_names(rule) or (rule.torch,)

    def _plugin_rules(self, node: Layer) -> list[WeightRule]:
        rules = list(runtime_of(self._plan.xb).hooks.xb_weight_rules(layer=node.layer) or ())
        for rule in rules:
            reshapes = [shape is not None for shape in (rule.torch_shape, rule.paddle_shape)]
            if any(reshapes) and (rule.transpose or not all(reshapes)):
                raise _unfit(
                    node, rule, "it must give both shapes or neither, and not transpose too"
                )
            for name in self._native_names(rule):
                try:
                    operator.attrgetter(name)(node.layer)
                except AttributeError:
                    raise _unfit(node, rule, f"the layer has nothing called {name!r}") from None
        return rules

    def _add(self, node: Layer, prefixes: _Prefixes, rule: WeightRule, rules: LayerRules) -> None:
        places = [place for name in self._native_names(rule) if (place := locate(node, name))]
        if len(places) < len(self._native_names(rule)) or self._claimed.intersection(places):
            return
        self._claimed.update(places)
        tensors = [owner.parts.tensors[name] for owner, name in places]
        first, *others = lazy_tensors(self._plan.xb, tensors)
        if any((other.shape, other.dtype) != (first.shape, first.dtype) for other in others):
            raise _unfit(node, rule, "its parts differ in shape or dtype")
        names = tuple(prefixes.paddle + name for name in _paddle_names(rule))
        try:
            shape, paddle_shape = self._shapes(rule, first.shape, len(names) or 1)
        except ValueError:
            raise _unfit(node, rule, f"the tensor's shape is {first.shape}") from None
        name = prefixes.torch + rule.torch
        if name in self._plan.weights:
            raise _unfit(node, rule, f"two tensors would both be called {name!r}")
        paddle = Form(names, paddle_shape, rule.transpose and len(shape) > 1)
        owner, own_name = places[0]
        self._first_places[name] = places[0]
        self._plan.weights[name] = Weight(
            name,
            shape,
            first.dtype,
            tuple(tensors),
            native=Form((name,), shape) if self._is_torch or not names else paddle,
            paddle=paddle,
            either_name=rules.either_name,
            is_placeholder=own_name in owner.parts.placeholders
            and self._native_names(rule)[0] in rules.zeros,
        )

    def _shapes(self, rule: WeightRule, native: Shape, count: int) -> tuple[Shape, Shape]:
        """Return the weight's shape in torch's layout, and that of each of Paddle's parts."""
        if count > 1 and (not native or (self._is_torch and native[0] % count)):
            raise ValueError("it cannot be cut")
        if self._is_torch:
            part = part_shape(native, count)
            return native, part[::-1] if rule.transpose else _fitted(rule.paddle_shape, part)
        part = native[::-1] if rule.transpose else native
        whole = part if count == 1 else (part[0] * count, *part[1:])
        return _fitted(rule.torch_shape, whole), native

    def _note_spares(self, node: Layer, prefixes: _Prefixes, rules: LayerRules) -> None:
        """Note what a state dict of either layout has beyond the model's weights."""
        plan = self._plan
        if rules.counter and (not self._is_torch or rules.counter in node.parts.tensors):
            plan.counters.append(prefixes.torch + rules.counter)
        for alias, name in rules.aliases.items():
            plan.aliases[prefixes.paddle + alias] = prefixes.paddle + name
        for name, sized_like in rules.zeros.items():
            model = plan.weights.get(prefixes.torch + sized_like)
            if model is not None and not locate(node, name):
                zeros = np.zeros(model.shape[:1], model.dtype)
                plan.zeros[prefixes.paddle + name] = HeldArray.of(zeros)


def _paddle_names(rule: WeightRule) -> tuple[str, ...]:
    if rule.paddle is None:
        return (rule.torch,)
    return (rule.paddle,) if isinstance(rule.paddle, str) else tuple(rule.paddle)


def _fitted(wanted: Shape | None, shape: Shape) -> Shape:
    """Return `wanted`, with its -1 worked out, as a new shape for an array of `shape`."""
    if wanted is None:
        return shape
    return np.broadcast_to(0, math.prod(shape)).reshape(wanted).shape


def _unfit(node: Layer, rule: WeightRule, reason: str) -> InvalidValueError:
    return InvalidValueError(f"{rule} does not fit this {type(node.layer).__name__}: {reason}.")
