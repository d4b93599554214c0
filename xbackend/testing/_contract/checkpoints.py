"""The state group's contract for checkpoints, for backends that also train and load data."""

from __future__ import annotations

import math
import time
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import xbackend
from xbackend import Checkpoints
from xbackend._storage.drafts import LocalDraft
from xbackend.testing._contract.base import on_ranks, refused
from xbackend.testing._contract.checkpoint_jobs import Holder
from xbackend.testing._contract.checkpoint_options import CheckpointOptionsContract
from xbackend.testing._resume_check import check_resume


class CheckpointContract(CheckpointOptionsContract):
    """`Checkpoints` and `check_resume`."""

    @pytest.mark.parametrize(
        ("name", "momentum"), [("sgd", 0), ("sgd", 0.9), ("adam", 0), ("adamw", 0)]
    )
    def test_resumes_bit_for_bit(self, name: str, momentum: float, tmp_path: Path) -> None:
        checkpoints = Checkpoints(self.xb, tmp_path / "new")
        job = self._job(name, momentum=momentum, groups=[{"params": "^2", "lr_scale": 0.5}])
        assert checkpoints.restore(job) is None
        checkpoints.save(0, job)
        expected = [self._step(job) for _ in range(2)]
        self.xb.train.set_lr(job["optimizer"], 0.05)
        checkpoints.save(2, job)
        expected += [self._step(job) for _ in range(4)]
        other: dict[str, Any] = {"lr": 9, "weight_decay": 0.5, "betas": (0.5, 0.5), "eps": 1}
        job = self._job(name, momentum=momentum / 2, groups=[{"params": "^2"}], **other)
        assert checkpoints.restore(job) == xbackend.Restored(2, None, exact=True)
        assert [self._step(job) for _ in range(4)] == expected[2:]
        checkpoints.restore(job, step=0)  # from before there were any moments
        assert [self._step(job) for _ in range(2)] == expected[:2]

    def test_state_keeps_its_types(self, tmp_path: Path) -> None:
        plain = {1: (2, -math.inf), "c": Counter({3: 1}), "n": np.float32(0.5)}
        checkpoints = Checkpoints(self.xb, tmp_path)
        state = {**plain, "t": [self.tensor([1, 2], "int16")]}
        checkpoints.save(
            1, {"own": Holder(state), "other": Holder()}, extra={"a": np.eye(2), **plain}
        )
        holder, before = Holder(), self.xb.rng_state()
        restored = checkpoints.restore({"own": holder}, rng=False)
        assert restored is not None
        assert (restored.exact, self.xb.rng_state()) == (False, before)
        assert restored.extra.pop("a").tolist() == [[1, 0], [0, 1]]
        (tensor,) = holder.state.pop("t")
        assert (self.values(tensor), self.dtype(tensor)) == ([1, 2], "int16")
        assert repr(restored.extra) == repr(holder.state) == repr(plain)

    def test_what_cannot_be_stored_writes_nothing(self, tmp_path: Path) -> None:
        checkpoints, job = Checkpoints(self.xb, tmp_path / "new"), self._job()
        with refused(TypeError, r"objects\['own'\].state_dict\(\)\['f'\]\[0\]"):
            checkpoints.save(1, {**job, "own": Holder({"f": [print]})})
        with refused(TypeError, r"extra\['when'\]"):
            checkpoints.save(1, job, extra={"when": object()})
        with refused(TypeError, r"objects\['epoch'\].*extra="):
            checkpoints.save(1, {**job, "epoch": 3})
        with refused(ValueError, r"objects\['optimizer'\].*pass its model"):
            checkpoints.save(1, {"optimizer": job["optimizer"]})
        assert not list(tmp_path.iterdir())

    def test_a_failed_restore_changes_nothing(self, tmp_path: Path) -> None:
        class Fussy(Holder):
            def load_state_dict(self, state: Any) -> None:
                self.state = 1 / state

        checkpoints, job = Checkpoints(self.xb, tmp_path), self._job()
        self._step(job)
        checkpoints.save(1, {**job, "a": Holder("saved"), "z": Holder(0)})
        for job, words in (
            (self._job(model=self._network(width=5)), "do not fit"),
            (self._job("adam"), "saved from adamw, but it is adam now"),
            (self._job(no_decay=()), "does not fit the checkpoint"),
            ({**self._job(), "z": Fussy(1)}, r"objects\['z'\] refused"),
            ({**self._job(), "modle": Holder()}, "Did you mean 'model'"),
        ):
            job["a"] = Holder("live")
            before = (self._weights(job), job["loader"].state_dict(), self.xb.rng_state())
            with refused(ValueError, words):
                checkpoints.restore(job)
            assert (self._weights(job), job["loader"].state_dict(), self.xb.rng_state()) == before
            assert job["a"].state == "live"

    def test_load_weights_takes_a_checkpoint(self, tmp_path: Path) -> None:
        saved, fresh = {"model": self._network()}, {"model": self._network()}
        Checkpoints(self.xb, tmp_path).save(1, saved)
        xbackend.load_weights(fresh["model"], tmp_path)
        assert self._weights(fresh) == self._weights(saved)

    def test_check_resume_names_what_differs(self) -> None:
        class Forgetful(Holder):
            calls = 0

        def step(job: Any) -> None:
            next(iter(job["loader"]))
            job["own"].calls += 1
            job["own"].state = {"seen": job["own"].calls}

        self._job()
        check_resume(self.xb, self._job, self._step)
        check_resume(self.xb, self._job, lambda job: next(iter(job["loader"])), steps=10)
        with refused(AssertionError, r"after step 4, first in objects\['own'\]\['seen'\]"):
            check_resume(self.xb, lambda: {**self._job(), "own": Forgetful()}, step)

    @on_ranks
    def test_every_rank_resumes_bit_for_bit(self) -> None:
        self.xb.seed(0, per_rank=True)
        check_resume(self.xb, self._job, self._step)

    @on_ranks
    def test_a_sharded_job_resumes_bit_for_bit(self) -> None:
        check_resume(self.xb, lambda: self._job(strategy="fsdp"), self._step)

    @on_ranks
    def test_trained_weights_that_differ_between_ranks_get_a_warning(self) -> None:
        job = self._job()
        self._step(job)
        own = self.linear(np.ones((1, 1), "f"), np.full(1, self.xb.rank == 1, "f"))
        with self._shared_folder() as folder:
            checkpoints = Checkpoints(self.xb, folder)
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                checkpoints.save(1, job)
            with pytest.warns(RuntimeWarning, match=r"objects\['head'\].*differ.*'bias'"):
                checkpoints.save(2, {"head": own})

    @on_ranks
    def test_a_failure_on_one_rank_raises_on_all(self) -> None:
        xb = self.xb
        with self._shared_folder() as folder:
            checkpoints = Checkpoints(xb, folder)
            with refused(TypeError, "Cannot store"):
                checkpoints.save(1, {"own": Holder(print if xb.rank == 1 else 0)})
            with refused(ValueError, "Pass the same on every rank"):
                checkpoints.save(xb.rank, {})
            (folder / "file").touch()
            with refused(OSError, "save step 1"):
                Checkpoints(xb, folder / "file" / "below").save(1, {})
            assert checkpoints.steps() == []

    @on_ranks
    def test_all_ranks_fall_back_to_the_same_step(self) -> None:
        xb = self.xb
        with self._shared_folder() as folder:
            checkpoints, holder = Checkpoints(xb, folder), Holder()
            for step in (9, 10):
                checkpoints.save(step, {"own": Holder(np.full(99, step + xb.rank))})
            if xb.is_main:
                shard = max(folder.glob("*/*own*.safetensors"))
                shard.write_bytes(shard.read_bytes()[:-1] + b"x")
            with (
                pytest.warns(RuntimeWarning, match="step 10 is corrupt")
                if xb.is_main
                else nullcontext()
            ):
                restored = checkpoints.restore({"own": holder})
            assert (restored and restored.step, holder.state[0]) == (9, 9 + xb.rank)
            with refused(ValueError, "step 10 is corrupt"):
                checkpoints.restore({"own": holder}, step=10)

    @on_ranks
    def test_a_slow_save_outlasts_the_timeout(self) -> None:
        write = LocalDraft.write

        def slow(draft: LocalDraft, files: Any) -> Any:
            time.sleep(1.5 * (self.xb.rank == 1))
            return write(draft, files)

        with self._shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalDraft, "write", slow)
            self.xb.setup(self.xb.device, timeout=2)
            try:
                Checkpoints(self.xb, folder).save(1, {})
            finally:
                self.xb.setup(self.xb.device, timeout=120)
            assert Checkpoints(self.xb, folder).steps() == [1]
