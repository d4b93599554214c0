"""Where the ranks of a job meet, worked out from the launcher's variables."""

from __future__ import annotations

import re
import socket
import sys
from collections.abc import Mapping
from typing import NamedTuple

from xbackend._base.errors import InvalidValueError
from xbackend._base.seeds import derive_seed
from xbackend._cluster.launchers import Topology, Variables

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_DERIVED_PORTS = range(20000, 29000)  # below both torch's default and Linux's ephemeral ports
_JOB_NAMES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "mpich": ("PMI_JOBID", "PMI_KVSNAME", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    "mvapich": ("MPIRUN_ID",),
    "jsrun": ("LSB_JOBID", "PMIX_NAMESPACE"),
}


class Address(NamedTuple):
    """Rank 0's host and port, a name for the job, and whether torchrun's agent serves the port."""

    host: str
    port: int
    job: str
    store_is_running: bool


def master_address(place: Topology, environ: Mapping[str, str] | None = None) -> Address:
    """Return where the job meets, or say which variable is needed."""
    env = Variables(environ)
    job = "/".join(filter(None, map(env.text, _JOB_NAMES.get(place.source, ()))))
    paddle = env.first("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")
    if paddle and (place.source == "paddle" or not env.first("MASTER_ADDR", "MASTER_PORT")):
        host, port = split_address(paddle, (env.text(paddle) or "").split(",")[0])
        return Address(host, port, job, False)
    if (given := env.number("MASTER_PORT")) is not None:
        port = _checked_port("MASTER_PORT", given)
    elif job:
        port = _DERIVED_PORTS[derive_seed(job) % len(_DERIVED_PORTS)]
    else:
        raise _missing(place, "MASTER_PORT", "a free port on rank 0's host")
    agent = place.source == "torchrun" and env.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Address(_master_host(env, place), port, job, agent)


def _master_host(env: Variables, place: Topology) -> str:
    if host := env.text("MASTER_ADDR"):
        return host
    if place.local_world_size == place.world_size:
        return LOOPBACK
    nodes = env.text("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if nodes and place.source != "env":
        return first_host(nodes)
    raise _missing(place, "MASTER_ADDR", "rank 0's host (127.0.0.1 on one machine)")


def _missing(place: Topology, name: str, meaning: str) -> InvalidValueError:
    return InvalidValueError(
        f"This is rank {place.rank} of {place.world_size} ({place.source}), but {name} is not "
        f"set. Set it to {meaning}, the same for every rank."
    )


def first_host(nodes: str) -> str:
    """Return the first host of a SLURM node list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def split_address(name: str, text: str) -> tuple[str, int]:
    """Split `host:port`."""
    host, _, port = text.rpartition(":")
    if not host or not port.isdigit():
        raise InvalidValueError(f"{name}={text!r} must be written host:port.")
    return host.strip("[]"), _checked_port(name, int(port))


def _checked_port(name: str, port: int) -> int:
    if not 0 < port < 65536:
        raise InvalidValueError(f"The port in {name} must be from 1 to 65535, not {port}.")
    return port


def free_port() -> int:
    """Return a port that is free at this moment."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])
