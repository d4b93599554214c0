"""A job that saves and is ended in some way. As a script on any number of ranks: WAY DIRECTORY."""

import importlib
import itertools
import json
import os
import signal
import sys
import time

import numpy as np

import xbackend
from xbackend._storage.drafts import LocalDraft


class Own:
    """A state that differs between the ranks, and follows from the step."""

    def __init__(self, mark):
        self.marks = np.full(1000, mark)

    def state_dict(self):
        return self.marks

    def load_state_dict(self, marks):
        self.marks = marks


def fill(model, value):
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    arrays = {key: np.full(shape, value, "f") for key, shape in shapes.items()}
    xbackend.load_weights(model, arrays, layout="torch")


def save_for_ever(xb, checkpoints, objects):
    """Check what the last job left; then save, in the background at odd steps."""
    restored = checkpoints.restore(objects)
    if restored:
        values = xb.to_numpy(dict(objects["model"].state_dict())).values()
        assert {value for array in values for value in np.unique(array)} == {restored.step}
        assert set(objects["own"].marks) == {restored.step + xb.rank}
    print("restored", restored and restored.step, flush=True)
    for step in itertools.count(restored.step + 1 if restored else 0):
        fill(objects["model"], step)
        objects["own"].marks[:] = step + xb.rank
        checkpoints.save(step, objects, wait=step % 2 == 0)
        if step % 2 == 0:
            print("saved", step, flush=True)


def main(way, directory):
    xb = xbackend.get()
    xb.setup("cpu", seed=0, timeout=10 if way == "stop" else 200)
    nn = importlib.import_module(xb.name).nn
    objects = {"model": nn.Sequential(*(nn.Linear(200, 200) for _ in range(4))), "own": Own(0)}
    options = json.loads(os.environ.get("STORAGE_OPTIONS", "null"))
    checkpoints = xbackend.Checkpoints(xb, directory, keep=2, storage_options=options)
    if way == "for ever":
        save_for_ever(xb, checkpoints, objects)
    write, is_last = LocalDraft.write, xb.rank == xb.world_size - 1

    def slow(draft, files):
        time.sleep(1)
        if way == "fail":
            raise OSError("the disk is full")
        if way in ("die", "stop"):
            signal.raise_signal(signal.SIGKILL if way == "die" else signal.SIGSTOP)
        return write(draft, files)

    LocalDraft.write = slow if is_last else write
    checkpoints.save(1, objects, wait=way == "stop")
    if way == "sigterm":
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
