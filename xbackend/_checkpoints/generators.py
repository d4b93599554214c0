"""Every rank's random generators in a checkpoint."""

from __future__ import annotations

import json
from typing import Any

from xbackend._backend import Backend, runtime_of
from xbackend._base.seeds import derive_seed
from xbackend._checkpoints.stateful import Change
from xbackend._runtime.rng import seed_all

_GENERATORS = ("python", "numpy", "framework")


def own_generators(xb: Backend) -> dict[str, Any]:
    """Return this rank's record."""
    return {
        "state": xb.rng_state(),
        "device": xb.device.type,
        "per_rank": runtime_of(xb).seeded_per_rank,
    }


def prepare_generators(
    xb: Backend, records: list[dict[str, Any]], step: int
) -> tuple[Change, bool]:
    """Return the change to this rank's generators, and whether it continues them exactly."""
    first = records[0]
    saved_on = (first["state"]["backend"], len(records), first["device"])
    exact = saved_on == (xb.name, xb.world_size, xb.device.type)
    if exact:
        state = records[xb.rank]["state"]
    else:
        seeds = []
        for name in _GENERATORS:
            # Ranks that drew alike go on drawing alike, and those that did not stay apart.
            texts = [json.dumps(record["state"][name], sort_keys=True) for record in records]
            apart = first["per_rank"] or len(set(texts)) > 1
            seeds.append(derive_seed("resume", step, name, texts[0], xb.rank if apart else 0))
        with xb.preserve_rng():
            seed_all(runtime_of(xb).loaded, *seeds)
            state = xb.rng_state()
    return Change("The random generators", xb.rng_state, xb.set_rng_state, state), exact
