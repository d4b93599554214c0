"""What release 0.1.0 pickled still loads, and works."""

import io
import pickle

import numpy as np
import pytest
from packaging.version import Version

import xbackend
from programs import ROOT, python, selected_backend

FOLDER = ROOT / "tests" / "fixtures" / "pickles-v1"
xb = xbackend.get(selected_backend())
PICKLES = pickle.loads((FOLDER / f"{xb.name}.pickle").read_bytes())
pytestmark = pytest.mark.skipif(
    xb.name == "paddle" and Version(xb.version) < Version("3.3"),
    reason="the samples hold tensors as Paddle 3.3 pickles them, which no older Paddle reads",
)


class Relocating(pickle.Unpickler):
    """Points the samples' paths, which begin with /fixtures, at this checkout."""

    def find_class(self, module, name):
        if name == "PosixPath":
            return lambda root, *parts: ROOT.joinpath("tests", *parts)
        return super().find_class(module, name)


def old(name):
    return Relocating(io.BytesIO(PICKLES[name])).load()


def batches(loader):
    return [xb.to_numpy(batch).tolist() for batch in loader]


def test_a_process_that_has_imported_nothing_loads_them_all():
    source = f"""
        import pickle
        pickles = pickle.load(open({str(FOLDER / f"{xb.name}.pickle")!r}, "rb"))
        print("loaded", len([pickle.loads(each) for each in pickles.values()]))
    """
    assert f"loaded {len(PICKLES)}" in python(source)


def test_the_backend_and_functions_are_todays():
    assert old("xb") is xb
    assert old("seed_worker") == xb.seed_worker
    assert (old("get"), old("load_weights")) == (xbackend.get, xbackend.load_weights)


def test_sources():
    assert list(old("shard")) == [0, 1, 2, 3, 4]
    assert (len(old("dataset")), old("dataset")[1]) == (2, 8)
    assert batches(old("stream_loader")) == [[0, 1], [2, 3]]
    assert batches(old("sampled_loader")) == [[7, 5], [6]]


def test_a_loader_keeps_its_place():
    def new():
        return xbackend.Loader(xb, list(range(10)), batch_size=2, shuffle=True, seed=3)

    resumed = new()
    resumed.load_state_dict(old("loader").state_dict())
    assert batches(resumed) == batches(new())[2:]
    assert batches(old("loader")) == batches(new())


def test_metrics_go_on():
    metrics = old("metrics")
    metrics.update({"loss": xb.to_tensor(6.0), "accuracy": 1.0}, n=1)
    assert metrics.compute() == {"accuracy": 0.625, "loss": 3}


def test_frozen_norms_stay_frozen():
    model = old("frozen_norms")
    model.train()
    assert xb.train.frozen_norms(model) == ["1"]
    output = xb.to_numpy(model(xb.to_tensor(np.ones((2, 2), "f"))))
    np.testing.assert_allclose(output, [[3, 7]] * 2, rtol=1e-4)


def test_plain_values():
    assert old("places") == ((0, 1, 0, 1, 0, "single"), (0, 1, 0, 1), "cpu")
    assert old("description") == ((2,), "int64", "cpu")
    assert [schedule(2) for schedule in old("schedules")] == pytest.approx([0.5, 6, 0.5])
    assert isinstance(old("error"), ValueError)


def test_reports_and_traces():
    report, comparison = old("report"), old("comparison")
    assert not report.ok
    assert "0.weight" in str(report)
    assert not comparison.ok
    assert "(model)" in str(comparison)
    assert old("trace")["(model)"]["0"].tolist() == [[3, 7]]


def test_checkpoints():
    assert old("checkpoints").steps() == [3]
    assert old("checkpoints").restore({}, rng=False).step == old("restored").step == 3
