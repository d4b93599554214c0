"""Measuring fairly on a noisy machine: rivals take turns, many times, and medians count."""

import re
import statistics
import time
from pathlib import Path


def medians(rivals, rounds=41, seconds=0.02):
    """Return each function's median time per call. Every round runs all of them, in a new order."""
    counts, samples = {}, {name: [] for name in rivals}
    for name, function in rivals.items():
        function()
        start = time.perf_counter()
        function()
        counts[name] = max(1, int(seconds / (time.perf_counter() - start)))
    names = list(rivals)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            function, calls = rivals[name], range(counts[name])
            start = time.perf_counter()
            for _ in calls:
                function()
            samples[name].append((time.perf_counter() - start) / len(calls))
    return {name: statistics.median(values) for name, values in samples.items()}


def show(title, times, unit=1e-6, label="us"):
    """Print times, and each one's ratio to the first."""
    print(title)
    for name, value in times.items():
        print(
            f"  {name:44} {value / unit:10.2f} {label}  {value / next(iter(times.values())):7.3f}x"
        )


def resident(field):
    """Return this process's resident size in bytes: now (`VmRSS`) or at its peak (`VmHWM`)."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")
