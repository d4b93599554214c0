"""One rank of the job in test_weights_fsdp.py: `weights_fsdp_job.py FOLDER`."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import xbackend

CPU = torch.device("cpu")


def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).eval()


def first_generation(model, **options):
    model[0] = FullyShardedDataParallel(model[0], device_id=CPU, **options)
    return FullyShardedDataParallel(model, device_id=CPU, **options)


def second_generation(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def check(shard, folder, rank):
    original, other, batch = build(0), build(1), torch.ones(2, 4)
    other[1].running_mean += 1
    model = shard(copy.deepcopy(original))
    with torch.no_grad():
        model(batch)

    xbackend.save_weights(model, folder / "w.safetensors")
    expected = {name: tensor.numpy() for name, tensor in original.state_dict().items()}
    np.testing.assert_equal(dict(xbackend.read_weights(folder / "w.safetensors")), expected)
    assert xbackend.compare(xbackend.trace(model, batch), xbackend.trace(original, batch)).ok

    xbackend.load_weights(model, other.state_dict())
    for _ in range(2):  # The second pass gathers the weights anew from the shards.
        output = model(batch)
        assert torch.equal(output, other(batch))
        output.sum().backward()
    xbackend.load_weights(original, model)
    assert torch.equal(original(batch), other(batch))

    with pytest.raises(xbackend.XBackendError, match="does not exist"):
        xbackend.load_weights(model, folder / ("w.safetensors" if rank == 0 else "absent"))
    with pytest.raises(xbackend.XBackendError, match="Cannot write"):
        xbackend.save_weights(model, folder / "w.safetensors" / "inside.safetensors")
    assert torch.equal(model(batch), other(batch))


def main(folder):
    xb = xbackend.get("torch")
    xb.setup("cpu", timeout=60)
    rank = xb.rank
    check(first_generation, folder / "flat", rank)
    check(lambda model: first_generation(model, use_orig_params=True), folder / "original", rank)
    check(second_generation, folder / "second", rank)
    inside = first_generation(build(0)).module
    for part in (inside, inside[2]):
        with pytest.raises(xbackend.UnsupportedError, match="Pass the wrapper"):
            xbackend.save_weights(part, folder / "shard.safetensors")
    xb.dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
