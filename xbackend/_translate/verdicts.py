"""Holding a translation to the recorded answers."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from xbackend._base.errors import describe_error
from xbackend._base.nests import flatten
from xbackend._runtime.runtime import Runtime
from xbackend._translate.answers import Answers, Observed, Slot
from xbackend._translate.cases import Case
from xbackend._translate.examiner import Examiner
from xbackend._translate.summaries import Summary

# The largest relative distance between two tensors that counts as rounding, in float32.
_TOLERANCES = {"output": 1e-4, "buffer": 1e-4, "gradient": 1e-3, "layer": 1e-4}
_WIDE = 0.1  # of those, in float64
_EXCUSED = 50  # times those, in float32, once float64 has agreed
_SHAKY = 30  # or this many times what torch's own float32 differs from its float64 by
_TINY = 1e-6  # the size of values below which an error is measured in absolute terms


@dataclass
class Verdict:
    """The result of a check.

    Attributes:
        errors: The largest relative error of the outputs, the gradients and the buffers.
        failure: What differs, if anything does.
        may_be_rounding: Whether float64 could still show the failure to be none.
        widened: Whether it took float64 to pass.
    """

    errors: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    may_be_rounding: bool = False
    widened: bool = False


class _Gap(NamedTuple):
    kind: str
    name: str
    error: float
    mismatch: str | None = None


class _MisfitError(Exception):
    """The translation differs in a way that no rounding explains."""


def judge(runtime: Runtime, folder: Path, answers: Answers, slack: float = 1) -> Verdict:
    """Run the cases on the folder's model. `slack` multiplies the tolerances of float32."""
    verdict = Verdict({"outputs": 0.0, "gradients": 0.0, "buffers": 0.0})
    try:
        doubtful = _narrow_pass(runtime, folder, answers, slack, verdict)
        if doubtful and answers.wide:
            _wide_pass(runtime, folder, answers, doubtful)
            verdict.failure, verdict.widened = None, True
        verdict.may_be_rounding = bool(doubtful) and not answers.wide
    except _MisfitError as error:
        verdict.failure = str(error)
    return verdict


def _narrow_pass(
    runtime: Runtime, folder: Path, answers: Answers, slack: float, verdict: Verdict
) -> list[int]:
    """Return the cases that are out of tolerance in float32."""
    doubtful = []
    for index, seen in _observe(runtime, folder, answers, range(len(answers.cases)), False):
        case, expected = answers.cases[index], answers.narrow[index]
        gaps = list(_gaps(expected, seen, answers))
        for gap in gaps:
            if gap.kind != "layer":
                verdict.errors[f"{gap.kind}s"] = max(verdict.errors[f"{gap.kind}s"], gap.error)
        if failure := _failure(case, gaps, slack):
            if any(gap.mismatch for gap in gaps if gap.kind != "layer"):
                raise _MisfitError(failure)
            if answers.wide and (gross := _failure(case, gaps, _excuse(answers, index))):
                raise _MisfitError(gross)
            verdict.failure = verdict.failure or failure
            doubtful.append(index)
    return doubtful


def _excuse(answers: Answers, index: int) -> float:
    """Return how far out of tolerance rounding alone may take a case."""
    own = _gaps(answers.wide[index], answers.narrow[index], answers)
    return max(_EXCUSED, *(_SHAKY * gap.error / _TOLERANCES[gap.kind] for gap in own), 0)


def _wide_pass(runtime: Runtime, folder: Path, answers: Answers, indices: list[int]) -> None:
    for index, seen in _observe(runtime, folder, answers, indices, True):
        gaps = list(_gaps(answers.wide[index], seen, answers))
        if failure := _failure(answers.cases[index], gaps, _WIDE):
            raise _MisfitError(f"{failure} That is in float64, so it is not rounding.")


def _observe(
    runtime: Runtime, folder: Path, answers: Answers, indices: Sequence[int], wide: bool
) -> Iterator[tuple[int, Observed]]:
    with runtime.hooks.xb_examine_translation(folder=folder, wide=wide) as subject:
        _compare_tensors(runtime, answers, subject.tensors())
        examiner = Examiner(runtime, subject, answers, functools.partial(_call, answers), wide)
        for index in indices:
            try:
                seen = examiner.run(answers.cases[index])
            except Exception as error:
                where = f"after the layer {examiner.finished}" if examiner.finished else "at once"
                raise _MisfitError(
                    f"It raised {answers.cases[index]}{', in float64' * wide}, {where}: "
                    f"{describe_error(error).strip()[-1500:]}"
                ) from error
            yield index, seen


