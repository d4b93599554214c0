"""What the dist hooks need of torch's private API."""

from __future__ import annotations

from typing import Any

import torch


def default_store() -> Any:
    """Return the store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()
