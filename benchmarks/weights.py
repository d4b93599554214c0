"""Load torch weights into a Paddle model: time and extra memory, against the usual recipe.

    python benchmarks/weights.py [--gigabytes 1] [--repeats 3]

Each load runs in a new process, from a file in the page cache. Extra memory is the peak resident
size during the load, less the size before it; it is read from /proc, so this needs Linux.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timers import forget_peak, resident

import xbackend

WIDTH = 4096
METHODS = {
    "torch.load, transpose, set_state_dict": "model.pt",
    "the same, with mmap=True": "model.pt",
    "load_weights from .pt": "model.pt",
    "load_weights from .safetensors": "model.safetensors",
}


def write_files(folder, layers):
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    torch.save(model.state_dict(), folder / "model.pt")
    xbackend.save_weights(model, folder / "model.safetensors")


def usual_recipe(model, path, mmap):
    import torch

    state = torch.load(path, mmap=mmap)
    model.set_state_dict(
        {name: (t.T.contiguous() if t.ndim == 2 else t).numpy() for name, t in state.items()}
    )


def measure(method, folder, layers):
    import torch  # noqa: I001 - before Paddle, whose import would hold torch to one thread
    import paddle

    ones = paddle.nn.initializer.Constant(1.0)
    model = paddle.nn.Sequential(*(paddle.nn.Linear(WIDTH, WIDTH, ones) for _ in range(layers)))
    xbackend.get("paddle")
    load_weights = xbackend.load_weights
    path = folder / METHODS[method]
    forget_peak()
    before, start = resident("VmRSS"), time.perf_counter()
    if method.startswith("load_weights"):
        load_weights(model, path)
    else:
        usual_recipe(model, path, mmap="mmap" in method)
    seconds, extra = time.perf_counter() - start, resident("VmHWM") - before
    expected = torch.load(folder / "model.pt", mmap=True)[f"{layers - 1}.weight"]
    assert (model[layers - 1].weight.numpy() == expected.numpy().T).all()
    print(json.dumps([seconds, extra]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    layers = max(1, round(args.gigabytes * 1e9 / (4 * WIDTH**2)))
    if args.child:
        measure(args.child[0], Path(args.child[1]), layers)
        return

    size = layers * 4 * WIDTH * (WIDTH + 1)
    results = {method: [] for method in METHODS}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), layers)
        for _ in range(args.repeats):
            for method, runs in results.items():
                command = [sys.executable, *sys.argv, "--child", method, folder]
                child = subprocess.run(command, capture_output=True, text=True, check=False)
                if child.returncode:
                    sys.exit(child.stderr)
                runs.append(json.loads(child.stdout.splitlines()[-1]))
    print(f"{layers} Linear({WIDTH}, {WIDTH}), {size / 1e9:.2f} GB; median of {args.repeats}")
    for method, runs in results.items():
        seconds, extra = map(statistics.median, zip(*runs, strict=True))
        print(f"{method:40}{seconds:6.2f} s {extra / 1e6:6.0f} MB extra ({extra / size:.0%})")


if __name__ == "__main__":
    main()
