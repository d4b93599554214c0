"""What the dist hooks need of torch's private API."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch


def default_store() -> Any:
    """Return the store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def set_timeout(gloo: Any, timeout: timedelta) -> None:
    """Change how long the collectives of a gloo group wait."""
    gloo._set_default_timeout(timeout)
