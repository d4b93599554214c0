"""Search for a learning rate with Ray Tune, on Paddle. It needs the `ray` extra, and no torch.

    python examples/tune_sweep.py --out runs/sweep

Each trial fits a line. `{job}` gives it a folder of its own, which it finds again after a restart.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
from ray import tune

import xbackend

EPOCHS = 5


def trial(config):
    import paddle  # here, so that only the trials load it

    xb = xbackend.get("paddle")
    xb.setup(seed=0)
    inputs = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
    samples = [(x, x @ np.float32([[2], [-1], [0.5]])) for x in inputs]
    loader = xbackend.Loader(xb, samples, 32, shuffle=True)
    model = xb.train.wrap(paddle.nn.Linear(3, 1))
    optimizer = xb.train.optimizer(model, "sgd", lr=config["lr"])
    objects = {"model": model, "optimizer": optimizer, "loader": loader}

    with xbackend.Run(xb, config["out"] + "/{job}") as run:
        checkpoints = xbackend.Checkpoints(xb, run.dir / "checkpoints", keep=1)
        restored = checkpoints.restore(objects)
        for epoch in range(restored.step + 1 if restored else 1, EPOCHS + 1):
            metrics = xbackend.Metrics(xb)
            for x, y in loader:
                loss = paddle.nn.functional.mse_loss(model(x), y)
                loss.backward()
                xb.train.step(optimizer)
                metrics.update({"loss": loss})
            means = metrics.compute()
            run.log(epoch, means)
            checkpoints.save(epoch, objects)
            tune.report(means)


def sweep(out, rates=(0.001, 0.01, 0.1)):
    """Run one trial for each rate, and return the best."""
    out = Path(out).absolute()  # Tune moves each trial into a working folder of its own
    results = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search(list(rates)), "out": str(out)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(name="tune", storage_path=str(out), verbose=0),
    ).fit()
    return results.get_best_result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/sweep", help="the folder for all trials")
    out = parser.parse_args().out
    ray.init(include_dashboard=False)
    best = sweep(out)
    print(f"The best rate is {best.config['lr']}, with a loss of {best.metrics['loss']:.2g}.")
