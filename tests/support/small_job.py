"""The job behind the stored checkpoint samples. Changing it would invalidate them."""

import importlib

import numpy as np

import xbackend

SAMPLES = np.sin(np.arange(40, dtype="float32")).reshape(10, 4)


def build(xb, strategy=None):
    nn = importlib.import_module(xb.name).nn
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2))
    model = xb.train.wrap(model, strategy) if strategy else model
    groups = [{"params": "^3", "lr_scale": 0.5}]
    return {
        "model": model,
        "optimizer": xb.train.optimizer(model, "adamw", lr=0.05, weight_decay=0.1, groups=groups),
        "loader": xbackend.Loader(xb, SAMPLES, 2, shuffle=True, seed=1),
        "metrics": xbackend.Metrics(xb),
    }


def step(xb, job, batch=None):
    batch = next(xbackend.repeat(job["loader"])) if batch is None else batch
    loss = ((job["model"](batch) - 1) ** 2).mean()
    loss.backward()
    xb.train.step(job["optimizer"])
    job["metrics"].update({"loss": loss})
    return float(xb.to_numpy(loss))
