"""What the contract suite needs to know about this backend."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from xbackend.testing import Harness
from xbackend_numpy.core import generator


class NumpyHarness(Harness):
    backend = "numpy"

    def tensor(self, array: Any) -> Any:
        return array.copy()

    def array(self, tensor: Any) -> Any:
        return tensor

    def random(self) -> float:
        return generator.random()

    def model(self, **children: Any) -> Any:
        return SimpleNamespace(**children)
