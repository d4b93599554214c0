"""Checkpoints of live objects, across ranks and frameworks. `_storage` keeps their files."""

from xbackend._checkpoints.checkpoints import Checkpoints
from xbackend._checkpoints.loads import Restored

__all__ = ["Checkpoints", "Restored"]
