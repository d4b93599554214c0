"""A backend with only the train hooks of version 1 still trains, and says what it lacks."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import xbackend
from xbackend._backend import Backend, runtime_of
from xbackend._runtime import Runtime
from xbackend.hookspecs.train import TrainHooks


@pytest.fixture
def xb():
    loaded = runtime_of(xbackend.get()).loaded
    specs = {name: spec for name, spec in vars(TrainHooks).items() if name.startswith("xb_")}
    later = {name for name, spec in specs.items() if not hasattr(spec, "xbackend_required")}
    later.discard("xb_accumulate")
    hooks = SimpleNamespace(**{**vars(loaded.hooks), **dict.fromkeys(later, lambda **_: None)})
    return Backend(Runtime(loaded._replace(hooks=hooks, implemented=loaded.implemented - later)))


@pytest.fixture
def model(xb):
    return xb.train.wrap(importlib.import_module(xb.name).nn.Linear(2, 1), sync_norms=True)


def test_it_trains(xb, model):
    before = xb.to_numpy(model.bias).copy()
    model(xb.to_tensor(np.zeros(2, "float32"))).sum().backward()
    norm = xb.train.step(xb.train.optimizer(model, "sgd", lr=1), clip_norm=0.5)
    assert float(norm) == 1
    assert before - xb.to_numpy(model.bias) == pytest.approx(0.5, abs=1e-5)


def test_what_it_lacks_is_named(xb, model):
    optimizer = xb.train.optimizer(model, "sgd", lr=1)
    for hook, call in (
        ("xb_unscale", xb.train.scaler),
        ("xb_unscale", lambda: xb.train.step(optimizer, skip_nonfinite=True)),
        ("xb_autocast_float16", lambda: xb.train.autocast("float16")),
        ("xb_copy_model", lambda: xb.train.average(model)),
    ):
        with pytest.raises(xbackend.UnsupportedError, match=hook):
            call()
