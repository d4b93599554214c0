"""Errors of user code, carried to the caller with the place where they happened."""

from __future__ import annotations

import functools
import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from xbackend._base.errors import ExecutionError, InvalidTypeError, XBackendError, describe_error


@functools.cache
def _blended(kind: type[BaseException]) -> type[BaseException]:
    """Return a class that is ours and also `kind`, so that the user's `except` still fits."""
    if issubclass(kind, XBackendError):
        return kind
    if issubclass(kind, Exception) and not issubclass(kind, StopIteration):
        with suppress(TypeError):
            namespace = {"__str__": Exception.__str__, "__module__": "xbackend"}
            return type(kind.__name__, (kind, XBackendError), namespace)
    return ExecutionError


def _new(kind: type[BaseException], message: str) -> BaseException:
    blended = _blended(kind)  # type: ignore[arg-type]
    try:
        error = blended.__new__(blended)  # its constructor may want anything
    except TypeError:
        return ExecutionError(message)
    error.args = (message,)
    return error if str(error) == message else ExecutionError(message)


def located(error: BaseException, where: str) -> BaseException:
    """Return an error like `error` that says where it happened."""
    new = _new(type(error), f"{where} failed with {describe_error(error)}")
    vars(new).update(vars(error))
    return new


class Failure(NamedTuple):
    """An error in a worker, in a form that always pickles."""

    kind: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException, worker: int) -> Failure:
        """Record `error` with its traceback."""
        kind = next(filter(_pickles, type(error).__mro__))
        text = "".join(traceback.format_exception(error.__cause__ or error))
        return cls(kind, f"{error}\n\nIn loader worker {worker}:\n{text}")

    def error(self) -> BaseException:
        """Return the error to raise in the parent."""
        return _new(self.kind, self.message)


def _pickles(value: object) -> bool:
    try:
        # Large buffers stay out of band, and so are not copied for this check.
        pickle.dumps(value, protocol=5, buffer_callback=lambda _: None)
    except Exception:
        return False
    return True


def require_picklable(name: str, value: Any) -> None:
    """Raise, naming the attribute at fault, if `value` cannot be sent to a spawned worker."""
    if _pickles(value):
        return
    seen = {id(value)}
    while True:
        if isinstance(value, (dict, list, tuple)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            children = [(f"[{key!r}]", child) for key, child in items]
        else:
            children = [(f".{key}", child) for key, child in getattr(value, "__dict__", {}).items()]
        culprit = next((c for c in children if id(c[1]) not in seen and not _pickles(c[1])), None)
        if culprit is None:
            break
        name, value = name + culprit[0], culprit[1]
        seen.add(id(value))
    raise InvalidTypeError(
        f"{name} ({type(value).__name__}) cannot be pickled, and so cannot go to spawned workers. "
        "Define it at the top level of a module, create it on first use, or set num_workers=0."
    )
