"""Sorting a model's parameters into an optimizer's groups."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from xbackend._base.arguments import one_of, real_number
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._model.tree import joined, named_layers
from xbackend._runtime import Runtime
from xbackend.hookspecs.train import ParameterGroup


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    lr_scale: float
    weight_decay: float | None


def _rule(label: str, group: object) -> _Rule:
    if not isinstance(group, Mapping) or not isinstance(group.get("params"), (str, re.Pattern)):
        raise InvalidTypeError(
            f'{label} must be a mapping such as {{"params": "^head", "lr_scale": 10}}, in which '
            f"params is a regular expression; not {group!r}."
        )
    for key in group:
        one_of(f"A key of {label}", key, ("params", "lr_scale", "weight_decay"))
    try:
        pattern = re.compile(group["params"])
    except re.error as error:
        raise InvalidValueError(
            f"{label}['params'] = {group['params']!r} is not a regular expression: {error}."
        ) from None
    decay = group.get("weight_decay")
    return _Rule(
        pattern,
        real_number(f"{label}['lr_scale']", group.get("lr_scale", 1.0), at_least=0),
        None if decay is None else real_number(f"{label}['weight_decay']", decay, at_least=0),
    )


def group_parameters(
    runtime: Runtime, model: Any, weight_decay: float, no_decay: Iterable[str], groups: Any
) -> list[ParameterGroup]:
    """Give each parameter to the first rule that matches one of its names."""
    kinds = [no_decay] if isinstance(no_decay, str) else no_decay
    exempt_kinds = {one_of("no_decay", kind, ("bias", "norm")) for kind in kinds}
    listed = [groups] if isinstance(groups, Mapping) else groups
    rules = [_rule(f"groups[{index}]", group) for index, group in enumerate(listed)]

    found: dict[int, tuple[Any, list[str], bool]] = {}
    for prefix, _, info in named_layers(runtime, model):
        for key, parameter in info.parameters.items():
            exempt = ("norm" in exempt_kinds and info.is_norm) or (
                "bias" in exempt_kinds and "bias" in key.split("_")  # bias_ih_l0, in_proj_bias
            )
            found.setdefault(id(parameter), (parameter, [], exempt))[1].append(joined(prefix, key))
    if not found:
        raise InvalidValueError(f"This {type(model).__name__} has no parameters to optimize.")

    members: dict[tuple[int, bool], list[Any]] = {}
    for parameter, names, exempt in found.values():
        matches = (i for i, rule in enumerate(rules) if any(map(rule.pattern.search, names)))
        members.setdefault((next(matches, -1), exempt), []).append(parameter)
    for index, rule in enumerate(rules):
        if (index, False) not in members and (index, True) not in members:
            sample = ", ".join(names[0] for _, names, _ in list(found.values())[:8])
            raise InvalidValueError(
                f"groups[{index}] ({rule.pattern.pattern!r}) matches no parameter that an earlier "
                f"group has not taken. The names begin: {sample}."
            )
    result = []
    for (index, exempt), parameters in sorted(members.items()):
        _, scale, decay = (None, 1.0, None) if index < 0 else rules[index]
        decay = 0.0 if exempt else weight_decay if decay is None else decay
        result.append(ParameterGroup(parameters, scale, decay))
    return result
