"""Joining the launcher's job."""

from __future__ import annotations

import os

from xbackend._base.addresses import LOOPBACK_INTERFACE, Address, free_port, master_address
from xbackend._base.devices import Device
from xbackend._base.errors import WaitTimeoutError
from xbackend._base.launchers import Topology, is_loopback
from xbackend._base.roll_call import roll_call
from xbackend._front import registry
from xbackend._front.registry import Loaded
from xbackend.hookspecs.dist import Rendezvous


def first_address(backend: Loaded, place: Topology, timeout: float) -> Address:
    """Return where the job's store is to be, once all ranks are ready for it."""
    from xbackend._front.backend import backend_named

    address = master_address(place)
    for other in registry.imported_besides(backend.name):
        if "dist" in other.capabilities and other.hooks.xb_process_group() is not None:
            # The other framework's store has the launcher's port.
            port = backend_named(other.name).dist.broadcast(free_port())
            return address._replace(port=port, store_is_running=False)
    if not address.store_is_running:
        roll_call(address, place.rank, place.world_size, timeout)
    return address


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
