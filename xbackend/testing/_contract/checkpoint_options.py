"""The contract for the options of `Checkpoints`: background saves, scores, and other names."""

from __future__ import annotations

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import xbackend
from xbackend import Checkpoints
from xbackend._backend import runtime_of
from xbackend._dist.ranks import Ranks
from xbackend._storage.drafts import LocalDraft
from xbackend.testing._contract.base import needs_api, on_ranks, refused
from xbackend.testing._contract.checkpoint_jobs import CheckpointJobs, Holder


class CheckpointOptionsContract(CheckpointJobs):
    """What goes beyond a plain save and restore."""

    def _check_a_background_save(self, folder: Path, strategy: str) -> None:
        job, write, may_write = self._job(strategy=strategy), LocalDraft.write, threading.Event()
        own = Holder(np.zeros(3))
        self._step(job)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalDraft, "write", lambda *a: may_write.wait(60) and write(*a))
            path = Checkpoints(self.xb, folder).save(1, {**job, "own": own}, wait=False)
            own.state += 1
            expected = [self._step(job) for _ in range(2)]
            assert not Path(path).exists()
            if self.xb.world_size > 1:
                self.xb.dist.barrier()
            may_write.set()
            job = self._job(strategy=strategy)
            assert Checkpoints(self.xb, folder).restore({**job, "own": own})
        assert [self._step(job) for _ in range(2)] == expected
        assert (own.state.tolist(), list(folder.iterdir())) == ([0, 0, 0], [Path(path)])

    def _check_a_failure_in_the_background(self, folder: Path, failing: int) -> None:
        def full(*_: Any) -> None:
            raise OSError("the disk is full")

        checkpoints, objects = Checkpoints(self.xb, folder), {"own": Holder(1)}
        checkpoints.save(1, objects)
        with pytest.MonkeyPatch.context() as patch:
            if self.xb.rank == failing:
                patch.setattr(LocalDraft, "write", full)
            for call in (
                checkpoints.wait,
                lambda: checkpoints.save(3, objects),
                lambda: checkpoints.restore(objects),
            ):
                checkpoints.save(2, objects, wait=False)
                with refused(OSError, "save step 2.*the disk is full"):
                    call()
            with refused(OSError, "save step 2.*the disk is full"):
                checkpoints.save(2, objects)
        checkpoints.save(4, objects)
        assert sorted(path.name[-1] for path in folder.iterdir()) == ["1", "4"]

    def _check_trainable_only(self, folder: Path, strategies: tuple[str, str]) -> None:
        def build(strategy: str, seed: int) -> Any:
            np.random.seed(seed)
            model = self._network(width=64)
            self.xb.train.set_trainable(next(iter(model.children())), False)
            return self._job(strategy=strategy, model=model)

        self.needs("train")
        checkpoints, job = Checkpoints(self.xb, folder), build(strategies[0], 0)
        self._step(job)
        stored = xbackend.read_weights(checkpoints.save(1, job, trainable_only=True))
        assert not {"0.weight", "0.bias"} & stored.keys()
        assert {"1.running_mean", "2.weight"} <= stored.keys()
        expected = self._step(job), self._step(job)
        job = build(strategies[1], 1)
        with refused(ValueError, "other frozen weights.*'0.weight'"):
            checkpoints.restore(job)
        with pytest.warns(RuntimeWarning, match="other frozen weights"):
            checkpoints.restore(job, strict=False)
        checkpoints.restore(job := build(strategies[1], 0))
        assert (self._step(job), self._step(job)) == pytest.approx(expected, rel=1e-4)

    def test_training_goes_on_during_a_background_save(self, tmp_path: Path) -> None:
        self._check_a_background_save(tmp_path, "ddp")

    def test_a_background_failure_is_raised_by_the_next_call(self, tmp_path: Path) -> None:
        self._check_a_failure_in_the_background(tmp_path, 0)

    def test_trainable_only_checks_the_frozen_weights(self, tmp_path: Path) -> None:
        self._check_trainable_only(tmp_path, ("ddp", "ddp"))

    def test_the_best_step_is_kept_and_restored(self, tmp_path: Path) -> None:
        for step, score in enumerate([self.tensor(0.5), np.float32(0.75), math.nan, 0]):
            checkpoints = Checkpoints(self.xb, tmp_path, keep=1, keep_best=1, mode="max")
            checkpoints.save(step, {}, score=score, extra=step)
        restored = checkpoints.restore({}, step="best")
        assert (checkpoints.steps(), restored and restored.extra) == ([1, 3], 1)
        with refused(TypeError, "score must be a number"):
            checkpoints.save(5, {}, score="0.1")
        with refused(ValueError, "Did you mean 'best'"):
            checkpoints.restore({}, step="bets")  # type: ignore[arg-type]

    def test_a_rollback_after_weights_that_are_not_finite(self, tmp_path: Path) -> None:
        checkpoints, job = Checkpoints(self.xb, tmp_path, keep=1), self._job()
        self._step(job)
        checkpoints.save(1, job)
        expected = self._step(job)

        def poison() -> None:
            batch = self.xb.move(self.tensor(np.eye(4)))
            (job["model"](batch) * math.inf).sum().backward()

        poison()
        self.xb.train.step(job["optimizer"])
        for step in (2, 3):
            with pytest.warns(RuntimeWarning, match=r"not finite, such as '.*' in objects\['model"):
                checkpoints.save(step, job)
        assert checkpoints.steps() == [1, 3]
        poison()
        checkpoints.restore(job, step=1)
        assert self._step(job) == expected
        assert math.isfinite(self._step(job))

    def _check_stale_gradients(self, folder: Path, strategy: str) -> None:
        checkpoints, job = Checkpoints(self.xb, folder), self._job("sgd", strategy)
        objects = {"model": job["model"], "loader": job["loader"]}
        checkpoints.save(1, objects)
        expected = [self._step(job) for _ in range(2)]
        with self.xb.train.no_sync(job["model"]):
            (job["model"](self.xb.move(self.tensor(np.eye(4)))) * math.inf).sum().backward()
        checkpoints.restore(objects)
        assert [self._step(job) for _ in range(2)] == expected

    @needs_api(2)
    def test_a_model_restored_without_its_optimizer_loses_its_gradients(
        self, tmp_path: Path
    ) -> None:
        self._check_stale_gradients(tmp_path, "ddp")

    @needs_api(2)
    @on_ranks
    def test_a_restore_drops_gradients_that_are_not_yet_reduced(self) -> None:
        for strategy in ("ddp", "fsdp"):
            with self._shared_folder() as folder:
                self._check_stale_gradients(folder, strategy)

    def test_moments_follow_renamed_and_transformed_weights(self, tmp_path: Path) -> None:
        checkpoints, job = Checkpoints(self.xb, tmp_path), self._job()
        self._step(job)
        checkpoints.save(1, job)
        expected = [self._step(job) for _ in range(3)]
        job = self._job(model=self.harness.sequential(self._network()))
        with refused(ValueError, "rename="):
            checkpoints.restore(job)
        # The loss is a mean over the outputs, so their order does not matter.
        restored = checkpoints.restore(job, rename={"^": "0."}, transform={"^2": lambda a: a[::-1]})
        assert restored is not None
        assert restored.reports["model"].ok
        assert [self._step(job) for _ in range(3)] == pytest.approx(expected, rel=1e-4)
        with refused(ValueError, "matches none"):
            checkpoints.restore(job, rename={"^": "0."}, transform={"nothing": np.transpose})

    def test_a_change_in_what_is_frozen_gets_a_warning(self, tmp_path: Path) -> None:
        checkpoints, job = Checkpoints(self.xb, tmp_path), self._job()
        checkpoints.save(1, job)
        self.xb.train.set_trainable(next(iter(job["model"].children())), False)
        with pytest.warns(RuntimeWarning, match="2 weights .* model/0.bias is frozen now"):
            checkpoints.restore(job)

    def test_a_new_head_starts_afresh(self, tmp_path: Path) -> None:
        checkpoints, job = Checkpoints(self.xb, tmp_path), self._job()
        self._step(job)
        old = xbackend.read_weights(checkpoints.save(1, job), key="optimizer")
        job = self._job(model=self._network(outputs=5))
        head = self._weights(job)["2.weight"]
        restored = checkpoints.restore(job, strict=False)
        assert restored is not None
        assert restored.reports["model"].mismatched == ["2.weight", "2.bias"]
        assert self._weights(job)["2.weight"] == head
        new = xbackend.read_weights(checkpoints.save(2, job), key="optimizer")
        assert set(new) == {key for key in old if not key.startswith("model/2.")}
        assert all(np.array_equal(new[key], old[key]) for key in new)
        assert math.isfinite(self._step(job))

    @on_ranks
    def test_every_rank_trains_during_a_background_save(self) -> None:
        with self._shared_folder() as folder:
            self._check_a_background_save(folder, "ddp")

    @on_ranks
    def test_a_background_failure_on_one_rank_raises_on_all(self) -> None:
        for failing in (0, 1):
            with self._shared_folder() as folder:
                self._check_a_failure_in_the_background(folder, failing)

    @needs_api(2)
    @on_ranks
    def test_shards_are_saved_in_the_background_and_without_frozen_weights(self) -> None:
        with self._shared_folder() as folder:
            self._check_a_background_save(folder, "fsdp")
        for strategies in (("fsdp", "ddp"), ("ddp", "fsdp")):
            with self._shared_folder() as folder:
                self._check_trainable_only(folder, strategies)

    @needs_api(2)
    @on_ranks
    def test_replicated_state_is_divided_among_the_ranks(self) -> None:
        layers = [self._network(width=512, outputs=4) for _ in range(3)]
        job, hooks = self._job(model=self.harness.sequential(*layers)), runtime_of(self.xb).hooks
        self._step(job)
        to_numpy, copies = hooks.xb_to_numpy, list[int]()

        def counted(tensors: list[Any]) -> Any:
            arrays = to_numpy(tensors=tensors)
            copies.extend(array.nbytes for array in arrays if array.dtype == np.float32)
            return arrays

        with self._shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(hooks, "xb_to_numpy", counted)
            path = Path(Checkpoints(self.xb, folder).save(1, job))
            sizes = {file.name: file.stat().st_size for file in path.glob("*.safetensors")}
        own, share = [n for name, n in sizes.items() if ".r00001." in name], 1 / self.xb.world_size
        assert sum(own) / sum(sizes.values()) == pytest.approx(share, abs=0.1)
        assert sum(copies) / sum(sizes.values()) < share + 0.1

    @on_ranks
    def test_the_exchanges_do_not_grow_with_the_tensors(self) -> None:
        gather, counts = Ranks.gather, []
        for depth in (1, 5):
            layers = [self._network(outputs=4) for _ in range(depth)]
            job, calls = (
                self._job(strategy="fsdp", model=self.harness.sequential(*layers)),
                list[Any](),
            )
            self._step(job)
            with self._shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
                patch.setattr(Ranks, "gather", lambda *a, c=calls: c.append(a) or gather(*a))
                Checkpoints(self.xb, folder).save(1, job)
            counts.append(len(calls))
        assert 0 < counts[0] == counts[1]

    @on_ranks
    def test_ranks_that_do_not_see_the_folder_send_their_files_to_rank_0(self) -> None:
        self.xb.seed(0, per_rank=True)
        for wait in (True, False):
            job = self._job()
            self._step(job)
            with self._shared_folder() as folder:
                checkpoints = Checkpoints(self.xb, folder)
                with pytest.MonkeyPatch.context() as patch:
                    if not self.xb.is_main:
                        patch.setattr(LocalDraft, "is_open", lambda _: False)
                        patch.setattr(LocalDraft, "write", None)
                    checkpoints.save(1, job, wait=wait)
                    checkpoints.wait()
                expected = self._step(job)
                checkpoints.restore(job := self._job())
                assert self._step(job) == expected
