"""Every rank's random generators in a checkpoint."""

from __future__ import annotations

import json
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.seeds import derive_seed
from xbackend._checkpoints.stateful import Change
from xbackend._runtime.rng import seed_all
from xbackend._storage import Checkpoint

GENERATORS = ("python", "numpy", "framework")


def own_generators(xb: Backend) -> dict[str, Any]:
    """Return this rank's record."""
    return {
        "state": xb.rng_state(),
        "device": xb.device.type,
        "per_rank": runtime_of(xb).seeded_per_rank,
    }


def text_of(record: dict[str, Any], generator: str) -> str:
    """Return the state of one generator in a record, as a text that is equal for equal states."""
    return json.dumps(record["state"][generator], sort_keys=True)


def prepare_generators(xb: Backend, checkpoint: Checkpoint, name: str) -> tuple[Change, bool]:
    """Return the change to this rank's generators, and whether it continues them exactly."""
    first, everyone = checkpoint.state(name), None
    if checkpoint.manifest.version == 1:
        everyone, first = first, first[0]
        first["apart"] = [g for g in GENERATORS if len({text_of(r, g) for r in everyone}) > 1]
    saved_on = (first["state"]["backend"], checkpoint.world_size, first["device"])
    exact = saved_on == (xb.name, xb.world_size, xb.device.type)
    if exact:
        own = everyone[xb.rank] if everyone else xb.rank and checkpoint.state(name, rank=xb.rank)
        state = (own or first)["state"]
    else:
        seeds = []
        for each in GENERATORS:
            # Ranks that drew alike go on drawing alike, and those that did not stay apart.
            rank = xb.rank if first["per_rank"] or each in first["apart"] else 0
            seeds.append(derive_seed("resume", checkpoint.step, each, text_of(first, each), rank))
        with xb.preserve_rng():
            seed_all(runtime_of(xb).loaded, *seeds)
            state = xb.rng_state()
    return Change("The random generators", xb.rng_state, xb.set_rng_state, state), exact
