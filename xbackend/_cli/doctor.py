"""Show the backends, which is chosen and why, the devices, the launcher and the plugins."""

from __future__ import annotations

import argparse
import json
import platform
import signal
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xbackend
from xbackend._backend import runtime_of
from xbackend._base.errors import XBackendError, describe_error
from xbackend._plugins.discovery import EXTENSIONS, catalogue, entry_points

_PROBE_SECONDS = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    """Print the findings; the exit code is 1 if a program here could not get going."""
    report = _findings()
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return int(report["chosen"]["name"] is None or "problem" in report["launcher"])


def _findings() -> dict[str, Any]:
    descriptors, broken = catalogue()
    with ThreadPoolExecutor() as pool:  # in child processes, where a crash is only a finding
        chosen, *probes = pool.map(_probe, ["", *descriptors])
    backends = dict(zip(descriptors, probes, strict=True))
    backends.update({name: {"usable": False, "problem": why} for name, why in broken.items()})
    launcher: dict[str, Any]
    try:
        launcher = xbackend.topology()._asdict()
    except XBackendError as error:
        launcher = {"problem": str(error)}
    plugins = {entry.name: "not tried" for entry in entry_points(EXTENSIONS)}
    for probe in (*probes, chosen):
        plugins.update(probe.pop("plugins", {}))
    choice = {"name": chosen.get("name"), "reason": chosen.get("reason") or chosen["problem"]}
    for probe in probes:
        probe.pop("reason", None)
    return {
        "xbackend": xbackend.__version__,
        "python": platform.python_version(),
        "backends": backends,
        "chosen": choice,
        "launcher": launcher,
        "plugins": plugins,
    }


def _probe(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="xbackend-") as folder:
        answer = Path(folder, "answer.json")
        code = (
            f"import sys; del sys.path[0]; from {__name__} import _answer; _answer(*sys.argv[1:])"
        )
        try:
            child = subprocess.run(
                [sys.executable, "-c", code, name, str(answer)],
                capture_output=True,
                stdin=subprocess.DEVNULL,
                timeout=_PROBE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return {"usable": False, "problem": f"Loading it hangs for over {_PROBE_SECONDS} s."}
        if answer.exists():
            return dict(json.loads(answer.read_text()))
    status = child.returncode
    how = f"exit code {status}" if status >= 0 else signal.Signals(-status).name
    last_words = child.stderr.decode(errors="replace").strip()[-300:]
    return {
        "usable": False,
        "problem": f"Loading it crashes the process ({how}). {last_words}".strip(),
    }


def _answer(name: str, path: str) -> None:
    """Load one backend, or the default one, and write down what it says."""
    warnings.simplefilter("ignore")
    found: dict[str, Any]
    try:
        xb = xbackend.get(name or None)
        found = {
            "usable": True,
            "name": xb.name,
            "version": xb.version,
            "reason": xb.reason,
            "capabilities": sorted(xb.capabilities),
            "devices": xb.devices(),
            "plugins": runtime_of(xb).loaded.extensions,
        }
    except Exception as error:
        ours = isinstance(error, XBackendError)
        found = {"usable": False, "problem": str(error) if ours else describe_error(error)}
    Path(path).write_text(json.dumps(found))


def _as_text(report: dict[str, Any]) -> str:
    lines = [f"xbackend {report['xbackend']} on Python {report['python']}", "", "Backends"]
    for name, found in report["backends"].items():
        if found["usable"]:
            lines.append(
                f"  {name} {found['version']}: devices {', '.join(found['devices'])}; "
                f"hooks {', '.join(found['capabilities'])}"
            )
        else:
            lines.append(f"  {name}: unusable. {found['problem']}")
    chosen, launcher = report["chosen"], report["launcher"]
    place = launcher.get(
        "problem"
    ) or "{source}, rank {rank} of {world_size}, local rank {local_rank}".format(**launcher)
    plugins = "; ".join(f"{name} ({state})" for name, state in report["plugins"].items())
    return "\n".join(
        [
            *lines,
            "",
            f"Chosen:   {chosen['name'] or 'none'} ({chosen['reason']})",
            f"Launcher: {place}",
            f"Plugins:  {plugins or 'none'}",
        ]
    )
