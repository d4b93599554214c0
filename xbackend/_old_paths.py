"""The private paths that earlier releases wrote into pickles, and where those things are now.

A pickle names a class or a function by the module that defined it. Importing xbackend leaves a
stand-in for each module that is gone, and the stand-in imports nothing until a pickle asks.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# {old module: {old name: "module now" or "module now:name now"}}, all inside xbackend.
MOVED: dict[str, dict[str, str]] = {
    "_base.launchers": dict.fromkeys(["Topology", "topology"], "_cluster.launchers"),
    "_data.repeating": {"repeat": "_data"},
    "_data.sampling": {"SampledEpoch": "_data.samplers"},
    "_data.sharding": dict.fromkeys(["Shard", "shard"], "_data.shards"),
    "_front.backend": dict.fromkeys(["Backend", "backend_named"], "_backend"),
    "_front.identity": {"WorkerInfo": "_runtime.identity"},
    "_front.selection": dict.fromkeys(["available", "get"], "_backend.selection"),
    "_front.train": {"_RefusedDtypeError": "_base.errors:UnsupportedError"},
    "_retrying": {"retry": "_retry"},
    "_run.encoding": {"to_json": "_run"},
    "_store.faults": dict.fromkeys(
        ["CorruptCheckpointError", "RefusedCheckpointError"], "_storage.faults"
    ),
    "_store.store": {"Store": "_storage.directory:CheckpointDirectory"},
    "_weights.comparing": dict.fromkeys(["Comparison", "_Row", "compare"], "_trace.comparison"),
    "_weights.loading": {"load_weights": "_weights"},
    "_weights.saving": {"save_weights": "_weights"},
    "_weights.tracing": dict.fromkeys(["Trace", "trace"], "_trace"),
    "testing._resuming": {"check_resume": "testing"},
}
_GONE_PACKAGES = ("_front", "_store")


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home = MOVED.get(self.__name__.removeprefix("xbackend."), {}).get(name)
        if home is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = home.partition(":")
        return getattr(importlib.import_module(f"xbackend.{module}"), new_name or name)


def register() -> None:
    """Make the old modules importable."""
    for old in (*_GONE_PACKAGES, *MOVED):
        sys.modules.setdefault(f"xbackend.{old}", _StandIn(f"xbackend.{old}"))
