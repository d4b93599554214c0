"""Weights that share one tensor, and so must share one layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from xbackend._weights.weight_map import Weight


def give_ties_one_layout(weights: Iterable[Weight]) -> None:
    """Where the layers that share a matrix disagree on transposing it, let one of them decide."""
    groups: dict[int, list[Weight]] = {}
    for weight in weights:
        if len(weight.tensors) == 1 and len(weight.shape) == len(weight.native.shape) == 2:
            groups.setdefault(id(weight.tensors[0]), []).append(weight)
    for group in groups.values():
        if len({(weight.native.axes, weight.paddle.axes) for weight in group}) == 1:
            continue
        leader = _leader(group)
        for weight in group:
            if (weight.native.axes, weight.paddle.axes) != (leader.native.axes, leader.paddle.axes):
                weight.shape, weight.follows = leader.shape, leader
                weight.native = replace(leader.native, names=weight.native.names)
                weight.paddle = replace(leader.paddle, names=weight.paddle.names)


def _leader(group: list[Weight]) -> Weight:
    """Choose the owner. A Linear head that borrows a table uses it as the table has it."""
    turned = [weight for weight in group if weight.paddle.transposed]
    plain = [weight for weight in group if not weight.paddle.transposed]
    for weight in plain:
        # A plain name in a layer above the Linear is only a second name for the Linear's weight.
        is_alias = any(other.layer in weight.layer.walk() for other in turned)
        if weight.is_table or not is_alias:
            return weight
    return (turned or plain)[0]
