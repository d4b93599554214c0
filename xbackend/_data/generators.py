"""The generators that a dataset draws from, kept apart from the training loop's."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from xbackend._backend import Backend, runtime_of
from xbackend._base.seeds import generator_seeds

_LEGACY: Any = np.random.mtrand


def _with_stateless_generator(call: Callable[[], Any]) -> Any:
    """Make numpy's `get_state` or `set_state` pass over the bit generator."""
    legacy = _LEGACY._rand
    own = legacy._bit_generator
    legacy._bit_generator = SimpleNamespace(state={"bit_generator": "", "state": None})
    try:
        return call()
    finally:
        legacy._bit_generator = own


class Generators:
    """Python's, numpy's and the framework's CPU generator."""

    def __init__(self, xb: Backend) -> None:
        self._host = runtime_of(xb).hooks.xb_host_generator()
        self._scratch = np.random.MT19937(0)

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
        python, host = random.getstate(), self._host.get_state()
        # Copying numpy's state is slow, so its bit generator is set aside whole instead. That
        # drops the spare normal value which it may hold, so that is saved apart.
        own = _LEGACY.get_bit_generator()
        spare = _with_stateless_generator(lambda: np.random.get_state(legacy=False))
        _LEGACY.set_bit_generator(self._scratch)
        try:
            if key is not None:
                self.seed(key)
            yield
        finally:
            random.setstate(python)
            self._host.set_state(host)
            _LEGACY.set_bit_generator(own)
            _with_stateless_generator(lambda: np.random.set_state(spare))
