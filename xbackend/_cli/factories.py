"""Finding what a MODULE:FACTORY argument names."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from xbackend._base.arguments import did_you_mean
from xbackend._base.errors import InvalidValueError, UnavailableError, describe_error


def find_factory(spec: str) -> Any:
    """Import the module, or the .py file, and return its attribute."""
    module_name, _, path = spec.rpartition(":")
    if not module_name or not path:
        raise InvalidValueError(f"{spec!r} must be MODULE:FACTORY, such as my_model:build.")
    folder = os.getcwd()  # A console script does not look there by itself.
    if module_name.endswith(".py"):
        folder, module_name = str(Path(module_name).resolve().parent), Path(module_name).stem
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UnavailableError(
            f"{spec}: cannot import {module_name} in {folder}: {describe_error(error)}"
        ) from error
    try:
        return functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise InvalidValueError(
            f"{spec}: {module_name} has no {path!r}.{did_you_mean(path, dir(module))}"
        ) from None
