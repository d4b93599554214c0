"""Which device a rank gets when there are several ranks."""

import os
from types import SimpleNamespace

import pytest

from xbackend import Device, topology
from xbackend._runtime.placement import Placement


def chosen(kind, count, **variables):
    devices = [Device("cpu"), *(Device(f"{kind}:{index}") for index in range(count))]
    hooks = SimpleNamespace(xb_devices=lambda: devices)
    place = topology({name: str(value) for name, value in variables.items()})
    return Placement(hooks, SimpleNamespace(place=lambda: place)).resolve("auto")


def torchrun(rank, size):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}


@pytest.fixture(autouse=True)
def no_visibility_variables(monkeypatch):
    for name in [name for name in os.environ if "_VISIBLE_" in name]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("rank", range(3))
def test_every_rank_hears_that_there_are_too_many(rank, count):
    with pytest.raises(ValueError, match=rf"3 ranks but only {count} cuda.*setup\('cpu'\)"):
        chosen("cuda", count, **torchrun(rank, 3))


def test_a_rank_that_was_shown_its_own_device_takes_it(monkeypatch):
    slurm = {"SLURM_PROCID": 2, "SLURM_LOCALID": 2, "SLURM_NTASKS": 3, "SLURM_TASKS_PER_NODE": 3}
    assert chosen("cuda", 1, **slurm) == "cuda:0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-of-this-rank")
    assert chosen("cuda", 1, **torchrun(2, 3)) == "cuda:0"


def test_several_ranks_leave_mps_alone():
    assert (chosen("mps", 1), chosen("mps", 1, **torchrun(1, 2))) == ("mps:0", "cpu")
