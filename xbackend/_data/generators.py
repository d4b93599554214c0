"""The generators that a dataset draws from, kept apart from the training loop's."""

from __future__ import annotations

import functools
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from xbackend._backend import Backend, runtime_of
from xbackend._base.seeds import generator_seeds

_LEGACY: Any = np.random.mtrand
_IN_A_THREAD = (
    "This Loader is iterated in a background thread, where it seeds the global random generators "
    "for the dataset. All threads share those, so the training loop's draws and the dataset's will "
    "mix, and neither will repeat in another run. Iterate in the training loop's thread, and let "
    "num_workers do the prefetching. If this is that thread, call xb.seed() in it."
)


def _with_stateless_generator(call: Callable[[], Any]) -> Any:
    """Make numpy's `get_state` or `set_state` pass over the bit generator."""
    legacy = _LEGACY._rand
    own = legacy._bit_generator
    legacy._bit_generator = SimpleNamespace(state={"bit_generator": "", "state": None})
    try:
        return call()
    finally:
        legacy._bit_generator = own


def is_loop_thread(xb: Backend) -> bool:
    """Tell whether this thread is the training loop's, and so has the generators to itself."""
    return threading.get_ident() in (threading.main_thread().ident, runtime_of(xb).seed_thread)


class Generators:
    """Python's, numpy's and the framework's CPU generator."""

    def __init__(self, xb: Backend) -> None:
        self._xb = xb
        self._host = runtime_of(xb).hooks.xb_host_generator()
        self._has_warned = False

    @functools.cached_property
    def _scratch(self) -> np.random.MT19937:
        return np.random.MT19937(0)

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
        if not self._has_warned and not is_loop_thread(self._xb):
            self._has_warned = True
            warnings.warn(_IN_A_THREAD, RuntimeWarning, stacklevel=3)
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
