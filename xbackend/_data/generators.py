"""The generators that a dataset draws from, kept apart from the training loop's."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xbackend._base.seeds import generator_seeds
from xbackend._front.backend import Backend


class Generators:
    """Python's, numpy's and the framework's CPU generator."""

    def __init__(self, xb: Backend) -> None:
        self._host = xb._hooks.xb_host_generator()

    def seed(self, key: bytes, counter: int = 0) -> None:
        """Seed all three from a key and a position."""
        python, numpy, framework = generator_seeds(key, counter)
        random.seed(python)
        np.random.seed(numpy)
        self._host.seed(framework)

    def get(self) -> tuple[Any, Any, Any]:
        """Return their state."""
        numpy = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":  # numpy reads a list back ten times as fast
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        return random.getstate(), numpy, self._host.get_state()

    def set(self, state: tuple[Any, Any, Any]) -> None:
        """Restore what `get` returned."""
        random.setstate(state[0])
        np.random.set_state(state[1])
        self._host.set_state(state[2])

    @contextmanager
    def borrowed(self, key: bytes | None = None) -> Iterator[None]:
        """Put the generators back after a block, in which they are seeded from `key` if given."""
        state = self.get()
        try:
            if key is not None:
                self.seed(key)
            yield
        finally:
            self.set(state)
