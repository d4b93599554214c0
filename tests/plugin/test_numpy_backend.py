"""The example backend, installed as a package of its own."""

import numpy as np

import xbackend
from programs import run


def test_it_is_found_by_its_entry_point():
    xb = xbackend.get()
    assert (xb.name, xb.capabilities, xbackend.available()) == ("numpy", {"core"}, ["numpy"])
    assert xbackend.get(like={"x": np.ones(1)}) is xb


def test_it_passes_the_contract_from_any_folder(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    done = run("-m", "xbackend", "check", cwd=tmp_path)
    assert done.code == 0, done.output
    assert " passed" in done.output
    assert [path.name for path in tmp_path.iterdir()] == ["pytest.ini"]


def test_metrics_need_only_the_core():
    metrics = xbackend.Metrics(xbackend.get())
    metrics.update({"loss": np.array(1.0)}, n=3)
    metrics.update({"loss": 5})
    assert metrics.compute() == {"loss": 2}
