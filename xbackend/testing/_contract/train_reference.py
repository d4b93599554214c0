"""The small layer that the train group's tests share, and its training written in numpy."""

from __future__ import annotations

from typing import Any

import numpy as np

import xbackend
from xbackend.testing._contract.base import Contract, offered

_RANDOM = np.random.RandomState(0)
WEIGHT, BIAS, X = (_RANDOM.randn(*shape).astype("float32") for shape in ((2, 3), (2,), (12, 3)))


def reference(name: str, options: dict[str, Any], clip: float | None, rates: list[float]) -> Any:
    """Return a linear layer's outputs after steps on the mean square, with torch's arithmetic."""
    parameters = [WEIGHT.astype("float64"), BIAS.astype("float64")]
    first, second = [np.zeros_like(p) for p in parameters], [np.zeros_like(p) for p in parameters]
    decays = [options["weight_decay"], 0 if options.get("no_decay") else options["weight_decay"]]
    scales = [0.5 if options.get("groups") else 1, 1]
    for step, rate in enumerate(rates, 1):
        slope = (X @ parameters[0].T + parameters[1]) / len(X)
        gradients = [slope.T @ X, slope.sum(0)]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        for i, gradient in enumerate(gradients):
            lr = rate * scales[i]
            gradient = gradient * (min(1, clip / (norm + 1e-6)) if clip else 1)
            if name == "adamw":
                parameters[i] *= 1 - lr * decays[i]
            else:
                gradient = gradient + decays[i] * parameters[i]
            if name == "sgd":
                first[i] = update = options.get("momentum", 0) * first[i] + gradient
            else:
                first[i] = 0.8 * first[i] + 0.2 * gradient
                second[i] = 0.9 * second[i] + 0.1 * gradient**2
                update = first[i] / (1 - 0.8**step) / (np.sqrt(second[i] / (1 - 0.9**step)) + 1e-3)
            parameters[i] -= lr * update
    return X @ parameters[0].T + parameters[1]


class LayerContract(Contract):
    """The base of the train group's classes."""

    def _layer(self, shift: float = 0) -> Any:
        return self.xb.move(self.linear(WEIGHT + np.float32(shift), BIAS))

    def _output(self, model: Any) -> Any:
        with self.xb.train.no_grad():
            return self.harness.array(model(self.xb.to_tensor(X)))

    def _backward(self, model: Any, x: Any = X, share: float = 1) -> None:
        output = model(self.xb.to_tensor(x))
        ((output * output).mean() * share).backward()

    def _composite(self, forward: Any, **children: Any) -> Any:
        return self.xb.move(offered(self.harness.composite(forward, **children), "composite model"))

    def _strategies(self) -> list[str]:
        """Return the strategies to test. Only a CPU may go without `fsdp`. Collective."""
        try:
            self.xb.train.wrap(self._layer(), "fsdp")
        except xbackend.UnsupportedError:
            if self.xb.device != "cpu":
                raise
            return ["ddp"]
        return ["ddp", "fsdp"]
