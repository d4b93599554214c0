"""The backends that are loaded in this process, and whose object is whose."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from xbackend._base.errors import UnavailableError
from xbackend._plugins.discovery import catalogue, import_framework, is_imported
from xbackend._plugins.manager import Hooks, load_plugins
from xbackend.hookspecs import Descriptor


class Loaded(NamedTuple):
    """A backend below its facade."""

    name: str
    version: str
    descriptor: Descriptor
    hooks: Hooks
    capabilities: frozenset[str]
    extensions: dict[str, str]
    implemented: frozenset[str]
    extended: frozenset[str]
    tensor_types: tuple[type, ...]
    model_types: tuple[type, ...]


lock = threading.RLock()
_loaded: dict[str, Loaded] = {}

if hasattr(os, "register_at_fork"):  # a fork in the middle of a load would keep the lock for good
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def load(name: str) -> Loaded:
    """Import backend `name` and its framework, once."""
    if name not in _loaded:
        with lock:
            if name not in _loaded:
                module = import_framework(name)
                descriptor = catalogue().descriptors[name]
                plugins = load_plugins(name, descriptor)
                _loaded[name] = Loaded(
                    name,
                    str(getattr(module, "__version__", "unknown")),
                    descriptor,
                    *plugins,
                    tuple(plugins.hooks.xb_tensor_types()),
                    tuple(plugins.hooks.xb_model_types() or ()),
                )
    return _loaded[name]


def imported_besides(name: str) -> Iterator[Loaded]:
    """Yield the usable backends of the other frameworks that the program has imported."""
    for other, descriptor in catalogue().descriptors.items():
        if other != name and not descriptor.ubiquitous and is_imported(descriptor):
            try:
                yield load(other)
            except UnavailableError:
                continue


def maker_of(kind: type, *, ubiquitous: bool = False) -> str | None:
    """Name the backend whose framework defines `kind` or one of its bases. Imports nothing."""
    roots = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    for name, descriptor in catalogue().descriptors.items():
        packages = (descriptor.framework, *descriptor.packages)
        if descriptor.ubiquitous == ubiquitous and not roots.isdisjoint(packages):
            return name
    return None


def tensor_owner(kind: type) -> Loaded | None:
    """Return the backend that has `kind` as a tensor, loading it if need be."""
    name = maker_of(kind)
    if name is None:
        return None
    backend = load(name)
    return backend if issubclass(kind, backend.tensor_types) else None
