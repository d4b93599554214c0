"""Python values as bytes for another rank."""

from __future__ import annotations

import io
import pickle
from typing import Any

from xbackend._base.devices import CPU
from xbackend._base.errors import InvalidTypeError, describe_error
from xbackend._plugins import registry
from xbackend._runtime import runtime_named


def _tensor_from(name: str, array: Any, on_cpu: bool) -> Any:
    return runtime_named(name).to_tensor(array, CPU if on_cpu else None)


class _Pickler(pickle.Pickler):
    """Sends tensors as arrays: pickled natively, they would land on the sender's GPU."""

    def reducer_override(self, obj: Any) -> Any:
        owner = registry.tensor_owner(type(obj))
        if owner is None:
            return NotImplemented
        on_cpu = owner.hooks.xb_tensor_info(tensors=[obj])[0].device == CPU
        return _tensor_from, (owner.name, owner.hooks.xb_to_numpy(tensors=[obj])[0], on_cpu)


def pickled(call: str, message: object) -> bytes:
    """Return `message` as bytes for `pickle.loads` on another rank."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=5).dump(message)
    except Exception as error:
        raise InvalidTypeError(
            f"{call} cannot send this value, which does not pickle ({describe_error(error)}). "
            "Send plain data, arrays or tensors."
        ) from error
    return stream.getvalue()
