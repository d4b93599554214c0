"""Start a script in several processes, through the framework's own launcher."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from xbackend._backend import runtime_of
from xbackend._backend.selection import get
from xbackend._base.arguments import whole_number
from xbackend._base.errors import NotFoundError, UnsupportedError
from xbackend._cli import rank
from xbackend._cli.supervision import Supervisor
from xbackend._cluster.addresses import LOOPBACK_INTERFACE
from xbackend._cluster.nodes import find_node
from xbackend._cluster.variables import is_loopback, without_outer_job
from xbackend.hookspecs.dist import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "-n", "--nproc", type=int, default=1, metavar="N", help="processes on this node"
    )
    parser.add_argument(
        "--nodes", type=int, help="the number of nodes; by default, srun's tasks or Kubeflow's pods"
    )
    parser.add_argument("--node-rank", type=int, help="this node's index, from 0")
    parser.add_argument("--master", metavar="HOST:PORT", help="node 0's address, and a free port")
    parser.add_argument("script", help="the Python script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(args: argparse.Namespace) -> int:
    """Run the job and return its exit code."""
    processes = whole_number("-n", args.nproc, 1)
    node = find_node(args.nodes, args.node_rank, args.master)
    if not Path(args.script).exists():
        raise NotFoundError(f"The script {args.script} does not exist.")
    if os.name != "posix":
        raise UnsupportedError("xbackend run needs a POSIX system. Use the framework's launcher.")
    environment = without_outer_job()  # taken now, since importing a framework changes it
    xb = get()
    runtime_of(xb).require("dist")
    environment["XBACKEND"] = xb.name
    host, own_host = node.meet()
    if is_loopback(host):
        environment.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    with tempfile.TemporaryDirectory(prefix="xbackend-") as folder:
        launch = Launch(
            processes, node.size, node.rank, host, node.address.port, own_host, f"{folder}/logs"
        )
        launcher = runtime_of(xb).hooks.xb_launcher(launch=launch)
        if launcher is None:
            raise UnsupportedError(f"The {xb.name} backend has no launcher. Use mpirun or srun.")
        supervisor = Supervisor(
            Path(folder), [sys.executable, "-u", args.script, *args.arguments], environment
        )
        return supervisor.run([sys.executable, *launcher, rank.__file__])
