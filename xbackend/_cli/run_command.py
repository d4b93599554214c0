"""Start a script in several processes, through the framework's own launcher."""

from __future__ import annotations

import argparse
import os
import socket
import sys
import tempfile
from pathlib import Path

from xbackend._backend import runtime_of
from xbackend._backend.selection import get
from xbackend._base.arguments import whole_number
from xbackend._base.errors import InvalidValueError, NotFoundError, UnsupportedError
from xbackend._cli import rank
from xbackend._cli.supervision import Supervisor
from xbackend._cluster.addresses import LOOPBACK, LOOPBACK_INTERFACE, free_port
from xbackend._cluster.variables import is_loopback, split_address, without_outer_job
from xbackend.hookspecs.dist import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "-n", "--nproc", type=int, default=1, metavar="N", help="processes on this node"
    )
    parser.add_argument("--nodes", type=int, default=1, help="the number of nodes")
    parser.add_argument("--node-rank", type=int, help="this node's index, from 0")
    parser.add_argument("--master", metavar="HOST:PORT", help="node 0's address, and a free port")
    parser.add_argument("script", help="the Python script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(args: argparse.Namespace) -> int:
    """Run the job and return its exit code."""
    processes, nodes = whole_number("-n", args.nproc, 1), whole_number("--nodes", args.nodes, 1)
    if nodes > 1 and (args.master is None or args.node_rank is None):
        raise InvalidValueError("--nodes needs --node-rank and --master HOST:PORT on every node.")
    node_rank = whole_number("--node-rank", args.node_rank or 0, 0, nodes - 1)
    host, port = split_address("--master", args.master) if args.master else (LOOPBACK, free_port())
    if not Path(args.script).exists():
        raise NotFoundError(f"The script {args.script} does not exist.")
    if os.name != "posix":
        raise UnsupportedError("xbackend run needs a POSIX system. Use the framework's launcher.")
    own_host = _address_towards(host, port)
    environment = without_outer_job()  # taken now, since importing a framework changes it
    xb = get()
    runtime_of(xb).require("dist")
    environment["XBACKEND"] = xb.name
    if is_loopback(host):
        environment.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    with tempfile.TemporaryDirectory(prefix="xbackend-") as folder:
        launch = Launch(processes, nodes, node_rank, host, port, own_host, f"{folder}/logs")
        launcher = runtime_of(xb).hooks.xb_launcher(launch=launch)
        if launcher is None:
            raise UnsupportedError(f"The {xb.name} backend has no launcher. Use mpirun or srun.")
        supervisor = Supervisor(
            Path(folder), [sys.executable, "-u", args.script, *args.arguments], environment
        )
        return supervisor.run([sys.executable, *launcher, rank.__file__])


def _address_towards(host: str, port: int) -> str:
    """Return this machine's address on the way to `host`. Nothing is sent."""
    if is_loopback(host):
        return LOOPBACK
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InvalidValueError(f"--master {host} cannot be reached: {error}.") from error
