"""The backends that entry points declare, and the state of their frameworks."""

from __future__ import annotations

import functools
import importlib
import sys
from importlib import metadata
from types import ModuleType
from typing import NamedTuple

from xbackend._base.errors import UnavailableError, describe_error
from xbackend.hookspecs import API_VERSION, Descriptor

BACKENDS = "xbackend.backends"
EXTENSIONS = "xbackend.plugins"


class Catalogue(NamedTuple):
    """The declared backends, highest priority first, and why any other cannot be read."""

    descriptors: dict[str, Descriptor]
    broken: dict[str, str]


@functools.cache
def _all_entry_points() -> metadata.EntryPoints:
    found = metadata.entry_points()
    return metadata.EntryPoints([*found.select(group=BACKENDS), *found.select(group=EXTENSIONS)])


def entry_points(group: str) -> list[metadata.EntryPoint]:
    """Return the entry points of one of our groups, in an order that is the same everywhere."""
    return sorted(_all_entry_points().select(group=group), key=lambda e: (e.name, e.value))


@functools.cache
def catalogue() -> Catalogue:
    """Read every descriptor, once. One that fails is set aside."""
    found: dict[str, Descriptor] = {}
    broken: dict[str, str] = {}
    for entry in entry_points(BACKENDS):
        name = entry.name.lower()
        try:
            descriptor = entry.load()
            _check(descriptor)
        except (Exception, SystemExit) as error:
            broken[name] = f"its entry point {entry.value} failed: {describe_error(error)}"
            continue
        if found.setdefault(name, descriptor) != descriptor:
            broken[f"{name} ({entry.value})"] = "another package has declared that name"
    ordered = sorted(found.items(), key=lambda item: -item[1].priority)
    return Catalogue(dict(ordered), {k: v for k, v in broken.items() if k not in found})


def _check(descriptor: object) -> None:
    if not isinstance(descriptor, Descriptor):
        raise TypeError(f"it names a {type(descriptor).__name__}, not an xbackend.Descriptor")
    for field, kind in (("framework", str), ("priority", int), ("api_version", int)):
        if not isinstance(getattr(descriptor, field), kind):
            raise TypeError(f"its {field} must be of type {kind.__name__}")
    for field in ("hooks", "aliases", "packages"):
        if not isinstance(getattr(descriptor, field), (list, tuple)):
            raise TypeError(f"its {field} must be a list of strings")
    if descriptor.api_version > API_VERSION:
        raise ValueError(
            f"it needs plugin API {descriptor.api_version}, and this xbackend has {API_VERSION}; "
            "upgrade xbackend"
        )


def _imitator(thing: object, descriptor: Descriptor) -> str | None:
    """Name the other backend whose framework made `thing`, as Paddle makes a fake `torch`."""
    maker = str(type(thing).__module__).partition(".")[0]
    others = catalogue().descriptors.items()
    return next((n for n, d in others if d.framework == maker != descriptor.framework), None)


def is_imported(descriptor: Descriptor) -> bool:
    """Tell whether the real framework has been imported."""
    module = sys.modules.get(descriptor.framework)
    return module is not None and _imitator(module, descriptor) is None


def is_installed(descriptor: Descriptor) -> bool:
    """Tell whether the real framework can be found, without importing it."""
    if sys.modules.get(descriptor.framework, True) is None:  # the way to block an import
        return False
    for finder in sys.meta_path:
        if _imitator(finder, descriptor) is None and hasattr(finder, "find_spec"):
            spec = finder.find_spec(descriptor.framework, None)
            if spec is not None and spec.origin is not None:  # not just a folder of that name
                return True
    return is_imported(descriptor) and hasattr(sys.modules[descriptor.framework], "__version__")


def import_framework(name: str) -> ModuleType:
    """Import backend `name`'s framework, or say why it cannot be used."""
    descriptor = catalogue().descriptors[name]
    framework = descriptor.framework
    hint = f" with: {descriptor.install_hint}" if descriptor.install_hint else "."
    if not is_installed(descriptor):
        raise UnavailableError(
            f"The {name} backend needs {framework}, which is not installed. Install it{hint}"
        )
    try:
        module = (descriptor.importer or functools.partial(importlib.import_module, framework))()
    except (Exception, SystemExit) as error:
        raise UnavailableError(
            f"{framework} is installed, but importing it failed with {describe_error(error)}. "
            f"Repair or reinstall it{hint}"
        ) from error
    if imitator := _imitator(module, descriptor):
        raise UnavailableError(
            f"`import {framework}` gives {imitator}'s stand-in for it in this process. Use the "
            f"{imitator} backend, or switch its compatibility mode off."
        )
    version = str(getattr(module, "__version__", ""))
    if descriptor.min_version and _is_older(version, descriptor.min_version):
        raise UnavailableError(
            f"{framework} {version} is too old: the {name} backend needs "
            f"{descriptor.min_version} or newer. Upgrade it{hint}"
        )
    return module


def _is_older(version: str, minimum: str) -> bool:
    from packaging.version import InvalidVersion, Version

    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        return False
    return Version("0") < release < Version(minimum)  # source builds call themselves 0.0.0
