"""What only torch's optimizers keep."""

import sys
import textwrap

import pytest
import torch

import xbackend
from xbackend.testing import check_resume
from xbackend.testing._local_jobs import rank_environments, run_together

xb = xbackend.get("torch")


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
        torch.optim.SparseAdam,
        torch.optim.Adagrad,
    ],
)
def test_sparse_gradients_resume_bit_for_bit(make):
    def build():
        model = torch.nn.Embedding(20, 3, sparse=True)
        return {"model": model, "optimizer": make(model.parameters())}

    def step(job):
        job["model"](torch.randint(20, (8,))).square().sum().backward()
        xb.train.step(job["optimizer"])

    check_resume(xb, build, step)


def test_tensors_that_are_spread_in_other_ways(tmp_path):
    source = f"""
        import numpy as np, pytest, torch, xbackend
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        xb = xbackend.get("torch")
        xb.setup("cpu", seed=0)
        checkpoints = xbackend.Checkpoints(xb, {str(tmp_path)!r})
        wide, tall = init_device_mesh("cpu", (1, 2)), init_device_mesh("cpu", (2, 1))
        alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("all", "own"))["own"]
        values = torch.arange(15.0).reshape(3, 5)

        def spread(values, *ways):
            return torch.nn.ParameterList(distribute_tensor(values.clone(), *way) for way in ways)

        ways = [(wide, [Replicate(), Shard(1)]), (tall, [Replicate(), Shard(0)])]
        ways += [(tall, [Shard(0), Shard(0)]), (alone, [Shard(0)])]
        path = checkpoints.save(1, {{"model": spread(values, *ways)}})
        assert all(np.array_equal(a, values) for a in xbackend.read_weights(path).values())
        checkpoints.restore({{"model": (model := spread(values * 0, *ways[::-1]))}})
        assert all(torch.equal(each.full_tensor(), values) for each in model)

        with pytest.warns(RuntimeWarning, match="differ between the ranks"):
            checkpoints.save(2, {{"model": spread(values + xb.rank, ways[-1])}})

        def first_kind():
            return FullyShardedDataParallel(torch.nn.Linear(5, 3), device_id=torch.device("cpu"))

        checkpoints.save(3, {{"model": (saved := first_kind())}}, wait=False)
        checkpoints.restore({{"model": (model := first_kind())}})
        assert torch.equal(model(values), saved(values))
    """
    for done in run_together([sys.executable, "-c", textwrap.dedent(source)], rank_environments(2)):
        assert done.code == 0, done.output
