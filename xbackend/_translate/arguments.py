"""The example call: its tensors, the signature that it fits, and its free sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xbackend._base.arguments import did_you_mean, kind_of
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._base.nests import flatten, render
from xbackend.hookspecs.graph import Argument, Input
from xbackend.hookspecs.translation import Example

_LITERALS = (type(None), bool, int, float, str)
_EXAMPLE = "such as {'input_ids': {0: 'batch', 1: 'length'}}"


class Arguments:
    """The arguments of the example call.

    Attributes:
        tensors: The tensors among them, in the order of the model's signature.
        labels: How a message names each of those.
    """

    def __init__(
        self, model: Any, args: Any, kwargs: Any, is_tensor: Callable[[Any], bool]
    ) -> None:
        args = (args,) if is_tensor(args) else args
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(args, (tuple, list)):
            raise InvalidTypeError(
                f"args must be a tuple of the model's arguments, not a {kind_of(args)}. Keywords "
                "go in kwargs."
            )
        if not isinstance(kwargs, Mapping):
            raise InvalidTypeError(f"kwargs must be a mapping, not a {kind_of(kwargs)}.")
        self._signature = inspect.signature(getattr(model, "forward", model))
        try:
            self._given = dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidTypeError(
                f"The example does not fit {type(model).__name__}.forward: {error}. Pass the "
                "arguments of one real call as args and kwargs."
            ) from None
        self._count, self._keywords, self._is_tensor = len(args), list(kwargs), is_tensor
        self._flat = flatten(self._given, is_tensor, "arguments")
        self.tensors = self._flat.leaves
        self.labels = [render(path[0], path[1:]) for path in self._flat.paths]
        self.plain(self.labels)  # so that an argument of another kind is refused at once

    def example(self, tensors: list[Any]) -> Example:
        """Return the call with these tensors in it."""

        def call(model: Any, tensors: Sequence[Any]) -> Any:
            args, kwargs = self._split(self._flat.rebuild(tensors))
            return model(*args, **kwargs)

        return Example(tensors, self.labels, call)

    def _split(self, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return values by parameter as positions and keywords, the way the example had them."""
        args, kwargs = [], {}
        for name, value in given.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                args.extend(value)
            elif kind is inspect.Parameter.VAR_KEYWORD:
                kwargs.update(value)
            elif len(args) < self._count:
                args.append(value)
            else:
                kwargs[name] = value
        return args, kwargs

    def plain(self, substitutes: Sequence[Any]) -> dict[str, Any]:
        """Return the given arguments as lists, dicts and literals, with these for the tensors."""
        by_path = dict(zip(self.labels, substitutes, strict=True))

        def visit(thing: Any, label: str) -> Any:
            if self._is_tensor(thing):
                return by_path[label]
            if isinstance(thing, Mapping) and all(type(key) in _LITERALS for key in thing):
                return {key: visit(item, f"{label}[{key!r}]") for key, item in thing.items()}
            if isinstance(thing, (list, tuple)):
                return [visit(item, f"{label}[{index}]") for index, item in enumerate(thing)]
            if type(thing) not in _LITERALS:
                raise InvalidTypeError(
                    f"The argument {label} is a {kind_of(thing)}. A translation takes the model's "
                    "own tensors, numbers, strings and None, also in lists, tuples and dicts. "
                    "Convert it, or wrap the model in a module that builds it."
                )
            return thing

        return {name: visit(value, name) for name, value in self._given.items()}

    def call(self, substitutes: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `plain` as positions and keywords."""
        return self._split(self.plain(substitutes))

    def signature(self, inputs: Sequence[Input]) -> list[Argument]:
        """Describe each parameter of the model, and what the example has for it."""
        given, described = self.plain(inputs), []
        for name, parameter in self._signature.parameters.items():
            usual = _as_default(parameter.default)
            default = () if parameter.default is parameter.empty else (usual,)
            absent: Any = {"VAR_POSITIONAL": [], "VAR_KEYWORD": {}}.get(parameter.kind.name, usual)
            described.append(Argument(name, parameter.kind.name, default, given.get(name, absent)))
        return described

    def free_axes(self, dynamic: Any, shapes: Sequence[Sequence[int]]) -> list[dict[int, str]]:
        """Return the free axes of each tensor, with their names."""
        if dynamic is None:
            return _batch_axes(shapes)
        if not isinstance(dynamic, Mapping):
            raise InvalidTypeError(f"dynamic must be a mapping {_EXAMPLE}, not {dynamic!r}.")
        free: list[dict[int, str]] = [{} for _ in shapes]
        sizes: dict[str, tuple[int, str]] = {}
        for key, axes in dynamic.items():
            for index in self._tensors_at(key):
                for axis, name in _checked_axes(key, axes, self.labels[index], len(shapes[index])):
                    size, place = shapes[index][axis], f"axis {axis} of {self.labels[index]}"
                    first, first_place = sizes.setdefault(name, (size, place))
                    if size != first or not size:
                        raise InvalidValueError(
                            f"The size {name!r} is {first} on {first_place} and {size} on {place}. "
                            "Give sizes that differ different names, and make none of them 0."
                        )
                    free[index][axis] = name
        return free

    def _tensors_at(self, key: Any) -> list[int]:
        args, kwargs = self.call([Input("", (index,)) for index in range(len(self.tensors))])
        named = {**kwargs, **self.plain([Input("", (i,)) for i in range(len(self.tensors))])}
        choices: dict[Any, Any] = {**dict(enumerate(args)), **named}
        found = flatten(choices.get(key), lambda thing: isinstance(thing, Input)).leaves
        if not found or isinstance(key, bool):
            hint = did_you_mean(key, named) if isinstance(key, str) else ""
            raise InvalidValueError(
                f"dynamic names {key!r}, where the example has no tensor. Its tensors are "
                f"{', '.join(self.labels)}.{hint}"
            )
        return [each.shape[0] for each in found]


def _as_default(value: Any) -> Any:
    """A default that is no literal becomes None, and the translation takes only that."""
    if isinstance(value, (list, tuple)) and all(type(item) in _LITERALS for item in value):
        return list(value)
    return value if type(value) in _LITERALS else None


def _checked_axes(key: Any, axes: Any, label: str, rank: int) -> Iterator[tuple[int, str]]:
    if not isinstance(axes, Mapping):
        raise InvalidTypeError(
            f"dynamic[{key!r}] must map axes to names, such as {{0: 'batch'}}; not {axes!r}."
        )
    for axis, name in axes.items():
        if type(axis) is not int or not -rank <= axis < rank:
            raise InvalidValueError(
                f"dynamic[{key!r}] names the axis {axis!r}, but {label} has {rank} axes."
            )
        if not isinstance(name, str) or not name:
            raise InvalidTypeError(
                f"dynamic[{key!r}][{axis}] must be a size's name, such as 'batch'; not {name!r}."
            )
        yield axis % rank, name


def _batch_axes(shapes: Sequence[Sequence[int]]) -> list[dict[int, str]]:
    """Free axis 0. Beside a real batch, a size of 1 is there to be broadcast."""
    sizes = list(dict.fromkeys(shape[0] for shape in shapes if shape and shape[0]))
    sizes = [size for size in sizes if size > 1] or sizes
    names = {size: f"batch_{i + 1}" if i else "batch" for i, size in enumerate(sizes)}
    return [{0: names[shape[0]]} if shape and shape[0] in names else {} for shape in shapes]
