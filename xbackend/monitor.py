"""Watch the machine: its load, a GPU that is still in use, a block that is slow.

Every call here is local. `Monitor` and `wait_for_gpu` need the `monitor` extra.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from xbackend._base.arguments import real_number, whole_number
from xbackend._base.errors import (
    ExecutionError,
    InvalidValueError,
    UnavailableError,
    UnsupportedError,
    WaitTimeoutError,
)
from xbackend._nvml import Gpu, find_gpu, visible_gpus

__all__ = ["Monitor", "wait_for_gpu", "warn_if_slow"]

_POLL_SECONDS = 0.25


class Monitor:
    """A context manager that samples CPU, RAM and each visible GPU in a background thread. Local.

    It keeps one sum per figure, so its memory does not grow. With no GPU, or without
    nvidia-ml-py, it warns on entry and samples the rest.

    Args:
        interval: The seconds between samples.

    Raises:
        ImportError: psutil is not installed.

    Example:
        >>> with xbackend.monitor.Monitor(interval=0.1) as monitor:
        ...     0 < monitor.read()["ram_percent"] <= 100
        True
    """

    def __init__(self, interval: float = 1.0) -> None:
        self._interval = real_number("interval", interval, above=0)
        try:
            import psutil
        except ImportError as error:
            raise UnavailableError(
                "Monitor needs psutil, from xbackend's `monitor` extra: "
                "pip install psutil nvidia-ml-py"
            ) from error
        self._psutil: Any = psutil
        self._lock = threading.Lock()
        self._sums: dict[str, tuple[float, int]] = {}
        self._gpus: list[Gpu] = []
        self._running: ExitStack | None = None
        self._ticks: tuple[float, float] | None = None
        self._cpu = 0.0

    def __enter__(self) -> Monitor:
        if self._running is not None:
            raise ExecutionError("This Monitor is running already; enter it once at a time.")
        with ExitStack() as stack:
            try:
                self._gpus = stack.enter_context(visible_gpus())
            except (UnavailableError, UnsupportedError) as error:
                self._gpus = []
                message = f"Monitor reports CPU and RAM only. {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._process = self._psutil.Process()
            self._ticks, self._sums = self._cpu_ticks(), {}
            stop = threading.Event()
            thread = threading.Thread(
                target=self._watch, args=(stop,), name="xbackend-monitor", daemon=True
            )
            thread.start()
            stack.callback(self._sample)
            stack.callback(thread.join)
            stack.callback(stop.set)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def read(self) -> dict[str, float]:
        """Return the means of the samples since the last read. Local.

        If there was none, one is taken now. After the `with` block, what is left is returned once.

        Returns:
            "cpu_percent" (of all cores), "ram_percent" and "ram_bytes" for the machine;
            "process_ram_bytes"; and for each visible GPU "gpu0_load_percent",
            "gpu0_memory_percent" and "gpu0_memory_bytes", if its driver gives them.

        Example:
            >>> with xbackend.monitor.Monitor() as monitor:
            ...     monitor.read()["process_ram_bytes"] > 0
            True
        """
        if self._ticks is None:
            raise ExecutionError("Start the Monitor before you read it: `with Monitor() as m:`.")
        if self._running is not None and not self._sums:
            self._sample()
        with self._lock:
            sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(self._interval):
            self._sample()

    def _sample(self) -> None:
        memory = self._psutil.virtual_memory()
        sample = {
            "ram_percent": memory.percent,
            "ram_bytes": memory.total - memory.available,
            "process_ram_bytes": self._process.memory_info().rss,
        }
        for index, gpu in enumerate(self._gpus):
            if (load := gpu.load()) is not None:
                sample[f"gpu{index}_load_percent"] = load
            with suppress(ExecutionError):
                used, total = gpu.memory()
                sample[f"gpu{index}_memory_percent"] = 100 * used / total
                sample[f"gpu{index}_memory_bytes"] = used
        with self._lock:
            for name, value in {"cpu_percent": self._cpu_percent(), **sample}.items():
                so_far, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = (so_far + value, count + 1)

    def _cpu_percent(self) -> float:
        # psutil.cpu_percent keeps its last reading per thread, and shares it with the user's calls.
        idle, total = self._cpu_ticks()
        if self._ticks is not None and total > self._ticks[1]:
            idle_share = (idle - self._ticks[0]) / (total - self._ticks[1])
            self._cpu, self._ticks = min(100.0, max(0.0, 100 * (1 - idle_share))), (idle, total)
        return self._cpu

    def _cpu_ticks(self) -> tuple[float, float]:
        times = self._psutil.cpu_times()._asdict()
        # Linux counts guest time as user time too.
        total = sum(value for name, value in times.items() if not name.startswith("guest"))
        return times["idle"] + times.get("iowait", 0.0), total


def wait_for_gpu(gpu: int | str = 0, *, max_used: float = 0.01, timeout: float = 100) -> None:
    """Wait until a GPU's memory is free, as it is soon after the job before has ended. Local.

    Call it before this process uses the GPU, since its own memory counts too.

    Args:
        gpu: An index among the GPUs that CUDA_VISIBLE_DEVICES leaves, or a UUID or its beginning.
        max_used: The share of the memory, from 0 to 1, that may still be in use.
        timeout: The most seconds to wait.

    Raises:
        TimeoutError: The memory was still in use at the end.
        UnsupportedError: There is no NVIDIA driver, or no visible GPU.
        ImportError: nvidia-ml-py is not installed.

    Example:
        >>> if xb.devices()[-1].type == "cuda":
        ...     xbackend.monitor.wait_for_gpu(0, max_used=0.5, timeout=60)
    """
    if isinstance(gpu, str):
        wanted: int | str = int(gpu) if gpu.isdecimal() and len(gpu) < 4 else gpu
    else:
        wanted = whole_number("gpu", gpu)
    if real_number("max_used", max_used, at_least=0) > 1:
        raise InvalidValueError(f"max_used is a share of the memory, from 0 to 1, not {max_used}.")
    deadline = time.monotonic() + real_number("timeout", timeout, at_least=0)
    with visible_gpus() as gpus:
        device = find_gpu(gpus, wanted)
        while True:
            used, total = device.memory()
            if used <= max_used * total:
                return
            left = deadline - time.monotonic()
            if left <= 0:
                raise WaitTimeoutError(
                    f"GPU {gpu} ({device.uuid}) still has {used >> 20} of {total >> 20} MiB in use "
                    f"after {timeout:g} s, above max_used={max_used:g}. nvidia-smi shows by whom."
                )
            time.sleep(min(_POLL_SECONDS, left))


@contextmanager
def warn_if_slow(name: str, threshold: float = 0.5) -> Iterator[None]:
    """Warn, with a RuntimeWarning, if the block takes longer than `threshold`. Local.

    It also serves as a decorator. It measures wall time, and does not wait for queued GPU work. A
    block that raises is not reported.

    Args:
        name: What the warning calls the block.
        threshold: The seconds allowed.

    Example:
        >>> with xbackend.monitor.warn_if_slow("reading a batch", threshold=60):
        ...     batch = np.zeros((32, 3))
    """
    limit = real_number("threshold", threshold, at_least=0)
    start = time.perf_counter()
    yield
    if (elapsed := time.perf_counter() - start) > limit:
        message = f"{name} took {elapsed:.3g} s, over the threshold of {limit:g} s."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
