"""`move`, `unwrap` and start-up, beside accelerate and optree."""

import subprocess
import sys
from functools import partial

import numpy as np
import optree
import torch
from accelerate.utils import extract_model_from_parallel, send_to_device
from timers import medians, show

import xbackend

CPU = torch.device("cpu")


def batches(xb, scale=1):
    def tensor():
        return xb.to_tensor(np.ones((4, 4), "float32"))

    return {
        "a dict of 4 tensors": {str(key): tensor() for key in range(4 * scale)},
        "a detection batch": [
            {"boxes": tensor(), "labels": tensor(), "id": index, "scale": 0.5}
            for index in range(32 * scale)
        ],
        "a tensor beside strings": {
            "x": tensor(),
            "words": [[f"word{index}" for index in range(64)] for _ in range(32 * scale)],
        },
    }


def moved(leaf):
    return leaf.to(CPU) if isinstance(leaf, torch.Tensor) else leaf


def main():
    on_torch, on_paddle = xbackend.get("torch"), xbackend.get("paddle")
    for xb in (on_torch, on_paddle):
        xb.setup("cpu")
    for name, batch in batches(on_torch).items():
        rivals = {
            "xbackend on torch": partial(on_torch.move, batch),
            "optree.tree_map": partial(optree.tree_map, moved, batch),
            "accelerate send_to_device": partial(send_to_device, batch, CPU),
            "xbackend on Paddle": partial(on_paddle.move, batches(on_paddle)[name]),
            "xbackend on torch, ten times the size": partial(
                on_torch.move, batches(on_torch, 10)[name]
            ),
        }
        show(f"move: {name}", medians(rivals))

    model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
    rivals = {"xbackend": on_torch.unwrap, "accelerate": extract_model_from_parallel}
    show("unwrap", medians({name: partial(unwrap, model) for name, unwrap in rivals.items()}))

    for name in ("torch", "paddle"):
        sources = (f"import {name}", f"import xbackend; xbackend.get({name!r})")
        start = partial(subprocess.run, check=True, capture_output=True)
        rivals = {source: partial(start, [sys.executable, "-c", source]) for source in sources}
        show("a new process", medians(rivals, rounds=15), 1e-3, "ms")


if __name__ == "__main__":
    main()
