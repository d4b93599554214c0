"""Translate a torch model into a Paddle one that is checked against it."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

import xbackend
from xbackend._base.errors import InvalidValueError
from xbackend._cli.factories import find_factory

_RESULT = "(model, args), (model, args, kwargs), or a dict of model, args, kwargs and dynamic"
_KEYS = ("model", "args", "kwargs", "dynamic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory", metavar="MODULE:FACTORY", help=f"a function that returns {_RESULT}"
    )
    parser.add_argument("directory", metavar="DIRECTORY", help="the folder to write")
    parser.add_argument("--to", default="paddle", help="the backend to translate for")


def run(args: argparse.Namespace) -> int:
    given = _as_keywords(args.factory, _call(args.factory))
    print(xbackend.translate(directory=args.directory, to=args.to, **given))
    return 0


def _call(name: str) -> Any:
    factory = find_factory(name)
    if not callable(factory) or hasattr(factory, "forward"):
        raise InvalidValueError(f"{name} must be a function that returns {_RESULT}.")
    return factory()


def _as_keywords(name: str, result: Any) -> dict[str, Any]:
    if isinstance(result, tuple) and 2 <= len(result) <= len(_KEYS):
        return dict(zip(_KEYS, result, strict=False))
    if isinstance(result, Mapping) and {"model"} <= set(result) <= set(_KEYS):
        return dict(result)
    raise InvalidValueError(f"{name} must return {_RESULT}; not a {type(result).__name__}.")
