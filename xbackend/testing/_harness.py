"""What a backend's author supplies to get the contract suite."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from numpy.typing import NDArray


class Harness:
    """Makes and reads native objects without xbackend, so that the suite can judge the hooks.

    A core backend overrides `backend`, `tensor`, `array`, `random` and `model`. Methods that return
    None by default are for what a framework may lack; the tests that need them are then skipped.
    The rest are needed by the hook group that their docstring names. A subclass must be importable
    and take no arguments, since other processes make their own.
    """

    backend: str
    """The backend's name."""

    lacks: Collection[str] = ()
    """What the framework does not have; the tests that need it are skipped.

    An entry is a dtype's name, such as `"float64"`, or `"generator"` if there is no global
    generator, or `"mutable tensors"` if a tensor's values cannot change in place.
    """

    def tensor(self, array: NDArray[Any]) -> Any:
        """Return a CPU tensor with a copy of `array`, whose dtype is one of numpy's own."""
        raise NotImplementedError

    def array(self, tensor: Any) -> NDArray[Any]:
        """Return a tensor's values."""
        raise NotImplementedError

    def random(self) -> float:
        """Draw a number from the framework's global generator, unless it `lacks` one."""
        raise NotImplementedError

    def model(self, **children: Any) -> Any:
        """Return a model that has the given models as its named children."""
        raise NotImplementedError

    def wrappers(self) -> list[Callable[[Any], Any]]:
        """Return a function for each wrapper that can be put around a model in one process."""
        return []

    def leaf(self, array: NDArray[Any]) -> Any:
        """Return a tensor that collects a gradient in `.grad` on `.backward()`, or None."""
        return None

    def native_cpu(self) -> object:
        """Return the framework's own object for the CPU, or None."""
        return None

    def is_deterministic(self) -> bool | None:
        """Tell whether deterministic kernels are on, or return None if there is no such switch."""
        return None

    def native_loader(
        self,
        dataset: Any,
        num_workers: int,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> Any:
        """Return the framework's loader with batches of one, or None if it has none.

        `dataset` is a plain indexed object, or the result of `xbackend.as_dataset`. Workers must be
        started by multiprocessing's default method.
        """
        return None

    def linear(self, weight: NDArray[Any], bias: NDArray[Any]) -> Any:
        """Return a layer that computes `x @ weight.T + bias`, or None. For train and state."""
        return None

    def batch_norm(self, features: int) -> Any:
        """Return a batch norm for inputs of shape (batch, features). For train and state."""
        raise NotImplementedError

    def sequential(self, *layers: Any) -> Any:
        """Return a model that applies `layers`, named `0`, `1` and so on. For train and state."""
        raise NotImplementedError

    def composite(self, forward: Callable[..., Any], **children: Any) -> Any:
        """Return a model whose call gives `forward(model, *inputs)`, or None. For the train group.

        `model[name]` must give the child of that name.
        """
        return None

    def sparse_embedding(self, weight: NDArray[Any]) -> Any:
        """Return an embedding with this table whose gradient is sparse, or None. For train."""
        return None

    def counting_layer(self) -> Any:
        """Return a layer of no known kind that returns its input. For the state group.

        It has a parameter `matrix` of zeros, 2 by 2, and a buffer `calls` of one int64 zero. Each
        call adds 1 to the buffer in place, and draws a random number.
        """
        raise NotImplementedError

    def grouped_sgd(self, first: Any, second: Any, lr: float, ratio: float) -> Any:
        """Return a hand-built SGD with `lr` for layer `first` and `lr * ratio` for `second`.

        For the train group.
        """
        raise NotImplementedError

    def tracks_gradient(self, tensor: Any) -> bool:
        """Tell whether gradients flow to or through `tensor`. For the dist and train groups."""
        raise NotImplementedError

    def join_natively(self, rank: int, world_size: int, port: int) -> None:
        """Create the default process group on 127.0.0.1, as a user would. For the dist group."""
        raise NotImplementedError
