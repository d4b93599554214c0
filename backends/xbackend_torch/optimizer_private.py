"""What reading an optimizer's state needs of torch's private API."""

from __future__ import annotations

from typing import Any


def sparse_parts(tensor: Any) -> tuple[Any, Any, bool]:
    """Return a sparse tensor as it lies. Coalescing it would change the order of later sums."""
    return tensor._indices(), tensor._values(), tensor.is_coalesced()
