"""What the dist hooks need of Paddle's private API."""

from __future__ import annotations

import zlib
from typing import Any

import paddle

_core = paddle.base.core
_FIRST_ID = 1 << 30  # far above the ids that Paddle counts out

SUM = _core.ReduceOp.SUM
Group = paddle.distributed.communication.group.Group


def has_gloo() -> bool:
    """Tell whether this build of Paddle has gloo."""
    return hasattr(_core, "ProcessGroupGloo")


def gloo_twin(group: Any, name: str) -> Any:
    """Connect a group's ranks over gloo. Unlike `new_group`, it involves no other rank."""
    identity = _FIRST_ID + zlib.crc32(name.encode()) % _FIRST_ID
    store = _core.create_or_get_global_tcp_store()
    return _core.ProcessGroupGloo.create(store, group.rank, group.nranks, identity)


def revive_group() -> bool:
    """Bring back a destroyed default group, which `init_parallel_env` returns but leaves dead."""
    collective = paddle.distributed.collective
    group = collective._get_group_map_by_name().get(collective._default_group_name)
    if group is not None:
        paddle.distributed.communication.group._add_new_group(group)
    return group is not None
