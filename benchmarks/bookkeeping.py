"""What a step pays for `Run.should_stop` and `Metrics.compute`, beside one native all-reduce."""

import importlib
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from timers import show

import xbackend

AVERAGES = {"first decile": lambda x: np.percentile(x, 10), "median": np.median, "mean": np.mean}


def take_turns(rivals, rounds=41, calls=10, clock=time.perf_counter):
    """Time every call. The counts are fixed, since every rank must make the same calls."""
    samples = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, function in rivals.items():
            function()  # brings the ranks into step
            for _ in range(calls):
                start = clock()
                function()
                samples[name].append(clock() - start)
    return samples


def filled_metrics(xb, count):
    metrics = xbackend.Metrics(xb)
    metrics.update({f"value{index}": xb.to_tensor(float(index)) for index in range(count)})
    return metrics


def on_two_ranks(xb, folder):
    xb.setup("cpu")
    native, zero = importlib.import_module(f"{xb.name}.distributed"), xb.to_tensor([0.0])
    with xbackend.Run(xb, f"{folder}/run") as run:
        rivals = {
            "native all_reduce of one number": lambda: native.all_reduce(zero),
            "Run.should_stop": run.should_stop,
            "Metrics.compute, 3 tensors": filled_metrics(xb, 3).compute,
            "Metrics.compute, 20 tensors": filled_metrics(xb, 20).compute,
        }
        if xb.name == "torch":
            from accelerate import Accelerator

            accelerator = Accelerator(cpu=True)
            rivals["accelerate's check_trigger"] = accelerator.check_trigger
            rivals["accelerate's reduce, 3 tensors"] = lambda: accelerator.reduce([zero] * 3)
        samples = take_turns(rivals)
    if xb.is_main:
        # gloo stalls for milliseconds when its threads share a core, so no one figure tells all.
        for title, average in AVERAGES.items():
            times = {name: average(values) for name, values in samples.items()}
            show(f"2 ranks, {xb.name}, {title}", times)


def on_fake_groups(xb):
    """torch's fake group has any size and no peers, which leaves just this rank's own work."""
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    times = {}
    for size in (8, 1024) * 3:
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        with tempfile.TemporaryDirectory() as folder, xbackend.Run(xb, f"{folder}/run") as run:
            rivals = {"should_stop": run.should_stop, "compute": filled_metrics(xb, 3).compute}
            for name, values in take_turns(rivals, 20, clock=time.process_time).items():
                times.setdefault(name, {}).setdefault(f"{size} ranks", []).extend(values)
        xb.dist.shutdown()
    for name, sizes in times.items():
        show(f"CPU time of {name}, fake group", {k: np.median(v) for k, v in sizes.items()})


def main():
    if len(sys.argv) > 1:
        on_two_ranks(xbackend.get(), sys.argv[1])
        return
    for backend in ("torch", "paddle"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "xbackend", "run", "-n", "2", __file__, folder]
            variables = {**os.environ, "XBACKEND": backend, "OMP_NUM_THREADS": "1"}
            subprocess.run(command, env=variables, check=True)
    on_fake_groups(xbackend.get("torch"))


if __name__ == "__main__":
    main()
