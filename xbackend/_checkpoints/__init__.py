"""Checkpoints of live objects, across ranks and frameworks. `_storage` is the disk below them."""

from xbackend._checkpoints.checkpoints import Checkpoints, Restored

__all__ = ["Checkpoints", "Restored"]
