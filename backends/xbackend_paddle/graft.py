"""Results that were computed outside autograd, as part of a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

_Backward = Callable[[list[Any]], list[Any]]


class _Graft(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Any], backward: _Backward, *inputs: Any) -> Any:
        ctx.gradients_of = backward
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return tuple(ctx.gradients_of(list(gradients)))


def graft(inputs: list[Any], outputs: list[Any], backward: _Backward) -> list[Any]:
    """Do `xb_graft`."""
    anchor = paddle.zeros([1])  # for a rank whose own inputs need no gradient
    anchor.stop_gradient = False
    # Paddle wants a gradient for exactly the inputs that track one, and takes no empty tensor.
    tracked = [i for i, tensor in enumerate(inputs) if not tensor.stop_gradient and tensor.size]

    def gradients_of(gradients: list[Any]) -> list[Any]:
        found = backward(gradients)
        return [*(found[index] for index in tracked), paddle.zeros_like(anchor)]

    # The outputs come from a function, since tensors in a list would be taken for inputs.
    results = _Graft.apply(
        lambda: tuple(outputs), gradients_of, *(inputs[index] for index in tracked), anchor
    )
    return list(results) if isinstance(results, (list, tuple)) else [results]
