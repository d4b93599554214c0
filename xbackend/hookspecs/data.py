"""The data group: the primitives under `Loader` and `as_dataset`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from xbackend._base.devices import Device
from xbackend.hookspecs._markers import optional, required

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["DataHooks", "DatasetParts", "HostGenerator", "Job", "WorkerPool"]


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


class DatasetParts(NamedTuple):
    """What one of the framework's own dataset classes is made of.

    Attributes:
        parts: The tensors or datasets that it reads from. It runs no other code of the user's.
        zipped: Whether sample i is the tuple of every part's sample i.
        indices: If given, sample i is sample `indices[i]` of the only part.
    """

    parts: Sequence[Any]
    zipped: bool = False
    indices: Sequence[int] | None = None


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

    @optional
    def xb_start_pool(
        self,
        job: Job,
        tasks: Iterator[Any],
        num_workers: int,
        prefetch: int,
        seeds: tuple[int, int, int],
    ) -> WorkerPool:
        """Do `xb_start_workers`, with `prefetch` tasks under way for each worker.

        It may run in any thread, so it must not draw from a global generator. `seeds` stand in for
        Python's, numpy's and the framework's. Without this hook, `Loader` refuses `prefetch=`.
        """

    @optional
    def xb_hide_worker(self) -> AbstractContextManager[None] | None:
        """Return a block in which the framework denies that this process is a loader's worker.

        It is for libraries that would split their stream by that answer.
        """

    @optional
    def xb_dataset_parts(self, dataset: Any) -> DatasetParts | None:
        """Open one of the framework's own containers of samples; None for any other dataset."""

    @optional
    def xb_row_taker(self, tensor: Any) -> Callable[[NDArray[Any]], NDArray[Any]] | None:
        """Return a function from int64 indices to a new array of those rows; None if in doubt.

        The function must see later writes to the tensor.
        """

    @optional
    def xb_stack(self, tensors: list[Any]) -> NDArray[Any] | None:
        """Stack tensors into a new array. None if they differ in shape or dtype, or if in doubt."""

    @optional
    def xb_host_pinner(self, device: Device) -> Callable[[list[Any]], list[Any]] | None:
        """Return a function that page-locks CPU tensors for `device`, and passes others through.

        None means that the device has no such memory.
        """

    @optional
    def xb_device_copier(
        self, device: Device
    ) -> Callable[[list[Any]], Callable[[], list[Any]]] | None:
        """Return a function that starts to copy tensors to `device`, beside its other work.

        That returns a second function, which makes the device's later work wait for the copies and
        gives them. Neither waits on the host. None means that the device cannot overlap a copy.
        """