def _call(answers: Answers, model: Any, tensors: Sequence[Any]) -> Any:
    flat = flatten(answers.call, lambda thing: isinstance(thing, Slot))
    args, kwargs = flat.rebuild([tensors[slot.index] for slot in flat.leaves])
    return model(*args, **kwargs)


def _compare_tensors(runtime: Runtime, answers: Answers, tensors: dict[str, Any]) -> None:
    if missing := [name for name in answers.shapes if name not in tensors]:
        raise _MisfitError(f"It lacks {', '.join(missing)}.")
    flags = runtime.hooks.xb_trainable(parameters=list(tensors.values()))
    trainable = {name for name, flag in zip(tensors, flags, strict=True) if flag}
    if odd := sorted(trainable ^ set(answers.trainable)):
        raise _MisfitError(f"Only one of the two would train {', '.join(odd)}.")


def _gaps(expected: Observed, seen: Observed, answers: Answers) -> Iterator[_Gap]:
    floors = _gradient_floors(expected["gradient"], answers)
    for kind, table in expected.items():
        for name in {**table, **seen[kind]}:
            want, got = table.get(name), seen[kind].get(name)
            if want is None or got is None:
                if kind != "layer":
                    yield _Gap(kind, name, 0, "is missing" if want else "should not be there")
                continue
            least = floors[name] if kind == "gradient" else _TINY * math.sqrt(math.prod(want.shape))
            mismatch = None
            if (want.dtype, want.shape) != (got.dtype, got.shape):
                mismatch = f"is {got.dtype} {got.shape} and should be {want.dtype} {want.shape}"
            yield _Gap(kind, name, want.distance(got) / (max(want.norm, least) or 1), mismatch)


def _gradient_floors(gradients: dict[str, Summary], answers: Answers) -> dict[str, float]:
    """A gradient that should be zero is all rounding, so it is measured against related ones."""
    by_layer: dict[str, float] = collections.defaultdict(float)
    for observed in answers.narrow:  # Attention to one key, say, has no gradient in that case only.
        largest = _largest(observed["gradient"])
        for name, summary in observed["gradient"].items():
            layer = name.rpartition(".")[0]
            by_layer[layer] = max(by_layer[layer], summary.norm / largest)
    shares = {name: max(1e-2 * by_layer[name.rpartition(".")[0]], 1e-4) for name in gradients}
    largest = _largest(gradients)
    return {name: share * largest for name, share in shares.items()}


def _largest(gradients: dict[str, Summary]) -> float:
    return max([_TINY, *(summary.norm for summary in gradients.values())])


def _failure(case: Case, gaps: list[_Gap], slack: float) -> str | None:
    """Say what differs, and in which layer that starts."""
    bad = collections.defaultdict(list)
    for gap in gaps:
        if gap.mismatch or gap.error > slack * _TOLERANCES[gap.kind]:
            bad[gap.kind].append(gap)
    if bad["output"] or (bad["layer"] and (bad["gradient"] or bad["buffer"])):
        gap = (bad["output"] or bad["gradient"] or bad["buffer"])[0]
        layer = bad["layer"][0].name.rsplit("#", 2)[0] if bad["layer"] else ""
    elif bad["gradient"]:
        # The backward pass meets the layers in reverse, and a fault spreads from where it starts.
        order = [each.name.rsplit("#", 2)[0] for each in gaps if each.kind == "layer"]
        position = {path: index for index, path in enumerate(order)}
        gap = max(bad["gradient"], key=lambda each: position.get(each.name.rpartition(".")[0], -1))
        layer = gap.name.rpartition(".")[0]
    elif bad["buffer"]:
        gap = bad["buffer"][0]
        layer = gap.name.rpartition(".")[0]
    else:
        return None
    what = {"output": "the ", "gradient": "the gradient of ", "buffer": "the buffer "}[gap.kind]
    how = gap.mismatch or (
        f"is off by {gap.error:.1e} of its size" if math.isfinite(gap.error) else "has other values"
    )
    first = f"The first layer that differs is {layer or 'the model itself'}."
    hint = ""
    if case.role != "example" and 1 in case.sizes.values():
        hint = (
            " A branch on whether a size is 1 is not captured: remove it, or leave that size out "
            "of dynamic."
        )
    return f"{str(case).capitalize()}, {what}{gap.name} {how}. {first}{hint}"
