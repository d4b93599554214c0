"""A sharded checkpoint resumes at another world size, on another strategy and framework."""

import sys

import pytest

import sharded_job
import simulated_paddle
import xbackend
from xbackend.testing._local_jobs import rank_environments, run_together


def run_job(backend, ranks, width, source, target, **variables):
    command = [sys.executable, sharded_job.__file__, "fsdp", str(width), str(source), str(target)]
    environments = [{**own, "XBACKEND": backend, **variables} for own in rank_environments(ranks)]
    for done in run_together(command, environments, timeout=600):
        assert done.code == 0, done.output


def assert_resumes_in_one_process(folder, width):
    for name in ("torch", "paddle"):
        xb = xbackend.get(name)
        job, checkpoints = sharded_job.build(xb, "ddp", width), xbackend.Checkpoints(xb, folder)
        expected = checkpoints.restore({}, rng=False).extra
        checkpoints.restore(job, step=2)
        losses = [sharded_job.step(xb, job, width) for _ in expected]
        assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.timeout(1500)
def test_shards_pass_from_torch_to_paddle_and_back(tmp_path):
    width, (first, second, third) = 1026, (tmp_path / name for name in "abc")
    run_job("torch", 2, width, tmp_path / "none", first)
    assert_resumes_in_one_process(first, width)
    (first / "step-00000003").rename(first / "aside")
    (tmp_path / "device").mkdir()
    run_job("paddle", 3, width, first, second, **simulated_paddle.variables(tmp_path / "device"))
    sharded_job.assert_same_arrays(first / "step-00000002", second / "step-00000001")
    assert_resumes_in_one_process(second, width)
    (second / "step-00000003").rename(second / "aside")
    run_job("torch", 2, width, second, third)
    sharded_job.assert_same_arrays(second / "step-00000002", third / "step-00000001")
    for folder, ranks in ((first, 2), (second, 3)):
        files = {path.name: path.stat().st_size for path in folder.glob("*2/*.safetensors")}
        own = sum(size for name, size in files.items() if ".r00001." in name)
        assert own / sum(files.values()) == pytest.approx(1 / ranks, abs=0.01)
