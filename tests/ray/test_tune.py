"""Each of Tune's trials is a job of one process, with a folder of its own."""

import json
import runpy

from ray import tune

import xbackend
from programs import ROOT
from xbackend._run.directory import job_id


def test_the_example_sweep(tmp_path):
    example = runpy.run_path(ROOT / "examples" / "tune_sweep.py")
    best = example["sweep"](tmp_path)
    assert best.config["lr"] == 0.1
    assert best.metrics["loss"] < 1e-4
    histories = {
        path.parent.name: [json.loads(line) for line in path.read_text().splitlines()]
        for path in tmp_path.glob("*/metrics.jsonl")
    }
    assert [[row["step"] for row in rows] for rows in histories.values()] == [[1, 2, 3, 4, 5]] * 3
    assert histories[best.metrics["trial_id"]][-1]["loss"] == best.metrics["loss"]


def test_trials_of_a_class_are_told_apart(tmp_path):
    class Trial(tune.Trainable):
        def step(self):
            return {"job": job_id(), "size": xbackend.topology().world_size, "done": True}

    results = tune.Tuner(
        Trial,
        tune_config=tune.TuneConfig(num_samples=2),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    assert [result.metrics["size"] for result in results] == [1, 1]
    assert [result.metrics["trial_id"] in result.metrics["job"] for result in results] == [True] * 2
