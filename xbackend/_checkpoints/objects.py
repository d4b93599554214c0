"""The named objects of a save or a restore, sorted by kind."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._checkpoints.shards import OpenModel
from xbackend._checkpoints.stateful import setter_of
from xbackend._checkpoints.values import Detached, detach, path_of
from xbackend._plugins import registry
from xbackend._train.average import Average
from xbackend._weights.live import model_backend

RESERVED = "xbackend."
EXTRA, RNG = f"{RESERVED}extra", f"{RESERVED}rng"


class Objects:
    """Checks the objects. They are in name order, which is the same on every rank."""

    def __init__(self, xb: Backend, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise InvalidTypeError(
                'objects must map names to objects, such as {"model": model, "optimizer": opt}.'
            )
        self._xb = xb
        self.averages = {name for name, thing in objects.items() if isinstance(thing, Average)}
        self.things = {
            name: objects[name].model if name in self.averages else objects[name]
            for name in sorted(objects)
        }
        self.kinds = {name: self._kind(name, thing) for name, thing in self.things.items()}

    def _kind(self, name: str, thing: Any) -> str:
        xb = self._xb
        if name.startswith(RESERVED):
            raise InvalidValueError(
                f"Names that begin with {RESERVED!r} are taken. Rename {name!r}."
            )
        if (maker := registry.maker_of(type(xb.unwrap(thing)))) not in (None, xb.name):
            raise InvalidTypeError(
                f"{path_of(name)} belongs to {maker}, and these checkpoints to {xb.name}. "
                "Give it a Checkpoints of its own backend."
            )
        if model_backend(thing) is not None:
            return "model"
        if "train" in xb.capabilities and runtime_of(xb).hooks.xb_is_optimizer(candidate=thing):
            return "optimizer"
        setter_of(thing, path_of(name))
        return "state"

    def of_kind(self, kind: str) -> dict[str, Any]:
        """Return the objects of one kind."""
        return {name: thing for name, thing in self.things.items() if self.kinds[name] == kind}

    def open_models(self, stack: ExitStack, *, writable: bool = False) -> dict[str, OpenModel]:
        """Open each model until `stack` closes. Collective if one is sharded."""
        return {
            name: OpenModel(self._xb, model, stack, writable=writable)
            for name, model in self.of_kind("model").items()
        }

    def states(self) -> dict[str, Detached]:
        """Return this rank's state of each other object."""
        return {
            name: detach(self._xb, thing.state_dict(), f"{path_of(name)}.state_dict()")
            for name, thing in self.of_kind("state").items()
        }
