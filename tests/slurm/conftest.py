"""A real SLURM of two nodes, in namespaces that end with the tests. It needs root."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from waits import until
from xbackend.testing._local_jobs import run_together

NAMESPACES = ["--net", "--mount", "--uts", "--pid"]


class Cluster:
    def __init__(self, folder, pid):
        self._folder, self._pid = folder, pid

    def run(self, script, cwd, timeout=240, **variables):
        """Run a shell script on the first node; return its exit code and output."""
        variables["SLURM_CONF"] = str(self._folder / "slurm.conf")
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = ["nsenter", f"--target={self._pid}", *NAMESPACES, f"--wd={cwd}"]
        return run_together([*command, "bash", "-c", script], [variables], timeout)[0]


@pytest.fixture(scope="session")
def cluster():
    assert os.getuid() == 0, "These tests need root, to make namespaces and to run slurmd."
    assert shutil.which("srun"), "These tests need SLURM. .ci/run lists the packages."
    script = Path(__file__).with_name("cluster.sh")
    # Not under pytest's folder, whose path is too long for SLURM's sockets.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        options = [*NAMESPACES, "--fork", "--mount-proc", "--kill-child"]
        with open(folder / "log", "w") as log:
            holder = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "unshare", *options, "bash", script, folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")

        def is_up():
            assert holder.poll() is None, (folder / "log").read_text()
            return (folder / "node2.pid").exists()

        try:
            until(is_up, (folder / "log").read_text)
            cluster = Cluster(folder, int(children.read_text()))
            until(
                lambda: cluster.run("sinfo -h -t idle -o %D", folder).output.strip() == "2",
                (folder / "log").read_text,
            )
            yield cluster
        finally:
            holder.kill()
            holder.wait()
