"""The dist group: the primitives under `xb.dist`, `xb.setup` and `xbackend run`."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from xbackend._base.devices import Device
from xbackend.hookspecs._markers import optional, required

__all__ = ["DistHooks", "Launch", "Rendezvous"]


class Rendezvous(NamedTuple):
    """How to join a job.

    Attributes:
        rank: This process's rank.
        world_size: The number of processes, at least 2.
        host: The address of rank 0.
        port: The port of the job's store.
        store_is_running: True if torchrun's agent serves that port. Otherwise it is free for
            rank 0 to bind, and all ranks are known to have arrived.
        device: This process's device.
        timeout: The seconds to wait for peers.
    """

    rank: int
    world_size: int
    host: str
    port: int
    store_is_running: bool
    device: Device
    timeout: float


class Launch(NamedTuple):
    """What the framework's launcher is to start.

    Attributes:
        processes: The number of processes on this node.
        nodes: The number of nodes.
        node_rank: This node's index.
        host: The address of node 0.
        port: A free port on node 0.
        own_host: The address under which the other nodes reach this one.
        log_dir: A folder for the launcher's files, removed afterwards.
    """

    processes: int
    nodes: int
    node_rank: int
    host: str
    port: int
    own_host: str
    log_dir: str


class DistHooks(Protocol):
    """Collectives get non-empty tensors, alike on every rank, once all ranks have arrived."""

    @required
    def xb_join(self, rendezvous: Rendezvous) -> None:
        """Create the default process group. Raise `TimeoutError` if peers stay away."""

    @required
    def xb_leave(self) -> None:
        """Destroy the default process group."""

    @required
    def xb_group_device(self, device: Device) -> Device:
        """Return where tensors must be for a collective, given this process's `device`."""

    @required
    def xb_store_add(self, key: str, amount: int) -> int:
        """Add to a 64-bit counter in the group's store, which starts at 0; return the total."""

    @required
    def xb_all_gather(self, tensor: Any) -> Any:
        """Return every rank's 1-D uint8 tensor, joined in rank order."""

    @required
    def xb_broadcast(self, tensor: Any, src: int) -> Any:
        """Return rank `src`'s uint8 tensor. It may overwrite `tensor`."""

    @required
    def xb_all_reduce(self, tensor: Any, op: str) -> Any:
        """Return the `sum`, `min` or `max` over the ranks as a new tensor without a graph.

        `tensor` is int64, float32 or float64, of any shape and strides, and stays as it is.
        """

    @optional
    def xb_launcher(self, launch: Launch) -> list[str] | None:
        """Return the arguments for `python` that start the launcher; a script's path follows."""
