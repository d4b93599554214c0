"""Small checkpoints whose contents follow from one number. As a script, it saves until killed."""

import sys
import warnings

import numpy as np

from xbackend._storage import CheckpointDirectory, Entry, SavePlan


def plan(mark, size=64):
    arrays = {f"w{index}": np.full(size, mark + index, np.int32) for index in range(3)}
    entries = {"model": Entry("model", arrays), "extra": Entry("extra", state={"mark": mark})}
    return SavePlan(entries, shard_bytes=8 * size)


def save(store, step, mark=None):
    return store.save(step, plan(step if mark is None else mark), backend="none", world_size=1)


def mark_of(checkpoint):
    """The number that the checkpoint was made from, once all its parts agree on it."""
    mark = checkpoint.state("extra")["mark"]
    found = {key: set(array.read().tolist()) for key, array in checkpoint.arrays("model").items()}
    assert found == {f"w{index}": {mark + index} for index in range(3)}
    return mark


def step_of(mark):
    """Forwards, forwards, the same again, forwards, back: every kind of save."""
    return 3 * (mark // 5) + (1, 2, 2, 4, 3)[mark % 5]


def save_from(directory, first, count):
    warnings.filterwarnings("ignore", "Step .* was saved below")
    store = CheckpointDirectory(directory, keep=2)
    for mark in range(first, first + count):
        store.save(step_of(mark), plan(mark, 4096), backend="none", world_size=1)
        print(mark, flush=True)


if __name__ == "__main__":
    save_from(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
