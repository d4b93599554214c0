"""Saving and restoring a model with AdamW, beside the framework's own save and load.

    python benchmarks/checkpoints.py [GIGABYTES | many ...]

`many` is a model of 10,000 tiny tensors, alone and then with its 20,000 moments.
Ours has checksums; both are synced to the disk. Each restore is timed twice: after its files were
dropped from the page cache, and after they were read into it. Extra memory is the peak resident
size during a call, less the size before it.
"""

import importlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from timers import forget_peak, resident

import xbackend

WIDTH = 2048


def files_at(path):
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def drop_from_cache(path):
    for name in files_at(path):
        with open(name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_cache(path):
    buffer = bytearray(1 << 20)
    for name in files_at(path):
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def rivals(xb, job, folder):
    """Return each call by name, with what to do before it."""
    framework = importlib.import_module(xb.name)
    checkpoints, path = xbackend.Checkpoints(xb, folder / "ours"), str(folder / "native")

    def native_save():
        framework.save({name: thing.state_dict() for name, thing in job.items()}, path)
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def native_restore():
        for name, state in framework.load(path).items():
            (job[name].load_state_dict if xb.name == "torch" else job[name].set_state_dict)(state)

    calls = {
        "Checkpoints.save": (os.sync, lambda: checkpoints.save(1, job)),
        f"{xb.name}.save and fsync": (os.sync, native_save),
    }
    for cache, prepare in (("cold", drop_from_cache), ("warm", read_into_cache)):
        ours, native = (partial(prepare, folder / name) for name in ("ours", "native"))
        calls[f"Checkpoints.restore, {cache}"] = (ours, lambda: checkpoints.restore(job))
        calls[f"{xb.name}.load and loading the state, {cache}"] = (native, native_restore)
    return calls


def measure(xb, gigabytes):
    nn = importlib.import_module(xb.name).nn
    layers = round(gigabytes * 1e9 / (4 * WIDTH * WIDTH))
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    job = {"model": model, "optimizer": xb.train.optimizer(model, "adamw", lr=1e-3)}
    model(xb.to_tensor(np.ones((1, WIDTH), "float32"))).sum().backward()
    xb.train.step(job["optimizer"])
    samples = {}
    for _ in range(5):
        folder = Path(tempfile.mkdtemp())
        for name, (prepare, function) in rivals(xb, job, folder).items():
            prepare()
            forget_peak()
            before, start = resident("VmRSS"), time.perf_counter()
            function()
            samples.setdefault(name, []).append(
                (time.perf_counter() - start, resident("VmHWM") - before)
            )
        shutil.rmtree(folder)
    size = 3 * 4 * WIDTH * WIDTH * layers
    print(f"{xb.name}, a model of {size / 3e9:.2f} GB, {size / 1e9:.2f} GB with its moments")
    for name, pairs in samples.items():
        times, extra = [pair[0] for pair in pairs], max(pair[1] for pair in pairs)
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"  {name:42} {statistics.median(times):6.2f} s ({spread}), {extra / size:.0%} extra")


def measure_many(xb):
    nn = importlib.import_module(xb.name).nn
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5000)))
    job = {"model": model, "optimizer": xb.train.optimizer(model, "adamw", lr=1e-3)}
    model(xb.to_tensor(np.ones((1, 4), "float32"))).sum().backward()
    xb.train.step(job["optimizer"])
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = xbackend.Checkpoints(xb, folder)
        for objects in ({"model": model}, job):
            calls = partial(checkpoints.save, 1, objects), partial(checkpoints.restore, objects)
            save, restore = (
                statistics.median(timeit.repeat(c, "gc.enable()", repeat=3, number=1))
                for c in calls
            )
            print(f"{xb.name}, many, {[*objects]}: save {save:.2f} s, restore {restore:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:2] in (["torch"], ["paddle"]):
        xb, case = xbackend.get(sys.argv[1]), sys.argv[2]
        measure_many(xb) if case == "many" else measure(xb, float(case))
    else:
        for backend in ("torch", "paddle"):
            for case in sys.argv[1:] or ("many", "0.1", "1"):
                subprocess.run([sys.executable, __file__, backend, case], check=True)
