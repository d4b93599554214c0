"""The small job that the contract for checkpoints saves and restores."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import xbackend
from xbackend.testing._contract.base import Contract, offered
from xbackend.testing._contract.core import draws
from xbackend.testing._contract.samples import Noisy


class Holder:
    """A user's own object with a state."""

    def __init__(self, state: Any = None) -> None:
        self.state = state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


class CheckpointJobs(Contract):
    """Builds and trains the job."""

    def _network(self, width: int = 4, outputs: int = 3) -> Any:
        harness = self.harness
        first, last = (
            np.random.randn(*shape).astype("f") for shape in ((width, 4), (outputs, width))
        )
        layers = [
            offered(harness.linear(first, first[:, 0].copy()), "linear layer"),
            offered(harness.batch_norm(width), "batch norm"),
            harness.linear(last, last[:, 0].copy()),
        ]
        return offered(harness.sequential(*layers), "sequence of layers")

    def _job(
        self, name: str = "adamw", strategy: str = "ddp", model: Any = None, **options: Any
    ) -> Any:
        xb, harness = self.xb, self.harness
        self.needs("train", "data")
        try:
            model = xb.train.wrap(self._network() if model is None else model, strategy)
        except xbackend.UnsupportedError as error:
            if strategy == "fsdp" and xb.device.type == "cpu":
                pytest.skip(str(error))
            raise
        options = {"lr": 0.1, "weight_decay": 0.1, "no_decay": ["bias"], **options}
        return {
            "model": model,
            "optimizer": xb.train.optimizer(model, name, **options),
            "loader": xbackend.Loader(
                xb,
                Noisy(harness, 40),
                global_batch_size=12,
                shuffle=True,
                seed=0,
                num_workers=int(name == "adam"),
            ),
            "metrics": xbackend.Metrics(xb),
        }

    def _step(self, job: Any) -> float:
        batch = self.xb.move(next(xbackend.repeat(job["loader"])), dtype="float32")
        output = job["model"](batch * (1 + sum(draws(self.harness)) / 10))
        loss = (output * output).mean()
        loss.backward()
        self.xb.train.step(job["optimizer"], clip_norm=1)
        job["metrics"].update({"loss": loss})
        return float(self.xb.to_numpy(loss))

    def _weights(self, job: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            xbackend.save_weights(job["model"], path := Path(folder, "weights.safetensors"))
            return {key: value.tolist() for key, value in xbackend.read_weights(path).items()}

    @contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as own:
            yield Path(self.xb.dist.broadcast(own))
            self.xb.dist.barrier()
