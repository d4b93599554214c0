"""Builds Paddle's simulated accelerator. Paddle finds it through variables, when it is imported."""

import importlib.util
import subprocess
from pathlib import Path


def variables(folder, count=3):
    """Compile the device into `folder`, and return the variables that give `count` of them."""
    plugins, messages = Path(folder, "plugins"), Path(folder, "messages")
    plugins.mkdir()
    messages.mkdir()
    headers = Path(importlib.util.find_spec("paddle").origin).with_name("include")
    source = Path(__file__).with_suffix(".cc")
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{headers}"]
    subprocess.run(["g++", *options, source, "-o", plugins / "libsimdev.so"], check=True)
    return {
        "CUSTOM_DEVICE_ROOT": str(plugins),
        "SIMDEV_DIR": str(messages),
        "SIMDEV_COUNT": str(count),
        "FLAGS_use_stride_kernel": "0",  # strided views would need a kernel that copies them
    }
