"""The cost of Run.log, Run.should_stop, a resume and the Monitor.

    python benchmarks/run_log.py [--seconds 20] [--lines 1000000]

It uses the backend that xbackend.get() chooses, and needs the `monitor` extra. The peer of
`log` is the line that it replaces: json.dumps, write and flush. A resume continues a file
in which ten keys have lines of their own, and repeats its last 100 steps.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import xbackend
from xbackend.monitor import Monitor

CALLS = 2000
ROUNDS = 15


def microseconds(calls):
    """The median time of each call, over rounds that take turns."""
    times = {name: [] for name in calls}
    for round_ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for step in range(round_ * CALLS, (round_ + 1) * CALLS):
                call(step)
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(found) for name, found in times.items()}


def resume_seconds(xb, lines):
    """The seconds to open a run of so many lines, to log each key once, and to close it."""
    keys, steps = [f"metric_{index}" for index in range(10)], lines // 10
    with tempfile.TemporaryDirectory() as folder:
        with xbackend.Run(xb, folder) as run:
            for step in range(steps):
                for key in keys:
                    run.log(step, {key: random.random()})
        marks = [time.perf_counter()]
        with xbackend.Run(xb, folder) as run:
            marks.append(time.perf_counter())
            for key in keys:
                run.log(max(steps - 100, 0), {key: 0.5})
            marks.append(time.perf_counter())
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def percent_of_a_core(seconds):
    start = time.process_time()
    time.sleep(seconds)
    return 100 * (time.process_time() - start) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=20, help="how long to watch the monitor")
    parser.add_argument("--lines", type=int, default=10**6, help="the length of the resumed run")
    args = parser.parse_args()
    seconds = args.seconds
    xb = xbackend.get()
    rng = random.Random(0)
    values = {f"metric_{index}": rng.random() for index in range(10)}
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder, "by_hand.jsonl"), "a") as file,
        xbackend.Run(xb, Path(folder, "run")) as run,
    ):

        def by_hand(step):
            file.write(json.dumps({"step": step, "timestamp": time.time(), **values}) + "\n")
            file.flush()

        times = microseconds(
            {
                "Run.log, 10 floats (goal: under 50)": lambda step: run.log(step, values),
                "json.dumps, write and flush": by_hand,
                "Run.should_stop, one process": lambda step: run.should_stop(),
            }
        )
    for name, found in times.items():
        print(f"{name:40}{found:8.1f} us")
    parts = ("entering", "the first log of 10 keys", "leaving")
    for part, found in zip(parts, resume_seconds(xb, args.lines), strict=True):
        print(f"{'Resume: ' + part:40}{found:8.3f} s")
    print(f"{'idle process':40}{percent_of_a_core(seconds):8.3f} % of a core")
    with warnings.catch_warnings(record=True), Monitor() as monitor:
        load = percent_of_a_core(seconds)
        gpus = sum(key.endswith("memory_bytes") for key in monitor.read())
    print(f"{f'Monitor, {gpus} GPUs (goal: under 1)':40}{load:8.3f} % of a core")


if __name__ == "__main__":
    main()
