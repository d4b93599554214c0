"""Finding the part of an object that does not pickle."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from xbackend._base.arguments import kind_of
from xbackend._base.containers import Attribute, attributes_of
from xbackend._base.errors import InvalidTypeError, describe_error
from xbackend._base.nests import render


class NotPicklableError(InvalidTypeError, pickle.PicklingError):
    """Part of an object does not survive pickling."""


def check_pickle(thing: object) -> None:
    """Check that `thing` pickles and unpickles, as it must to reach a spawned worker. Local.

    Raises:
        TypeError: It does not. The message has the path to the attribute, item or closure variable
            that is to blame. The error is a `pickle.PicklingError` too.

    Example:
        >>> import threading
        >>> try:
        ...     xbackend.testing.check_pickle({"data": [1, threading.Lock()]})
        ... except TypeError as error:
        ...     print(error)
        thing['data'][1] is a _thread.lock, which does not pickle ...
    """
    error = _trouble(thing)
    if error is None:
        return
    path, culprit, cause = _blame("thing", thing, error, {})
    advice = (
        "Define it at the top level of a module, and bind values with functools.partial."
        if isinstance(culprit, (FunctionType, type)) or "<locals>" in type(culprit).__qualname__
        else "Create it where it is used, or leave it out in __getstate__."
    )
    raise NotPicklableError(
        f"{path} is a {kind_of(culprit)}, which does not pickle ({describe_error(cause)}). {advice}"
    ) from cause


def _trouble(thing: object) -> Exception | None:
    try:
        pickle.loads(pickle.dumps(thing))
    except Exception as error:
        return error
    return None


def _blame(
    path: str, thing: Any, error: Exception, inside: dict[int, Any]
) -> tuple[str, Any, Exception]:
    """Go down into the first part that fails by itself, and not through what holds it."""
    inside[id(thing)] = thing
    if not isinstance(error, RecursionError):
        for step, part in _parts(thing):
            if id(part) not in inside and (cause := _own_trouble(part, inside)) is not None:
                return _blame(path + step, part, cause, inside)
    return path, thing, error


def _own_trouble(part: object, holders: dict[int, Any]) -> Exception | None:
    class Writer(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return id(obj) if id(obj) in holders else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return holders[pid]

    stream = io.BytesIO()
    try:
        Writer(stream).dump(part)
        Reader(io.BytesIO(stream.getvalue())).load()
    except Exception as error:
        return error
    return None


def _parts(thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield what pickle would store of `thing`, each with the step that leads to it."""
    if isinstance(thing, FunctionType):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that has no value yet
                yield f", in its closure variable {name}", cell.cell_contents
        return
    if isinstance(thing, MethodType):
        yield ".__self__", thing.__self__
        return
    if isinstance(thing, dict):
        for key, value in thing.items():
            yield render("", (key,)), value
            yield f", in its key {key!r}", key
    elif isinstance(thing, (list, tuple, set, frozenset)):
        yield from ((f"[{index}]", item) for index, item in enumerate(thing))
    stored: list[Any] = []
    with suppress(Exception):  # the object's own recipe leaves out what __getstate__ drops
        stored = [*thing.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[1:]]
    if not stored or isinstance(thing, type):
        return
    stored += [None, None]
    arguments, state, items = stored[:3]
    pieces = state if isinstance(state, tuple) else (state,)
    for piece in pieces:
        if isinstance(piece, dict):
            yield from ((render("", (Attribute(key),)), value) for key, value in piece.items())
    names = {id(value): f".{name}" for name, value in attributes_of(thing).items()}
    for piece in (*arguments, *pieces):
        yield names.get(id(piece), ", in its pickled state"), piece
    for index, item in enumerate(items or []):
        yield f"[{index}]", item
