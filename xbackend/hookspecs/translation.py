"""The capture and generation groups: the two ends of a translation.

A backend with the capture group can turn its models into a `Graph`. One with the generation group
can turn a graph into source for its framework. The two never have to share a process.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from xbackend.hookspecs._markers import required
from xbackend.hookspecs.graph import Argument, Graph, Stored

__all__ = ["Capture", "CaptureHooks", "Example", "GenerationHooks", "Noise", "Subject"]


class Example(NamedTuple):
    """One way to call a model.

    Attributes:
        tensors: The tensors among its arguments, on the CPU.
        labels: What to call each of them in a message.
        call: Calls a model with these tensors, or with others in their places.
    """

    tensors: list[Any]
    labels: list[str]
    call: Callable[[Any, Sequence[Any]], Any]


class Capture(NamedTuple):
    """A graph, and the native tensor that has the values of each of its stored tensors."""

    graph: Graph
    values: dict[Stored, Any]


class Noise(Protocol):
    """Stands in for the random generators, so that two frameworks draw the same numbers."""

    def uniform(self, shape: Sequence[int]) -> Any:
        """Return a float64 array of numbers from 0 to below 1."""

    def normal(self, shape: Sequence[int]) -> Any:
        """Return a float64 array of standard normal numbers."""


class Subject(Protocol):
    """A model under examination. Names and arrays are in torch's layout."""

    model: Any

    def layers(self) -> dict[str, Any]:
        """Return each layer under its first path."""

    def tensors(self) -> dict[str, Any]:
        """Return each parameter and buffer under its first name."""

    def set_mode(self, training: bool) -> None:
        """Put the model in training or in evaluation mode."""

    def track(self, tensor: Any) -> None:
        """Make an input one whose gradient can be asked for."""

    def read(self, name: str, tensor: Any) -> Any:
        """Return the stored tensor `name`, or its gradient, as an array."""

    def write(self, name: str, array: Any) -> None:
        """Give a stored tensor other values, for as long as the examination lasts."""

    def drawing(self, noise: Noise) -> AbstractContextManager[Any]:
        """Return a context in which the model's random numbers come from `noise`."""

    def gradients(
        self, losses: list[Any], tensors: Mapping[str, Any], see: Callable[[str, Any], None]
    ) -> None:
        """Hand `see` the gradient of the sum of `losses` for each tensor that has one."""


class CaptureHooks(Protocol):
    """Reading a model. Each hook leaves the model as it found it."""

    @required
    def xb_vet(
        self, model: Any, examples: Sequence[tuple[bool, Example]]
    ) -> list[Exception | None]:
        """Run each example in its mode, and return the error that it raised, if any.

        Raise `UnsupportedError` if the model does anything that a graph would lose.
        """

    @required
    def xb_capture(
        self,
        model: Any,
        example: Example,
        free: Sequence[Mapping[int, str]],
        insist: bool,
        problems: Callable[[str, Mapping[str, Any]], Sequence[str]],
    ) -> Capture:
        """Return the model's graph in both modes, or raise `UnsupportedError`.

        `free` names the axes of each tensor whose size may vary. One that the model fixes is an
        error if `insist`. `problems` is the target's `xb_operator_problems`.
        """

    @required
    def xb_examine_original(self, model: Any, wide: bool) -> AbstractContextManager[Subject]:
        """Return a context in which the model runs eagerly on the CPU; in float64 if `wide`."""


class GenerationHooks(Protocol):
    """Writing and loading a translation. The first two hooks must not import the framework."""

    @required
    def xb_operator_problems(self, operator: str, arguments: Mapping[str, Any]) -> list[str]:
        """Say why this use of an ATen operator cannot be generated. Return `[]` if it can.

        `arguments` leaves out those that have the schema's default.
        """

    @required
    def xb_generate(self, graph: Graph, arguments: Sequence[Argument]) -> dict[str, str]:
        """Return the text of each source file.

        They will lie beside `weights.safetensors` and `constants.safetensors`, which hold each
        stored tensor under its first name.
        """

    @required
    def xb_load_translation(self, folder: Path) -> Any:
        """Run the folder's source, and return a new model with its weights."""

    @required
    def xb_examine_translation(self, folder: Path, wide: bool) -> AbstractContextManager[Subject]:
        """Return a context with a model of its own from the folder; in float64 if `wide`."""
