"""torch's own objects, and its GPU decisions with faked device counts."""

import sys

import pytest
import torch
from torch import nn

import xbackend
from programs import python, write
from xbackend._backend import Backend, runtime_of
from xbackend._runtime import Runtime
from xbackend.testing import check_resume
from xbackend.testing._local_jobs import rank_environments, run_together
from xbackend_torch.dist import transport

xb = xbackend.get("torch")


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)], enforce_sorted=False)
    moved = xb.move({"x": packed}, "meta", dtype=torch.float64)["x"]
    assert (moved.data.is_meta, moved.data.dtype, moved.batch_sizes.is_cpu) == (
        True,
        torch.float64,
        True,
    )
    assert xb.move(packed, "cpu") is not packed


def test_the_result_of_max_is_a_container():
    assert xb.move(torch.ones(2, 2).max(0), "meta").indices.is_meta


def test_what_holds_no_data_is_named():
    for tensor in (torch.ones(1, device="meta"), torch.ones(1).to_sparse()):
        with pytest.raises(TypeError, match=r"batch\['x'\] cannot be converted"):
            xb.to_numpy({"x": tensor})


@pytest.mark.parametrize(("count", "expected"), [(4, "cuda:2"), (1, "cuda:0")])
def test_a_gpu_is_chosen_and_batches_go_there_without_blocking(monkeypatch, count, expected):
    made_current, moves = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    for name, value in {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)

    class Spy(torch.Tensor):
        def to(self, device, dtype, non_blocking):
            moves.append((str(device), non_blocking))

    fresh = Backend(Runtime(runtime_of(xb).loaded._replace(capabilities=frozenset({"core"}))))
    assert fresh.device == fresh.setup("gpu") == expected
    assert made_current == [int(expected[-1])]
    spy = torch.empty(1, device="meta").as_subclass(Spy)
    fresh.move(spy), fresh.move(spy, torch.device("cuda"), non_blocking=False)
    fresh.move(spy, "cpu", non_blocking=True)
    assert moves == [(expected, True), (expected, False), ("cpu", False)]
    assert (transport(fresh.device), transport(xbackend.Device("cpu"))) == ("nccl", "gloo")


def test_tf32_switch():
    for wanted, expected in ((True, True), (None, True), (False, False)):
        xb.setup(tf32=wanted)
        assert torch.backends.cuda.matmul.allow_tf32 is torch.backends.cudnn.allow_tf32 is expected


def test_set_lr_follows_changes_made_by_others():
    first, second, third = (nn.Parameter(torch.ones(1)) for _ in range(3))
    optimizer = torch.optim.SGD([{"params": [first], "lr": 0.4}, {"params": [second], "lr": 0.1}])
    xb.train.set_lr(optimizer, 0.2)
    optimizer.add_param_group({"params": [third], "lr": 0.4})
    optimizer.param_groups[1]["lr"] = 0.1
    xb.train.set_lr(optimizer, 0)
    xb.train.set_lr(optimizer, 1)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([1, 0.5, 2])


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize(
    ("kind", "scheduler"),
    [
        ("SGD", lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [2, 4, 5])),
        ("AdamW", lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9)),
        *(
            (kind, lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 9))
            for kind in ("RMSprop", "Adagrad", "NAdam", "ASGD", "Adafactor")
        ),
    ],
)
def test_native_optimizers_and_schedulers_resume(kind, scheduler):
    def build():
        model = nn.Sequential(Counting(3, 3), nn.Dropout(), nn.Linear(3, 1))
        groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
        optimizer = getattr(torch.optim, kind)(groups, lr=0.01)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler(optimizer)}

    def step(job):
        job["model"](torch.randn(4, 3)).square().mean().backward()
        xb.train.step(job["optimizer"])
        job["scheduler"].step()

    check_resume(xb, build, step)


def test_wrappers_that_need_a_group(tmp_path):
    script = write(
        tmp_path / "job.py",
        f"""
        import pytest, torch, xbackend
        from torch import nn
        from torch.distributed.fsdp import FullyShardedDataParallel

        xb = xbackend.get()
        xb.setup("cpu", seed=0)
        model = nn.Linear(4, 4)
        compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert xb.unwrap(compiled) is model and xb.train.wrap(compiled) is compiled

        model = nn.Linear(4, 4)
        old = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        assert xb.unwrap(torch.compile(old, backend="eager")) is model
        checkpoints = xbackend.Checkpoints(xb, {str(tmp_path / "saved")!r})
        expected = old(torch.ones(4)).detach()
        checkpoints.save(1, {{"model": old}})
        other = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
        checkpoints.restore({{"model": other}})
        assert torch.equal(other(torch.ones(4)), expected)
        optimizer = torch.optim.Adam(old.parameters())
        with pytest.raises(xbackend.UnsupportedError, match="FSDP1"):
            checkpoints.save(2, {{"model": old, "optimizer": optimizer}})
        with pytest.raises(xbackend.UnsupportedError, match="FSDP1"):
            xb.train.step(optimizer, clip_norm=1)

        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
        if torch.__version__ < "2.7":
            with pytest.raises(xbackend.UnsupportedError, match="needs a GPU"):
                xb.train.wrap(stack, "fsdp")
            raise SystemExit
        sharded = xb.train.wrap(stack, "fsdp")
        assert all(hasattr(block, "reshard") for block in sharded.layers)
        sharded(torch.ones(1, 2, 4)).sum().backward()
        assert xb.train.step(xb.train.optimizer(sharded, "adamw", lr=0.1), clip_norm=1) >= 0
        """,
    )
    for done in run_together([sys.executable, script], rank_environments(2)):
        assert done.code == 0, done.output


@pytest.mark.parametrize("earlier", ["tf32", "ieee"])
def test_tf32_wins_over_the_newer_settings(earlier):
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this torch has only the older switches")
    source = f"""
        import torch, xbackend
        backends = torch.backends
        backends.fp32_precision = backends.cudnn.fp32_precision = {earlier!r}
        xbackend.get("torch").setup(tf32={earlier != "tf32"})
        operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        print({{each.fp32_precision for each in operations}}, torch.get_float32_matmul_precision())
    """
    assert ("{'ieee'} highest" if earlier == "tf32" else "{'tf32'} high") in python(source)
