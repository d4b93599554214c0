"""Optional hooks for checkpoints. Without them, a sharded model is gathered to be saved."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from xbackend.hookspecs._markers import optional

__all__ = ["CheckpointHooks", "TensorShard"]


class TensorShard(NamedTuple):
    """The part of a tensor that this rank holds.

    Attributes:
        local: A plain tensor over that part's memory.
        start: Where it lies in the whole. For a box, this is the index of its first element. For
            a run of the flattened tensor it is one number, and `local` may end in padding.
        ranks: How many ranks the tensor is spread or copied over.
        is_first: False if a lower rank holds the same part.
    """

    local: Any
    start: tuple[int, ...] | int
    ranks: int
    is_first: bool = True


class CheckpointHooks(Protocol):
    """What lets each rank save and restore its own share, and what a state dict forgets."""

    @optional
    def xb_open_shards(self, model: Any, writable: bool) -> AbstractContextManager[Any] | None:
        """Do `xb_unshard` without gathering, or return None if that cannot be done for `model`.

        In the context the layers' tensors have their full shapes, and `xb_shard` describes each
        one that is spread over ranks. If `writable`, what is put into the shards there must last.
        """

    @optional
    def xb_shard(self, tensor: Any, parameter: Any) -> TensorShard | None:
        """Return this rank's part of `tensor`, or None if it has all of it.

        `tensor` is `parameter` itself, or one of an optimizer's moments for it.
        """

    @optional
    def xb_digest(self, tensor: Any) -> str | None:
        """Return a short text that is equal for equal tensors, worked out on their own device.

        Ranks compare their weights by it. With None, the tensor is copied to the host instead.
        """

    @optional
    def xb_state_loaded(self, thing: Any) -> None:
        """Mend what is stale in an object that was restored, such as a model's gradients."""
