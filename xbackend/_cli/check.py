"""Run the contract suite on the selected backend."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from xbackend._backend import runtime_of
from xbackend._backend.selection import get
from xbackend._base.errors import UnavailableError, UnsupportedError
from xbackend._plugins.discovery import catalogue
from xbackend._plugins.manager import GROUPS

_SUITE = """\
from xbackend.testing import contract_suite
from {module} import {harness}

globals().update(contract_suite({harness}()))
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "--group", action="append", choices=list(GROUPS), help="check only this hook group"
    )
    parser.add_argument("pytest_arguments", nargs="*", help="more arguments for pytest, after --")


def run(args: argparse.Namespace) -> int:
    """Run pytest in a folder of its own, where no project's configuration interferes."""
    if importlib.util.find_spec("pytest") is None:
        raise UnavailableError("xbackend check needs pytest. Install it with: pip install pytest")
    environment = dict(os.environ)
    xb = get()
    for group in args.group or ():
        runtime_of(xb).require(group)
    harness = catalogue().descriptors[xb.name].harness
    if harness is None:
        raise UnsupportedError(
            f"The {xb.name} backend names no test harness. Set harness= in its descriptor."
        )
    print(f"Checking {xb.name} {xb.version} ({xb.reason})", flush=True)
    paths = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    environment.update(XBACKEND=xb.name, PYTEST_ADDOPTS="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    with tempfile.TemporaryDirectory(prefix="xbackend-") as folder:
        module, _, name = harness.partition(":")
        Path(folder, "test_contract.py").write_text(_SUITE.format(module=module, harness=name))
        Path(folder, "pytest.ini").write_text("[pytest]\n")
        targets = [f"test_contract.py::Test{group.title()}" for group in args.group or ()]
        command = [sys.executable, "-m", "pytest", "-q", *targets, *args.pytest_arguments]
        return abs(subprocess.run(command, cwd=folder, env=environment).returncode)
