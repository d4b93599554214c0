"""A model as plain data: what capture hands to generation.

Operators are ATen's, with torch's semantics, and tensors are in torch's layout. Nothing is written
in place, apart from a `Write` and the running statistics that a norm operator is given.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

__all__ = [
    "Argument",
    "Bind",
    "Call",
    "Graph",
    "Guard",
    "Input",
    "Layer",
    "Operation",
    "Read",
    "Record",
    "Size",
    "Stored",
    "Value",
    "Write",
    "leaves",
]


@dataclass(frozen=True)
class Size:
    """A number or a condition that follows from sizes which are known only at run time.

    Attributes:
        formula: A Python expression over `math`, in which `{0}` stands for the first name.
        names: The sizes that it uses.
    """

    formula: str
    names: tuple[str, ...]

    def at(self, sizes: Mapping[str, int]) -> Any:
        """Work the formula out for these sizes."""
        return eval(self.formula.format(*(sizes[name] for name in self.names)), {"math": math})


@dataclass(eq=False)
class Value:
    """A tensor or a number that is computed once. A number has no dtype."""

    dtype: str | None = None
    shape: tuple[int | Size, ...] = ()


@dataclass(eq=False)
class Stored:
    """A tensor that a layer holds. Layers that are tied hold the same object.

    A `"constant"` is left out of the state dict: a non-persistent buffer, or any other tensor that
    the code reads.
    """

    dtype: str
    shape: tuple[int, ...]
    role: Literal["parameter", "buffer", "constant"]
    trainable: bool = False


@dataclass(eq=False)
class Layer:
    """One layer. A layer that the model has in several places is the same object in each.

    Attributes:
        origin: The module and name of its class.
        kind: The standard layer that it is or derives from, such as `"linear"`.
        settings: That standard layer's settings, under torch's names.
        training: Its mode when it was captured.
        pinned: The mode that it stays in whatever its parents are set to, if there is one.
    """

    origin: str
    kind: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    training: bool = True
    pinned: bool | None = None
    children: dict[str, Layer] = field(default_factory=dict)
    tensors: dict[str, Stored] = field(default_factory=dict)

    def walk(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Layer]]:
        """Yield this layer and those inside it, at each of their places."""
        yield path, self
        for name, child in self.children.items():
            yield from child.walk((*path, name))


@dataclass(eq=False)
class Operation:
    """One operator, such as `"aten.add.Tensor"`, with its arguments under the schema's names.

    Attributes:
        results: One value, or a list of them.
        updates: Whether it updates running statistics, and so must run even if it is not used.
        problems: Why the target cannot run it. A finished graph has none.
    """

    operator: str
    arguments: dict[str, Any]
    results: Value | list[Value]
    updates: bool = False
    problems: tuple[str, ...] = ()


class Read(NamedTuple):
    """Copying a buffer that is going to be overwritten."""

    stored: Stored
    result: Value


class Write(NamedTuple):
    """Overwriting a buffer, outside autograd."""

    stored: Stored
    value: Value | Stored


class Bind(NamedTuple):
    """Naming a size that depends on data: an axis of a tensor, or a number itself."""

    name: str
    value: Value
    axis: int | None


@dataclass(eq=False)
class Call:
    """One call of a layer. Its steps may also use values from anywhere earlier in the graph.

    Attributes:
        inputs: The tensors that it was passed, each with the name of its parameter.
        output: A nest of tuples, lists, dicts and `Record`s.
    """

    layer: Layer
    training: bool
    inputs: list[tuple[str, Value | Stored]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    output: Any = None

    def walk(self) -> Iterator[tuple[Call, Step]]:
        """Yield every step at any depth, in order, with the call that it belongs to."""
        for step in self.steps:
            yield self, step
            if isinstance(step, Call):
                yield from step.walk()


Step: TypeAlias = Operation | Read | Write | Bind | Call


@dataclass
class Record:
    """A named tuple in an output."""

    name: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Input:
    """A tensor that the model is passed. A string in its shape names a free size."""

    dtype: str
    shape: tuple[int | str, ...]


class Argument(NamedTuple):
    """One parameter of the model's `forward`.

    Attributes:
        kind: The name of its `inspect.Parameter` kind.
        default: Its default in a tuple, or an empty tuple.
        expected: What it was captured with: a nest of lists, dicts, literals and `Input`s.
    """

    name: str
    kind: str
    default: tuple[Any, ...]
    expected: Any


class Guard(NamedTuple):
    """A condition on the free sizes, the mode that needs it, and the code that it comes from.

    It is `incidental` if an operator asked it, as to work out strides, and not the model's code.
    """

    condition: Size
    training: bool
    place: str
    incidental: bool = False


@dataclass
class Graph:
    """A whole model.

    Attributes:
        calls: The model's call in training mode (True) and in evaluation mode (False).
        inputs: The tensors among the arguments, in the order of each call's inputs.
        notes: What the user should know about how the graph differs from the model.
    """

    root: Layer
    calls: dict[bool, Call]
    inputs: list[Input]
    guards: list[Guard]
    notes: list[str] = field(default_factory=list)


def leaves(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield what a nest of the graph holds, each with the keys that lead to it."""
    if isinstance(nest, Record):
        nest = list(nest.fields.values())
    if isinstance(nest, (list, tuple, dict)):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves(item, (*path, key))
    else:
        yield path, nest
