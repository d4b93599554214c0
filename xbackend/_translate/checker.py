"""The check in a process of its own, so that the two frameworks never meet."""

from __future__ import annotations

import ctypes
import dataclasses
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

from xbackend._base.errors import ExecutionError
from xbackend._runtime.runtime import runtime_named
from xbackend._translate.answers import Answers
from xbackend._translate.folder import ANSWERS
from xbackend._translate.verdicts import Verdict, judge

_VERDICT = "verdict.json"
_PROGRAM = f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"


def check_in_child(target: str, folder: Path, answers: Answers) -> Verdict:
    """Hold the source in `folder` to `answers`, on the backend `target`."""
    (folder / ANSWERS).write_bytes(answers.encode())
    _return_free_memory()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM, target, str(folder)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if not (folder / _VERDICT).exists():
        raise ExecutionError(
            f"The process that checks the translation on {target} ended with code "
            f"{done.returncode}, so nothing was written. Its last output was:\n"
            + done.stdout.decode(errors="replace")[-3000:]
        )
    verdict = Verdict(**json.loads((folder / _VERDICT).read_bytes()))
    (folder / _VERDICT).unlink()
    return verdict


def _return_free_memory() -> None:
    """glibc keeps the memory that the gradients took, and the child needs as much."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def serve(target: str, directory: str) -> None:
    """Be the child."""
    folder = Path(directory)
    verdict = judge(runtime_named(target), folder, Answers.decode((folder / ANSWERS).read_bytes()))
    (folder / _VERDICT).write_text(json.dumps(dataclasses.asdict(verdict)))
