"""`Loader` beside each framework's DataLoader; the cost of seeding; memory for a long order."""

import importlib
import os
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
from timers import medians, show

import xbackend

SAMPLES = 64 * 150


class Images:
    def __init__(self):
        self.images = np.random.rand(512, 3, 64, 64).astype("float32")

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.images[index % 512], index % 10


def drain(loader):
    for _ in loader:
        pass


def measure(xb):
    framework = importlib.import_module(xb.name)
    native = framework.utils.data.DataLoader if xb.name == "torch" else framework.io.DataLoader
    images = Images()
    for workers in (0, 2):
        options = {"batch_size": 64, "shuffle": True, "num_workers": workers}
        rivals = {
            "Loader, seed_samples=False": xbackend.Loader(
                xb, images, seed_samples=False, **options
            ),
            "DataLoader": native(images, **options),
        }
        times = medians({name: partial(drain, loader) for name, loader in rivals.items()}, 21)
        show(f"an epoch of {SAMPLES} images, {workers} workers, {xb.name}", times, 1e-3, "ms")

    loaders = {
        flag: xbackend.Loader(xb, range(SAMPLES), 64, seed_samples=flag) for flag in (False, True)
    }
    times = medians({flag: partial(drain, loader) for flag, loader in loaders.items()}, 21)
    print(f"seeding, {xb.name}: {(times[True] - times[False]) / SAMPLES * 1e6:.1f} us a sample")

    tracemalloc.start()
    next(iter(xbackend.Loader(xb, range(10_000_000), 64, shuffle=True)))
    print(f"peak memory for 10 million indices: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(xbackend.get(sys.argv[1]))
    else:
        for backend in ("torch", "paddle"):
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, __file__, backend], env=environment, check=True)
