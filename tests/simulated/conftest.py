"""Gives the selected framework its simulated accelerator, before any test imports it."""

import atexit
import os
import shutil
import tempfile

import simulated_paddle
from programs import selected_backend

if selected_backend() == "paddle":
    _folder = tempfile.mkdtemp(prefix="simdev-")
    atexit.register(shutil.rmtree, _folder, ignore_errors=True)
    os.environ.update(simulated_paddle.variables(_folder))
else:
    import simulated_torch  # noqa: F401

collect_ignore_glob = ["test_torch_*" if selected_backend() == "paddle" else "test_paddle_*"]
