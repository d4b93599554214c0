"""Both frameworks in one process, and each under the other's launcher."""

import sys

import numpy as np
import pytest
import torch

import xbackend
from programs import run, write
from xbackend._base.dtypes import dtype_named
from xbackend._cluster.addresses import free_port
from xbackend._runtime.conversion import SHARED_DTYPES
from xbackend.testing._local_jobs import rank_environments, run_together

TORCH, PADDLE = xbackend.get("torch"), xbackend.get("paddle")
paddle = sys.modules["paddle"]
PAIRS = pytest.mark.parametrize(("giver", "taker"), [(TORCH, PADDLE), (PADDLE, TORCH)], ids=repr)


@PAIRS
def test_the_other_frameworks_tensor_is_refused_with_its_path(giver, taker):
    batch = {"a": [0, taker.to_tensor(1.0), giver.to_tensor(1.0)]}
    with pytest.raises(TypeError, match=rf"batch\['a'\]\[2\] is a {giver.name} Tensor"):
        taker.move(batch)
    with pytest.raises(TypeError, match="'loss'"):
        xbackend.Metrics(taker).update({"loss": batch["a"][2]})
    assert not taker.is_tensor(batch["a"][2])


@PAIRS
@pytest.mark.parametrize("name", sorted(SHARED_DTYPES))
def test_every_dtype_crosses_exactly(giver, taker, name):
    for shape in ((), (0, 3), (2, 3)):
        array = np.arange(1, 1 + np.prod(shape), dtype="f").reshape(shape).astype(dtype_named(name))
        crossed = taker.to_tensor([giver.to_tensor(array)])[0]
        assert taker.is_tensor(crossed)
        assert taker.describe(crossed)[:2] == (shape, name)
        assert taker.to_numpy(crossed).tobytes() == array.tobytes()


@PAIRS
def test_crossing_shares_memory_and_survives_views(giver, taker):
    array = np.arange(6, dtype="f").reshape(2, 3)
    source = giver.to_tensor(array)
    for view, expected in ((source.T, array.T), (source[:, ::2], array[:, ::2])):
        assert taker.to_numpy(taker.to_tensor(view)).tolist() == expected.tolist()
    assert taker.to_tensor(source).data_ptr() == source.data_ptr()


def test_the_traps_of_dlpack():
    complex_ = torch.tensor([1 + 2j])
    for tensor, expected in (
        (torch.ones(1, requires_grad=True) * 2, [2]),
        (complex_.conj(), [1 - 2j]),
        (complex_.conj().imag, [-2]),
        (torch.tensor([65535], dtype=torch.uint16), [65535]),
        (torch.ones(1).expand(3), [1, 1, 1]),
    ):
        assert PADDLE.to_tensor(tensor).tolist() == expected
    assert PADDLE.to_tensor(torch.ones(1, dtype=torch.uint16)).dtype == paddle.int32
    assert TORCH.to_tensor(paddle.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert TORCH.to_tensor(paddle.to_tensor([1.0], stop_gradient=False) * 2).tolist() == [2]


def test_unwrap_takes_the_other_frameworks_model():
    model = torch.nn.Linear(1, 1)
    assert PADDLE.unwrap(torch.nn.DataParallel(model)) is model


class Asking:
    def __init__(self, xb):
        self.xb = xb

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.array(self.xb.worker_info())


def test_a_library_knows_the_worker_in_somebody_elses_loader():
    for kind, xb in ((torch.utils.data.DataLoader, PADDLE), (paddle.io.DataLoader, TORCH)):
        batches = [
            batch[0] if isinstance(batch, list) else batch
            for batch in kind(Asking(xb), num_workers=2)
        ]
        assert [batch.tolist() for batch in batches] == [[[0, 1, 0, 2]], [[0, 1, 1, 2]]]


def test_both_loaders_give_the_same_augmented_batches():
    class Augmented:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return {"x": np.random.rand(2) + index, "y": torch.tensor(index)}

    ours, theirs = (
        [xb.to_numpy(batch) for batch in xbackend.Loader(xb, Augmented(), 4, shuffle=True, seed=1)]
        for xb in (TORCH, PADDLE)
    )
    np.testing.assert_equal(ours, theirs)


JOB = """
    import sys, xbackend
    xb = xbackend.get()
    xb.setup(timeout=120)
    assert {"torch", "paddle"} & set(sys.modules) == {xb.name}
    total = xb.dist.all_reduce(xb.rank + 1)
    sys.stdout.write(f"{xb.name} under {xbackend.topology().source} sums to {total}")
"""


def torchrun():
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", *options]


def test_paddle_under_torchrun(tmp_path):
    done = run(*torchrun(), write(tmp_path / "job.py", JOB), XBACKEND="paddle")
    assert done.code == 0, done.output
    assert "paddle under torchrun sums to 3" in done.output


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_a_peer_that_never_joins_under_torchrun(tmp_path, backend):
    source = """
        import xbackend
        if xbackend.topology().rank == 0:
            xbackend.get().setup(timeout=1)
    """
    done = run(*torchrun(), write(tmp_path / "job.py", source), XBACKEND=backend)
    assert "WaitTimeoutError: Timed out after 1 s joining the job" in done.output


def test_torch_under_paddles_launcher(tmp_path):
    options = ["--nproc_per_node=2", "--host=127.0.0.1", f"--log_dir={tmp_path}"]
    done = run(
        "-m",
        "paddle.distributed.launch",
        *options,
        write(tmp_path / "job.py", JOB),
        XBACKEND="torch",
    )
    assert done.code == 0, done.output
    assert "torch under paddle sums to 3" in done.output


def test_both_groups_in_one_process(tmp_path):
    source = """
        import xbackend
        backends = [xbackend.get("torch"), xbackend.get("paddle")]
        for xb in backends:
            xb.setup(timeout=120)
        print([xb.dist.all_reduce(xb.rank + 1) for xb in backends])
    """
    for done in run_together(
        [sys.executable, write(tmp_path / "job.py", source)], rank_environments(2)
    ):
        assert (done.code, done.output.splitlines()[-1]) == (0, "[3, 3]"), done.output
