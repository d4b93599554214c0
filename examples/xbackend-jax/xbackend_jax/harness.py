"""What the contract suite needs to know about this backend."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from xbackend.testing import Harness


class _Counting(nnx.Module):
    def __init__(self) -> None:
        self.matrix = nnx.Param(jnp.zeros((2, 2)))
        self.calls = nnx.Variable(jnp.zeros(1, int))

    def __call__(self, x: Any) -> Any:
        self.calls[...] += 1
        return x


class JaxHarness(Harness):
    backend = "jax"
    lacks = ("int64", "float64", "complex128", "generator", "mutable tensors")

    def tensor(self, array: Any) -> Any:
        return jnp.array(array)

    def array(self, tensor: Any) -> Any:
        return np.asarray(tensor[...])

    def model(self, **children: Any) -> Any:
        return nnx.Dict(children)

    def linear(self, weight: Any, bias: Any) -> Any:
        layer = nnx.Linear(*weight.shape[::-1], rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = jnp.array(weight.T), jnp.array(bias)
        return layer

    def batch_norm(self, features: int) -> Any:
        return nnx.BatchNorm(features, rngs=nnx.Rngs(0))

    def sequential(self, *layers: Any) -> Any:
        return nnx.Sequential(*layers)

    def counting_layer(self) -> Any:
        return _Counting()
