"""Joining the launcher's job."""

from __future__ import annotations

import os

from xbackend._base.devices import Device
from xbackend._base.errors import WaitTimeoutError
from xbackend._cluster.addresses import LOOPBACK_INTERFACE, Address
from xbackend._cluster.launchers import Topology
from xbackend._cluster.variables import is_loopback
from xbackend._plugins.registry import Loaded
from xbackend.hookspecs.dist import Rendezvous


def join(
    backend: Loaded, place: Topology, address: Address, device: Device, timeout: float
) -> None:
    """Create the framework's process group."""
    if is_loopback(address.host) and place.local_world_size == place.world_size:
        # gloo would otherwise use, and need, the address that the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    host, port, _, running = address
    rendezvous = Rendezvous(place.rank, place.world_size, host, port, running, device, timeout)
    try:
        backend.hooks.xb_join(rendezvous=rendezvous)
    except TimeoutError as error:
        raise WaitTimeoutError(
            f"Timed out after {timeout:g} s joining the job at {host}:{port}: a peer never arrived "
            f"({error}). Check that every process calls xb.setup(), or raise its timeout."
        ) from error
