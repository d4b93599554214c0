"""The decorators for hooks and their specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import pluggy

PROJECT = "xbackend"

hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a function as the implementation of the hook of the same name; pluggy's marker."""

hookspec = pluggy.HookspecMarker(PROJECT)

_Spec = TypeVar("_Spec", bound=Callable[..., Any])


def optional(spec: _Spec) -> _Spec:
    """Mark a hook that a backend may leave out. Calling it then returns None."""
    return hookspec(firstresult=True)(spec)


def required(spec: _Spec) -> _Spec:
    """Mark a hook that a backend owes if it implements any hook of the group."""
    vars(spec)["xbackend_required"] = True
    return optional(spec)
