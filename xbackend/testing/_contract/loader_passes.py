"""The data group's contract on a `Loader`'s passes: epochs, looks, threads and lasting workers."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import pickle
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

from xbackend import Loader, repeat
from xbackend._backend import runtime_of
from xbackend._data import order
from xbackend.testing._contract.base import Contract, needs_api, on_ranks, refused, start_method
from xbackend.testing._contract.core import draws
from xbackend.testing._contract.samples import Dated, Faulty, Noisy, NoisyStream, Rotating, Uneven


class LoaderContract(Contract):
    """What the parts of the data group's contract share."""

    def _rows(self, batches: Any) -> list[Any]:
        return [self.values(batch) for batch in batches]


class PassesContract(LoaderContract):
    """Which pass moves a loader, and how far."""

    def _loader(self, kind: str = "indexed", **options: Any) -> Loader:
        """Return a loader of four batches that differ from epoch to epoch."""
        if kind == "sampler":
            sampler = [[0, 1], [2], [3, 4], [5], []]
            return Loader(self.xb, Noisy(self.harness, 6), batch_sampler=sampler, seed=1)
        is_stream, tail = kind in ("stream", "sharded"), "drop" if kind == "drop" else "pad"
        dataset = (NoisyStream if is_stream else Noisy)(self.harness, 9 if kind == "drop" else 8)
        options.update(shuffle=not is_stream, sharded=kind == "sharded", tail=tail, seed=1)
        return Loader(self.xb, dataset, 2, **options)

    @pytest.mark.parametrize("kind", ["indexed", "drop", "sampler", "stream", "sharded"])
    def test_a_pass_that_gave_every_batch_is_full(self, kind: str) -> None:
        loader, twin = self._loader(kind), self._loader(kind)
        for epoch in range(2):
            seen = [(self.values(b), loader.epoch) for _, b in zip(range(4), loader, strict=False)]
            assert seen == [(rows, epoch) for rows in self._rows(twin)]
            assert loader.state_dict() == twin.state_dict()
        kept = []  # iterators that are never dropped
        for _ in range(3):
            kept.append(iter(loader))
            assert self._rows(itertools.islice(kept[-1], 4)) == self._rows(twin)

    @pytest.mark.parametrize("kind", ["indexed", "sampler", "stream"])
    def test_inner_passes_leave_the_outer_one_alone(self, kind: str) -> None:
        loader, twin = self._loader(kind), self._loader(kind)
        for _ in range(2):
            expected = [(self.values(batch), twin.state_dict()) for batch in twin]
            for batch, (rows, state) in zip(loader, expected, strict=True):
                assert self.values(batch) == rows
                next(iter(loader))
                assert loader.state_dict() == state
                assert len(list(loader)) == 4
                kept = iter(loader)
                next(kept)
                assert loader.state_dict() == state
            assert loader.state_dict() == twin.state_dict()

    def test_an_inner_pass_of_repeat_is_whole(self) -> None:
        loader, twin = self._loader(), self._loader()
        for batch, expected in zip(repeat(loader), repeat(twin, batches=7), strict=False):
            assert len(list(loader)) == 4
            assert self.values(batch) == self.values(expected)
            assert loader.state_dict() == twin.state_dict()

    def test_the_dataset_stays_in_the_outer_passes_epoch(self) -> None:
        loader = Loader(self.xb, Dated(), 2)
        for batch in loader:
            assert self.values(batch)[0][1] == 0
            assert [self._rows(loader)[0][0][1] for _ in range(2)] in ([0, 1], [1, 2])

    def test_a_forgotten_iterator_does_not_stop_the_epochs(self) -> None:
        loader, twin = self._loader(), self._loader()
        forgotten = iter(loader)
        next(forgotten)
        for _ in range(3):
            assert self._rows(loader) == self._rows(twin)
        assert loader.state_dict() == twin.state_dict()
        forgotten = iter(loader)
        next(forgotten), next(forgotten)
        with pytest.warns(RuntimeWarning, match="Drop an iterator"):
            assert self._rows(repeat(loader, epochs=3)) == self._rows(repeat(twin, epochs=3))
        del forgotten
        assert loader.state_dict() == twin.state_dict()

    def test_a_look_keeps_a_restored_position(self) -> None:
        loader, whole = self._loader(), self._rows(self._loader())
        list(itertools.islice(loader, 2))
        loader.load_state_dict(loader.state_dict())
        next(iter(loader))
        loader.set_epoch(0)
        assert self._rows(loader) == whole[2:]

    def test_set_epoch_during_a_pass_chooses_the_next(self) -> None:
        loader = self._loader()
        for _ in loader:
            loader.set_epoch(5)
        assert (loader.epoch, loader.state_dict()["position"]) == (5, 0)

    def test_an_epoch_is_sorted_once(self, monkeypatch: pytest.MonkeyPatch) -> None:
        expected, epochs, sort = self._rows(repeat(self._loader(), epochs=2)), [], order.permutation

        def counted(length: int, seed: int, epoch: int) -> Any:
            epochs.append(epoch)
            return sort(length, seed, epoch)

        monkeypatch.setattr(order, "permutation", counted)
        loader = self._loader()
        assert self._rows(next(repeat(loader)) for _ in range(8)) == expected
        assert epochs == [0, 1]

    def test_a_streams_error_comes_after_its_good_batches(self) -> None:
        class Stream:
            def __iter__(self) -> Iterator[int]:
                return map(Faulty(KeyError("gone")).__getitem__, range(8))

        batches = iter(Loader(self.xb, Stream(), 2))
        assert self._rows(itertools.islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(KeyError, match="index 5"):
            next(batches)

    @pytest.mark.parametrize(("sharded", "workers"), [(False, 0), (False, 2), (True, 0)])
    def test_a_stream_that_replays_otherwise_is_noticed(self, sharded: bool, workers: int) -> None:
        def made(turn: int) -> Loader:
            return Loader(self.xb, Rotating(turn), 2, sharded=sharded, num_workers=workers)

        def resumed(turn: int, state: Any) -> Loader:
            loader = made(turn)
            loader.load_state_dict(state)
            return loader

        first = made(0)
        list(itertools.islice(first, 2))
        state = first.state_dict()
        with pytest.warns(RuntimeWarning, match="does not replay alike") as caught:
            list(resumed(1, state))
        assert sum("replay" in str(each.message) for each in caught) == 1
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            again = resumed(0, state)
            next(iter(again))
            assert len(list(resumed(0, again.state_dict()))) == 1
            del state["fingerprint"]  # as the first release wrote it
            assert len(list(resumed(1, state))) == 2

    def test_a_prefetch_thread_is_warned_at_once(self) -> None:
        batches = iter(self._loader())
        with ThreadPoolExecutor(1) as thread, pytest.warns(RuntimeWarning, match="thread"):
            thread.submit(next, batches).result()

    def test_a_loop_that_runs_in_a_thread_is_not_warned(self) -> None:
        def train() -> int:
            self.xb.seed(1)
            return len(list(self._loader()))

        with ThreadPoolExecutor(1) as thread, warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            assert thread.submit(train).result() == 4
        self.xb.seed(0)

    @needs_api(2)
    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_prefetch_thread_can_leave_the_loops_draws_alone(self, workers: int) -> None:
        if workers and not runtime_of(self.xb).implements("xb_start_pool"):
            pytest.skip("this backend starts its workers under the global generators")
        loader = self._loader(num_workers=1) if workers else Loader(self.xb, np.arange(8), 2)
        expected = self._rows(loader)
        loader.set_epoch(0)
        ready: list[Any] = []
        thread = threading.Thread(target=ready.extend, args=(loader,))
        self.xb.seed(5)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            thread.start()
            own = [draws(self.harness)]
            while thread.is_alive():
                thread.join(0.001)
                own.append(draws(self.harness))
        self.xb.seed(5)
        assert own == [draws(self.harness) for _ in own]
        assert self._rows(ready) == expected

    def test_a_state_that_runs_ahead_in_another_thread_is_noticed(self) -> None:
        loader = Loader(self.xb, range(8), 2)
        batches = iter(loader)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(next, batches).result()
        with pytest.warns(RuntimeWarning, match="would skip them"):
            loader.state_dict()

    @pytest.mark.parametrize("kind", ["indexed", "stream", "sharded"])
    def test_persistent_workers_give_the_same_batches(self, kind: str) -> None:
        def run(persistent: bool) -> tuple[list[Any], set[Any]]:
            loader = self._loader(kind, num_workers=2, persistent_workers=persistent)
            seen, pids = [], set()
            for count in (None, 1, 3, None):
                for batch in itertools.islice(loader, count):
                    seen.append(self.values(batch))
                    pids |= {child.pid for child in multiprocessing.active_children()}
            assert len(multiprocessing.active_children()) == 2 * persistent
            return seen, pids

        seen, pids = run(True)
        assert not multiprocessing.active_children()
        assert (seen, len(pids)) == (run(False)[0], 2)

    def test_persistent_workers_follow_the_dataset(self) -> None:
        dataset = Dated()
        loader = Loader(self.xb, dataset, 4, num_workers=1, persistent_workers=True)
        firsts = [self._rows(loader)[0][0] for _ in range(2)]
        assert firsts == [[0, 0, firsts[0][2]], [0, 1, firsts[0][2]]]
        assert firsts[0][2] != os.getpid()
        for _ in loader:  # the look needs workers of its own
            assert len(self.values(next(iter(loader)))) == 4
        dataset.length += 1
        assert sum(map(len, self._rows(loader))) == dataset.length
        assert len(multiprocessing.active_children()) == 1
        assert pickle.loads(pickle.dumps(loader)).epoch == 4

    def test_persistent_workers_start_again_after_an_error(self) -> None:
        dataset = Faulty(KeyError("gone"))
        loader = Loader(self.xb, dataset, 2, num_workers=1, persistent_workers=True)
        with pytest.raises(KeyError):
            list(loader)
        assert not multiprocessing.active_children()
        dataset.error = OSError("other")
        with pytest.raises(OSError, match="other"):
            list(loader)

    @pytest.mark.parametrize("prefetch", [1, 5])
    def test_prefetch(self, prefetch: int) -> None:
        if not runtime_of(self.xb).implements("xb_start_pool"):
            with refused(NotImplementedError, "Leave prefetch out"):
                Loader(self.xb, range(9), 1, num_workers=1, prefetch=prefetch)
            return
        read = multiprocessing.get_context("fork").Semaphore(0)

        def collate(samples: list[int]) -> Any:
            read.release()
            return np.full(20_000, samples[0])

        loader = Loader(self.xb, range(9), 1, num_workers=1, prefetch=prefetch, collate=collate)
        batches = iter(loader)
        with start_method("fork"):
            assert self.values(next(batches))[0] == 0
        assert all(read.acquire(timeout=60) for _ in range(prefetch + 1))
        assert not read.acquire(timeout=0.3)
        assert [rows[-1] for rows in self._rows(batches)] == [*range(1, 9)]

    @on_ranks
    def test_a_rank_without_a_shard_is_an_error(self) -> None:
        stream = range(4 if self.xb.is_main else 0)
        with refused(ValueError, "Only 1 of the .* fewer shards"):
            list(Loader(self.xb, dict.fromkeys(stream).keys(), 2, sharded=True))

    @on_ranks
    def test_batches_that_a_longer_stream_loses_are_reported(self) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(list(Loader(self.xb, Uneven(self.xb), 2, sharded=True))) == 1
        assert sum("batches unread" in str(each.message) for each in caught) == (self.xb.rank > 1)

    @on_ranks
    def test_repeat_leaves_the_ranks_in_one_epoch(self) -> None:
        loader = Loader(self.xb, range(self.xb.world_size + 1), 1, tail="exact")
        list(repeat(loader, batches=1))
        assert set(self.xb.dist.gather_objects(loader.epoch)) == {0}
