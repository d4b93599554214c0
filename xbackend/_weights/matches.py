"""Pairing a source's tensors with a model's weights. Nothing here changes the model."""

from __future__ import annotations

from dataclasses import dataclass

from xbackend._base.arguments import one_of
from xbackend._base.errors import InvalidValueError
from xbackend._formats.lazy import LazyArray, verify_all
from xbackend._weights.key_names import Rename, clean_keys, infer_layout
from xbackend._weights.report import LoadReport
from xbackend._weights.sources import Source
from xbackend._weights.values import cast_problem, same_values, with_true_dtype
from xbackend._weights.weight_map import LAYOUTS, Form, Weight, WeightMap


@dataclass
class Match:
    """The source's values for a model's weights, by portable name, and what did not fit.

    `incomplete` names the values that have some of q, k and v from the source, and the rest from
    the model.
    """

    values: dict[str, LazyArray]
    report: LoadReport
    incomplete: list[str]


def match(
    plan: WeightMap,
    source: Source,
    *,
    layout: str | None = None,
    rename: Rename | None = None,
    strict: bool = True,
) -> Match:
    """Check `source` against `plan`, checksums included. If `strict`, raise unless all fits."""
    names = clean_keys(plan, source.arrays, rename)
    if layout is None or source.is_certain:
        layout = infer_layout(plan, source, names)
    matcher = _Matcher(plan, source, names, one_of("layout", layout, LAYOUTS), rename is not None)
    found = matcher.run()
    if strict and not found.report.ok:
        raise InvalidValueError(
            f"The weights in {source.label}, read in {layout} layout, do not fit the model, which "
            f"is unchanged.\n{found.report}\nMap names with rename=, or pass strict=False to load "
            "what fits."
        )
    verify_all(list(found.values.values()))
    return found


class _Matcher:
    def __init__(
        self, plan: WeightMap, source: Source, names: dict[str, str], layout: str, renamed: bool
    ) -> None:
        self._plan = plan
        self._keys = names
        self._arrays = {name: source.arrays[key] for name, key in names.items()}
        self._layout = layout
        self._renamed = renamed
        self._used: set[str] = set()
        self._values: dict[str, LazyArray] = {}
        self._report = LoadReport()
        self._incomplete: list[str] = []

    def run(self) -> Match:
        absent = [weight for weight in self._plan.weights.values() if not self._take(weight)]
        supplied = self._settle_ties()
        for weight in absent:
            if all(id(tensor) in supplied for tensor in weight.tensors):
                parts = [supplied[id(tensor)][1] for tensor in weight.tensors]
                self._values[weight.name] = weight.to_portable(parts)
            elif not weight.is_optional:
                self._report.missing += weight.form(self._layout).names
        for name in self._arrays:
            if name not in self._used and not self._is_spare(name):
                self._report.unexpected.append(name)
                if self._keys[name] != name:
                    self._report._reasons[name] = f"stored as {self._keys[name]!r}"
        ordered = {name: self._values[name] for name in self._plan.weights if name in self._values}
        return Match(ordered, self._report, self._incomplete)

    def _form_present(self, weight: Weight) -> Form | None:
        forms = [weight.form(self._layout)]
        if weight.either_name or self._renamed or not weight.paddle.names:
            forms.append(weight.borrowed_form(self._layout) or weight.form("torch"))
        if self._layout == "paddle" and len(weight.paddle.names) > 1:
            del forms[1:]  # Nobody can say which way round a packed matrix is in Paddle's layout.
        return next((form for form in forms if self._arrays.keys() & set(form.names)), None)

    def _take(self, weight: Weight) -> bool:
        """Take a weight's value, or report why not. Return False if the source has none of it."""
        form = self._form_present(weight)
        if form is None:
            return False
        parts: dict[str, LazyArray] = {}
        for name in form.names:
            if name not in self._arrays:
                self._report.missing.append(name)
                continue
            self._used.add(name)
            part = with_true_dtype(self._arrays[name], weight.dtype, self._layout)
            if form.shape == () and part.shape == (1,):  # Paddle had no 0-d tensors before 2.5.
                part = part.reshaped(())
            sibling, first = next(iter(parts.items()), (name, part))
            if part.shape != form.shape:
                self._reject(name, _shape_problem(part.shape, form.shape))
            elif part.dtype != first.dtype:
                self._reject(name, f"it is {part.dtype}, but {sibling} is {first.dtype}")
            elif problem := cast_problem(part, weight.dtype):
                self._reject(name, problem)
            else:
                parts[name] = part
        if parts and len(parts) < len(form.names):
            self._incomplete.append(weight.name)
            parts = dict(zip(form.names, form.split(self._plan.value(weight)), strict=True)) | parts
        if parts:
            self._values[weight.name] = form.join(list(parts.values()), weight.shape)
        return True

    def _settle_ties(self) -> dict[int, tuple[str, LazyArray]]:
        """Return who supplies each native tensor. A tied one must get the same from all."""
        supplied: dict[int, tuple[str, LazyArray]] = {}
        disputed = set()
        for name, value in self._values.items():
            weight = self._plan.weights[name]
            label = (weight.form(self._layout).names or (name,))[0]
            for tensor, part in zip(weight.tensors, weight.to_native(value), strict=True):
                first, earlier = supplied.setdefault(id(tensor), (label, part))
                if earlier is not part and not same_values(earlier, part):
                    self._reject(label, f"the model ties it to {first}, but their values differ")
                    disputed.add(id(tensor))
        for name in list(self._values):
            if disputed.intersection(map(id, self._plan.weights[name].tensors)):
                del self._values[name]
        return {key: entry for key, entry in supplied.items() if key not in disputed}

    def _is_spare(self, name: str) -> bool:
        """Tell whether a tensor is one that the layout has and that means nothing to the model."""
        plan = self._plan
        layer, _, leaf = name.rpartition(".")
        if name in plan.counters or (leaf == "_extra_state" and layer in plan.extra_state):
            return True
        if self._layout == "torch":
            return False
        return name in plan.aliases or (name in plan.zeros and not self._arrays[name].read().any())

    def _reject(self, name: str, reason: str) -> None:
        if name not in self._report.mismatched:
            self._report.mismatched.append(name)
            self._report._reasons[name] = reason


def _shape_problem(found: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    hint = ", which is its transpose: check layout=" if found[::-1] == wanted else ""
    return f"its shape is {found} and the model needs {wanted}{hint}"
