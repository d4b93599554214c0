"""Stop a job on torch with 2 processes, resume it on Paddle with 3, and draw the loss.

    python examples/handover.py [--first paddle] [--png handover.png]

Each process loads one framework only. The exit code is 1 if the curves differ by more than 1e-4.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

TRAIN = Path(__file__).parent / "digits" / "train.py"
STEPS, STOP_AT, TOLERANCE = 100, 40, 1e-4  # an epoch has 24 steps, so the stop is inside one


def train(backend, processes, out, *options):
    """Run the digits example, and return the loss of each step that `out` has seen."""
    command = [sys.executable, "-m", "xbackend", "run", "-n", str(processes), str(TRAIN)]
    command += ["--out", str(out), "--steps", str(STEPS), *options]
    if subprocess.run(command, env={**os.environ, "XBACKEND": backend}).returncode:
        sys.exit(f"The job on {backend} failed.")
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def draw(path, whole, handed_over, gaps, first, second):
    steps = range(1, STEPS + 1)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    top.plot(steps, whole, color="0.8", linewidth=5, label=f"uninterrupted: {first}, 2 processes")
    for part, color, label in (
        (slice(STOP_AT), "tab:red", f"{first}, 2 processes, stopped"),
        (slice(STOP_AT, None), "tab:blue", f"resumed on {second}, 3 processes"),
    ):
        top.plot(steps[part], handed_over[part], color=color, linewidth=1.2, label=label)
        bottom.plot(steps[part], gaps[part], color=color, linewidth=1.2)
    top.set(ylabel="training loss", title="One job, two frameworks")
    top.legend(frameon=False)
    bottom.set(xlabel="step", ylabel="difference")
    for axes in (top, bottom):
        axes.axvline(STOP_AT + 0.5, color="0.4", linestyle=":", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", choices=["torch", "paddle"], default="torch")
    parser.add_argument("--png", default="handover.png")
    args = parser.parse_args()
    first, second = args.first, "paddle" if args.first == "torch" else "torch"

    with tempfile.TemporaryDirectory() as folder:
        whole = train(first, 2, Path(folder, "whole"))
        train(first, 2, Path(folder, "handover"), "--stop-at", str(STOP_AT))
        handed_over = train(second, 3, Path(folder, "handover"))
    gaps = [abs(a - b) for a, b in zip(whole, handed_over, strict=True)]
    draw(args.png, whole, handed_over, gaps, first, second)
    print(f"Largest difference in loss over {STEPS} steps: {max(gaps):.1e}. Drawn in {args.png}.")
    return int(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
