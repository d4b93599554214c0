"""What `launch` and its ranks tell each other, through files in a private folder."""

from __future__ import annotations

import io
import os
import pickle
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from xbackend._base.errors import ExecutionError, InvalidTypeError, UnavailableError, describe_error
from xbackend._plugins.registry import tensor_owner

CALL = "call"


def pickled(name: str, value: object) -> bytes:
    """Pickle `value`, with the code of any function or class that cannot be imported."""
    try:
        import cloudpickle
    except ImportError as error:
        raise UnavailableError(
            "launch needs cloudpickle, from xbackend's `launch` extra: "
            f"pip install cloudpickle ({error})"
        ) from error

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            owner = tensor_owner(type(obj))
            own_way = owner and owner.hooks.xb_reduce_tensor(tensor=obj)
            return own_way or super().reducer_override(obj)

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
        return stream.getvalue()
    except Exception as error:
        raise InvalidTypeError(
            f"launch cannot send {name} to another process: it, or something that it refers to, "
            f"does not pickle ({describe_error(error)}). Create files, locks and the like inside "
            "the function, and return plain data, arrays or tensors."
        ) from error


def send(path: Path, data: bytes) -> None:
    """Write a file that its reader sees whole or not at all."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(data)
    os.replace(draft, path)


def _without_constructor(
    kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


class _Parts:
    """Pickles as an error whose constructor does not take its own `args`, as is common."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_constructor, (type(self._error), self._error.args, vars(self._error))


class Failure(NamedTuple):
    """A rank's error. `data` is empty if the error does not survive pickling."""

    is_echo: bool  # an error of this kind is usually about another rank's
    time: float
    summary: str
    traceback: str
    data: bytes

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Record `error`, which has just been raised."""
        now, data = time.time(), b""
        for form in (error, _Parts(error)) if isinstance(error, Exception) else ():
            with suppress(Exception):
                candidate = pickled("the error", form)
                if str(pickle.loads(candidate)) == str(error):
                    data = candidate
                    break
        text = "".join(traceback.format_exception(error))
        return cls(isinstance(error, ExecutionError), now, describe_error(error), text, data)

    def error(self, who: str) -> BaseException:
        """Return the error to raise in the parent, with the rank's traceback as its cause."""
        error: BaseException = ExecutionError(f"The function failed on {who} with {self.summary}")
        with suppress(Exception):  # its class may be one that only the rank could import
            error = pickle.loads(self.data)
            vars(error).setdefault("__notes__", []).append(f"Raised on {who}.")
        error.__cause__ = ExecutionError(f"On {who}:\n\n{self.traceback}")
        return error
