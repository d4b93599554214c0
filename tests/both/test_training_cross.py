"""An average and a scaler from one framework, resumed on the other."""

import importlib

import numpy as np
import pytest

import xbackend

X = np.random.RandomState(0).randn(5, 4).astype("float32")


def build(xb):
    nn = importlib.import_module(xb.name).nn
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    return {
        "model": model,
        "optimizer": xb.train.optimizer(model, "sgd", lr=0.1, momentum=0.5),
        "average": xb.train.average(model, 0.8),
        "scaler": xb.train.scaler(initial=64, growth_interval=3),
    }


def train(xb, job, steps):
    for _ in range(steps):
        job["scaler"].scale(((job["model"](xb.to_tensor(X)) - 1) ** 2).mean()).backward()
        xb.train.step(job["optimizer"], scaler=job["scaler"])
        job["scaler"].update()
        job["average"].update()
    return xb.to_numpy(job["average"].model(xb.to_tensor(X))), job["scaler"].value


@pytest.mark.parametrize("names", [("torch", "paddle"), ("paddle", "torch")])
def test_an_average_and_a_scaler_cross(tmp_path, names):
    first, second = map(xbackend.get, names)
    job = build(first)
    train(first, job, 4)
    xbackend.Checkpoints(first, tmp_path).save(4, job)
    expected, factor = train(first, job, 2)
    job = build(second)
    xbackend.Checkpoints(second, tmp_path).restore(job)
    found, resumed_factor = train(second, job, 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert resumed_factor == factor == 256
