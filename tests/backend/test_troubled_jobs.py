"""Stopped, slow and failing ranks, and groups that the program made. See `troubled_jobs`."""

import json

import pytest

import troubled_jobs
from programs import run


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    selected = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params["name"] for item in selected]
    done = run(troubled_jobs.__file__, folder, *names, timeout=900)
    assert done.code == 0, done.output
    return folder


@pytest.mark.parametrize("name", troubled_jobs.JOBS)
def test_every_rank_ends_well(outcomes, name):
    codes = json.loads((outcomes / name / "codes.json").read_text())
    logs = {rank: (outcomes / name / f"{rank}.log").read_text() for rank in codes}
    assert set(codes.values()) == {0}, "\n".join([str(codes), *logs.values()])
    if name == "rank_0_finishes_first":
        assert logs["1"] == ""
