"""What a step's collectives send, on a fake group of any size, with the device current."""

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import simulated_torch
import xbackend

xb = xbackend.get()


class Traffic(TorchDispatchMode):
    """Records each native collective, with the device and the bytes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            tensors = [t for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)]
            self.seen.append((op.name(), [(t.device.type, t.nbytes) for t in tensors]))
        return op(*args, **kwargs or {})


@pytest.fixture(params=[8, 1024])
def run(request, tmp_path):
    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=0, world_size=request.param
    )
    try:
        assert xb.setup() == "simdev:0"
        with xbackend.Run(xb, tmp_path / "run") as run:
            yield run
    finally:
        xb.dist.shutdown()


def test_should_stop_leaves_the_device_alone(run):
    simulated_torch.copies.clear()
    assert not run.should_stop()
    assert not simulated_torch.copies


def test_compute_reads_all_its_totals_in_one_copy(run):
    metrics = xbackend.Metrics(xb)
    metrics.update({name: xb.to_tensor(2.0) for name in "abc"}, n=xb.to_tensor(5))
    simulated_torch.copies.clear()
    assert metrics.compute() == dict.fromkeys("abc", 2)
    assert simulated_torch.copies == {"to host": 1}


def test_each_call_is_one_small_all_reduce_whatever_the_ranks(run):
    metrics = xbackend.Metrics(xb)
    metrics.update({"loss": 1})
    calls = [run.should_stop, metrics.compute, xb.dist.barrier, lambda: xb.dist.all_reduce(1.5)]
    with Traffic() as traffic:
        for call in calls:
            call()
    assert traffic.seen == [("c10d::allreduce_", [("cpu", 1024)])] * len(calls)
