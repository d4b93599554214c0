"""Errors of user code, carried to the caller with the place where they happened."""

from __future__ import annotations

import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from xbackend._base.errors import ExecutionError, InvalidTypeError, describe_error

# Built-in errors keep these outside their __dict__.
_FIELDS = (
    *("errno", "strerror", "filename", "filename2", "name", "path", "msg"),
    *("encoding", "object", "start", "end", "reason"),
)


def located(error: Exception, where: str) -> Exception:
    """Return `error` with a note of where it happened. Raise the result without `from`."""
    finding = f"{where} failed with {describe_error(error)}"
    if isinstance(error, StopIteration):  # it would end the caller's loop, or be reworded
        replacement = ExecutionError(finding)
        replacement.__cause__ = error
        return replacement
    _note(error, finding)
    return _picklable(error)


def _note(error: BaseException, text: str) -> None:
    notes = vars(error).setdefault("__notes__", [])
    if text not in notes:  # a dataset may raise one object again and again
        notes.append(text)
    if sys.version_info < (3, 11):  # its tracebacks show no notes
        shown = ExecutionError(text)
        shown.__cause__ = error.__cause__ or error.__context__
        error.__cause__ = shown


class _Remains(NamedTuple):
    """What pickles of an error, for building it again without its constructor."""

    base: type[Exception]
    class_name: str
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> _Remains:
        fields = {name: getattr(error, name, None) for name in _FIELDS}
        attributes = {name: value for name, value in fields.items() if value is not None}
        attributes.update(vars(error))
        return cls(
            next(filter(_survives, type(error).__mro__)),
            _class_name(type(error)),
            tuple(arg if _survives(arg) else repr(arg) for arg in error.args),
            {name: value for name, value in attributes.items() if _survives(value)},
        )

    def reduce(self, _protocol: int) -> tuple[Any, ...]:
        return _rebuilt, (self,)


def _class_name(kind: type) -> str:
    return f"{kind.__qualname__} at {id(kind)}"


def _descendants(base: type[Exception]) -> Iterator[type[Exception]]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def _rebuilt(remains: _Remains) -> Exception:
    # A class that was defined in a function does not pickle, but a forked worker's parent has it.
    same = (kind for kind in _descendants(remains.base) if _class_name(kind) == remains.class_name)
    kind = next(same, remains.base)
    try:
        error = kind.__new__(kind, *remains.args)
    except TypeError:
        error = ExecutionError()
    error.args = remains.args
    for name, value in remains.attributes.items():
        with suppress(AttributeError):  # a property without a setter
            setattr(error, name, value)
    return _picklable(error)


def _picklable(error: Exception) -> Exception:
    """Make `error` pickle even if its class does not, as when the constructor wants other args."""
    own = vars(error)
    own.pop("__reduce_ex__", None)
    with suppress(Exception):
        twin = pickle.loads(pickle.dumps(error))
        has_notes = getattr(twin, "__notes__", None) == own.get("__notes__")
        if type(twin) is type(error) and str(twin) == str(error) and has_notes:
            return error
    own["__reduce_ex__"] = _Remains.of(error).reduce
    return error


def from_worker(error: Exception | SystemExit, worker: int) -> Exception:
    """Return `error` ready for the way to the parent, with its traceback as a note."""
    text = "".join(traceback.format_exception(error))
    sent = error if isinstance(error, Exception) else ExecutionError(describe_error(error))
    _note(sent, f"In loader worker {worker}:\n{text}")
    return _picklable(sent)


def in_parent(error: Exception) -> Exception:
    """Return a worker's error, ready to raise."""
    _note(error, vars(error).get("__notes__", ["In a loader worker."])[-1])
    return error


def _survives(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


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
