"""A model in a checkpoint: portable weights, and the buffers in which ranks differ."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from xbackend._backend import runtime_of
from xbackend._base.errors import InvalidValueError
from xbackend._checkpoints.values import attach, checksum, detach, path_of, unread
from xbackend._dist.ranks import Ranks
from xbackend._formats.lazy import HeldArray
from xbackend._formats.safetensors_files import PORTABLE_METADATA
from xbackend._storage import Checkpoint, Entry
from xbackend._weights.live import lazy_tensors
from xbackend._weights.load import apply
from xbackend._weights.matches import match
from xbackend._weights.sources import Source
from xbackend._weights.weight_map import WeightMap


def model_entry(plan: WeightMap, path: str) -> Entry:
    """Describe a model as this rank has it. Local, and it reads no weight."""
    extra = {name: layer.get_extra_state() for name, layer in plan.extra_state.items()}
    state = {"extra_state": detach(plan.xb, extra, f"the extra state in {path}").storable()}
    return Entry("model", plan.laid_out(plan.values(), "torch"), state, PORTABLE_METADATA, path)


def differing_buffers(ranks: Ranks, plan: WeightMap, path: str) -> list[dict[str, Any]]:
    """Return each rank's untrained weights that are not rank 0's, such as norm statistics.

    Trained ones that differ get a warning, since only rank 0's are saved.
    """
    xb = plan.xb
    if ranks.size == 1 or "train" not in xb.capabilities:
        return []
    flags = runtime_of(xb).hooks.xb_trainable(
        parameters=[w.tensors[0] for w in plan.weights.values()]
    )
    trained = {name for name, flag in zip(plan.weights, flags, strict=True) if flag}
    tensors = {  # as they lie, since the portable form would cost a transpose
        name: lazy_tensors(xb, list(weight.tensors))
        for name, weight in plan.weights.items()
        if not (plan.is_sharded and name in trained)
    }
    sums = ranks.gather(lambda: {name: [*map(checksum, parts)] for name, parts in tensors.items()})
    differing = [[name for name in each if each[name] != sums[0].get(name)] for each in sums]
    if apart := trained.intersection(name for names in differing for name in names):
        warnings.warn(
            f"{path} has trained weights that differ between the ranks, such as {min(apart)!r}, "
            "and only rank 0's are saved. Train the model that xb.train.wrap returns; or, for "
            "weights that are each rank's own, pass a plain object with a state_dict() of them.",
            RuntimeWarning,
            stacklevel=3,
        )
    own = [name for name in differing[ranks.rank] if name not in trained]
    return ranks.gather(lambda: {name: plan.value(plan.weights[name]).read() for name in own})


def prepare_model(
    plan: WeightMap, checkpoint: Checkpoint, name: str, rank: int | None
) -> tuple[Callable[[], None], dict[str, Any]]:
    """Check the weights; return what loads them, and the layers' extra state.

    `rank` is None unless the checkpoint has a state of this rank's own.
    """
    state, arrays = checkpoint.state(name, unread), checkpoint.arrays(name)
    if rank is not None and state.get("buffers"):
        arrays.update({key: HeldArray.of(value) for key, value in state["buffers"][rank].items()})
    found = match(
        plan, Source(f"{name!r} of step {checkpoint.step}", arrays, "torch", True), strict=False
    )
    if not found.report.ok:
        raise InvalidValueError(
            f"The weights in {checkpoint.folder} do not fit {path_of(name)}.\n{found.report}\n"
            "Build the model as it was saved, or take what fits with load_weights(strict=False)."
        )
    extra = attach(plan.xb, state["extra_state"])
    if extra.keys() != plan.extra_state.keys():
        raise InvalidValueError(
            f"{path_of(name)} was saved with extra state in the layers {sorted(extra)}, and has "
            f"it in {sorted(plan.extra_state)} now. Take just the weights with load_weights()."
        )
    return lambda: apply(plan, found.values), extra
