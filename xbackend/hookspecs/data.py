"""The data group: the primitives under `Loader` and `as_dataset`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from xbackend.hookspecs._markers import required

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["DataHooks", "HostGenerator", "Job", "WorkerPool"]


class HostGenerator(NamedTuple):
    """Quick access to the framework's CPU generator, which is reseeded for every sample."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Job(Protocol):
    """What each worker runs. It can be pickled wherever workers are spawned."""

    def start(self, worker: int) -> None:
        """Call this once in each worker, before its first task."""

    def __call__(self, task: Any) -> list[NDArray[Any]]:
        """Do one task and return 1-D uint8 arrays. It raises nothing."""


class WorkerPool(NamedTuple):
    """Running workers.

    Attributes:
        results: The job's results in task order, as writable arrays. It raises if a worker dies.
        close: Ends the workers. They ignore SIGTERM, so it kills any that do not stop.
    """

    results: Iterator[list[NDArray[Any]]]
    close: Callable[[], None]


class DataHooks(Protocol):
    """The framework's worker pool and dataset classes."""

    @required
    def xb_host_generator(self) -> HostGenerator:
        """Return the functions of the CPU generator."""

    @required
    def xb_start_workers(self, job: Job, tasks: Iterator[Any], num_workers: int) -> WorkerPool:
        """Start the framework's loader workers on `tasks`; task k goes to `k % num_workers`."""

    @required
    def xb_dataset_type(self, iterable: bool) -> type:
        """Return the base class of the framework's iterable datasets, or of its indexed ones."""
