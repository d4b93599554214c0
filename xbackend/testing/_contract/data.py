"""The data group's contract."""

from __future__ import annotations

import gc
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import traceback
import warnings
from typing import Any

import numpy as np
import pytest

from xbackend import Loader, as_dataset, repeat, shard
from xbackend.testing._contract.base import offered, on_ranks, refused, start_method
from xbackend.testing._contract.core import draws
from xbackend.testing._contract.loader_passes import PassesContract
from xbackend.testing._contract.loader_samples import SamplesContract
from xbackend.testing._contract.samples import Faulty, Noisy, NoisyStream, Uneven
from xbackend.testing._contract.tensors import Pair, Record


class DataContract(PassesContract, SamplesContract):
    """`Loader`, `shard`, `as_dataset` and `repeat`."""

    def _steps(self, size: int, dataset: Any, state: Any = None, **options: Any) -> list[list[Any]]:
        """Return each step's samples over `size` ranks; such a pass needs no group."""
        ranks = []
        for rank in range(size):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RANK", str(rank))
                patch.setenv("WORLD_SIZE", str(size))
                loader = Loader(self.xb, dataset, seed=1, **options)
                if state is not None:
                    loader.load_state_dict(state)
                ranks.append(self._rows(loader))
                if state is None and hasattr(dataset, "__len__"):
                    assert len(loader) == len(ranks[-1])
        if options.get("tail") != "exact":
            assert len({tuple(map(len, batches)) for batches in ranks}) == 1
        steps = itertools.zip_longest(*ranks, fillvalue=list[Any]())
        return [sorted(itertools.chain(*step)) for step in steps]

    @pytest.mark.parametrize("workers", [0, 2])
    def test_collation(self, workers: int) -> None:
        def sample(i: int) -> Any:
            return {
                "pair": Pair(float(i), np.bool_(i)),
                "record": Record(np.full(2, 65535, "uint16"), f"s{i}"),
                "rest": (None, [i, self.tensor([i] * 20_000, "float16")]),
            }

        (batch,) = Loader(self.xb, [sample(0), sample(1)], 2, num_workers=workers)
        device = self.xb.device
        assert self.xb.describe(batch) == {
            "pair": (((2,), "float32", device), ((2,), "bool", device)),
            "record": Record(((2, 2), "int32", device), ["s0", "s1"]),
            "rest": (None, [((2,), "int64", device), ((2, 20_000), "float16", device)]),
        }
        assert self.values(batch["pair"].x) == [0, 1]
        assert self.values(batch["record"].x)[0] == [65535] * 2
        assert self.values(batch["rest"][1][1]) == [[0] * 20_000, [1] * 20_000]
        assert list(Loader(self.xb, ["a", "b", "c"], 2, num_workers=workers)) == [["a", "b"], ["c"]]

    @pytest.mark.parametrize("workers", [0, 1])
    def test_custom_collate(self, workers: int) -> None:
        def collate(samples: list[int]) -> Any:
            return Pair(np.array(samples)[::-1], [self.tensor(samples), len(samples)])

        (batch,) = Loader(self.xb, range(2), 2, collate=collate, num_workers=workers)
        assert (self.values(batch.x), self.values(batch.y[0]), batch.y[1]) == ([1, 0], [0, 1], 2)

    @pytest.mark.parametrize(
        "pair", [(np.ones(1), np.ones(2)), ([1], [1, 2]), (None, 1), ({"a": 1}, {"b": 1})]
    )
    def test_unlike_samples_are_named(self, pair: Any) -> None:
        with refused(ValueError, r"sample\['x'\] .*collate="):
            list(Loader(self.xb, [{"x": value} for value in pair], 2))

    @pytest.mark.parametrize("tail", ["pad", "drop", "exact"])
    @pytest.mark.parametrize("length", [1, 12, 14])
    @pytest.mark.parametrize("stream", [False, True])
    def test_steps_are_alike_at_any_world_size(self, tail: str, length: int, stream: bool) -> None:
        dataset = (NoisyStream if stream else Noisy)(self.harness, length)
        options = {"global_batch_size": 6, "shuffle": not stream, "tail": tail}
        steps = self._steps(1, dataset, **options)
        assert steps == self._steps(2, dataset, **options) == self._steps(3, dataset, **options)
        indices = [row[0] for step in steps for row in step]
        assert len(indices) == {"pad": length + -length % 6, "drop": length // 6 * 6}.get(
            tail, length
        )
        assert len(set(indices)) == min(length, len(indices))

    def test_pad_repeats_the_fewest(self) -> None:
        assert self._steps(3, range(13), batch_size=3) == [[*range(9)], [0, 1, 9, 10, 11, 12]]
        assert self._steps(1, range(4), batch_size=3) == [[0, 1, 2], [3]]

    @pytest.mark.parametrize("stream", [False, True])
    def test_draws_ignore_workers_and_leave_the_loop_alone(self, stream: bool) -> None:
        dataset = (NoisyStream if stream else Noisy)(self.harness, 9)
        self.xb.seed(5)
        undisturbed = [draws(self.harness) for _ in range(10)]
        for seed_samples in (True, False):
            runs = []
            for workers in (0, 2):
                loader = Loader(self.xb, dataset, 2, num_workers=workers, seed_samples=seed_samples)
                self.xb.seed(5)
                seen = [
                    (self.values(batch), draws(self.harness)) for batch in repeat(loader, epochs=2)
                ]
                assert [own for _, own in seen] == undisturbed
                runs.append([row for batch, _ in seen for row in batch])
            assert runs[0] == runs[1]
            assert len({value for row in runs[0] for value in row[1:]}) == 2 * 9 * 3

    def test_epochs(self) -> None:
        loader = Loader(self.xb, range(8), 4, shuffle=True, seed=3)
        peeked = self.values(next(iter(loader)))
        first, second = self._rows(loader), self._rows(loader)
        assert (first[0], loader.epoch) == (peeked, 2)
        assert first != second
        loader.set_epoch(1)
        assert self._rows(loader) == second
        self.xb.seed(3)
        assert self._rows(Loader(self.xb, range(8), 4, shuffle=True)) == first

    @pytest.mark.parametrize("taken", [1, 3, 4])
    @pytest.mark.parametrize("stream", [False, True])
    def test_resumes_at_any_world_size(self, taken: int, stream: bool) -> None:
        dataset: Any = (NoisyStream if stream else Noisy)(self.harness, 20)
        options: dict[str, Any] = {"global_batch_size": 6, "shuffle": not stream}
        whole = self._steps(1, dataset, **options)
        loader = Loader(self.xb, dataset, seed=1, num_workers=1, **options)
        batches = iter(loader)
        assert len(list(itertools.islice(batches, taken))) == taken
        state = json.loads(json.dumps(loader.state_dict()))
        del batches
        if not stream:
            dataset.read.clear()
        assert self._steps(3, dataset, state, **options) == whole[taken:]
        assert stream or len(dataset.read) == 6 * (4 - taken)
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert (len(self._rows(loader)), loader.epoch) == (4 - taken, 1)

    def test_a_rollback_takes_effect_inside_a_pass(self) -> None:
        loader = Loader(self.xb, range(6), 2)
        batches = repeat(loader)
        next(batches)
        state = loader.state_dict()
        expected = self._rows(itertools.islice(batches, 4))
        loader.load_state_dict(state)
        assert self._rows(itertools.islice(batches, 4)) == expected

    def test_a_changed_dataset_is_refused(self) -> None:
        state = Loader(self.xb, range(8), 2).state_dict()
        with refused(ValueError, "dataset length was 8 .* is 9 now"):
            Loader(self.xb, range(9), 2).load_state_dict(state)

    def test_a_batch_sampler_is_split_and_resumed(self) -> None:
        class Buckets:
            def __iter__(self) -> Any:
                return iter(random.sample([[0, 1, 2, 3], [4, 5, 6], [7], [8, 9]], 4))

        whole = self._steps(1, range(10), batch_sampler=Buckets())
        assert self._steps(3, range(10), batch_sampler=Buckets(), tail="drop") != whole
        padded = self._steps(2, range(10), batch_sampler=Buckets())
        assert [sorted(set(step)) for step in padded] == whole
        loader = Loader(self.xb, range(10), batch_sampler=Buckets(), seed=1)
        next(iter(loader))
        state = loader.state_dict()
        assert self._steps(2, range(10), state, batch_sampler=Buckets()) == padded[1:]
        with refused(ValueError, "sampler order"):
            Loader(self.xb, range(10), batch_sampler=[[1, 0]]).load_state_dict(state)

    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("error", [KeyError("gone"), StopIteration("gone")])
    def test_a_datasets_error_reaches_the_caller(self, workers: int, error: Exception) -> None:
        kind = KeyError if isinstance(error, KeyError) else RuntimeError
        with pytest.raises(kind, match="index 5 failed with .*gone") as caught:
            list(Loader(self.xb, Faulty(error), 2, num_workers=workers))
        assert "go_wrong" in "".join(traceback.format_exception(caught.value))
        assert not multiprocessing.active_children()

    def test_a_killed_worker_is_an_error(self) -> None:
        with refused(RuntimeError, "worker died"):
            list(Loader(self.xb, Faulty(None), 8, num_workers=2))
        assert not multiprocessing.active_children()

    def test_workers_outlive_stop_signals_and_end_with_the_pass(self) -> None:
        batches = iter(Loader(self.xb, range(40), 2, num_workers=2))
        next(batches)
        workers = multiprocessing.active_children()
        for worker, number in itertools.product(workers, (signal.SIGTERM, signal.SIGUSR1)):
            os.kill(worker.pid or 0, number)
        assert (len(workers), len(list(itertools.islice(batches, 12)))) == (2, 12)
        del batches
        assert not multiprocessing.active_children()

    def test_workers_leave_the_parents_garbage_alone(self) -> None:
        parent = os.getpid()

        class Garbage:
            def __del__(self) -> None:
                if os.getpid() != parent:
                    os._exit(1)

        def collect(samples: list[int]) -> bool:
            gc.collect()
            return gc.isenabled()

        cycle: list[Any] = [Garbage()]
        cycle.append(cycle)
        gc.collect()  # which moves it to the generation that is collected least often
        del cycle
        with start_method("fork"):
            assert list(Loader(self.xb, [0], 1, num_workers=1, collate=collect)) == [True]

    def test_spawned_workers(self) -> None:
        dataset: Any = Noisy(self.harness, 4)
        expected = self._rows(Loader(self.xb, dataset, 2))
        with start_method("spawn"):
            assert self._rows(Loader(self.xb, dataset, 2, num_workers=1)) == expected
            dataset.transforms = [abs, lambda x: x]
            with refused(TypeError, r"dataset.transforms\[1\] \(function\)"):
                list(Loader(self.xb, dataset, 2, num_workers=1))

    def test_shard_in_a_native_loader(self, monkeypatch: pytest.MonkeyPatch) -> None:
        items = [np.array(i) for i in range(11)]
        dataset = pickle.loads(pickle.dumps(as_dataset(self.xb, shard(self.xb, items))))
        monkeypatch.setenv("WORLD_SIZE", "2")
        seen = []
        for rank in "01":
            gc.collect()  # a native loader's worker can hang on collecting an earlier loader
            monkeypatch.setenv("RANK", rank)
            for batch in offered(self.harness.native_loader(dataset, 2), "loader"):
                seen += self.values(batch[0] if isinstance(batch, list) else batch)
        assert sorted(seen) == list(range(11))
        assert len(as_dataset(self.xb, items)) == 11

    def test_a_stream_is_never_split_twice(self) -> None:
        xb = self.xb
        assert self._steps(2, shard(xb, range(4)), batch_size=1) == [[0, 1], [2, 3]]
        with refused(ValueError, "sharded=True"):
            list(Loader(xb, (item for source in [shard(xb, range(4))] for item in source), 1))

    def test_a_stream_that_splits_itself_is_noticed(self) -> None:
        with pytest.warns(RuntimeWarning, match="sharded=True"):
            list(Loader(self.xb, Uneven(self.xb), 2, num_workers=2))

    def test_a_stream_that_fails_to_split_itself_is_noticed(self) -> None:
        with pytest.warns(RuntimeWarning, match="same batch.*xbackend.shard"):
            list(Loader(self.xb, dict.fromkeys(range(6)).keys(), 2, sharded=True, num_workers=2))

    def test_items_without_a_checksum_pass(self) -> None:
        cycle: list[Any] = []
        cycle.append(cycle)
        for item, sharded in itertools.product((cycle, object()), (False, True)):
            stream = {0: item, 1: item}.values()
            loader = Loader(self.xb, stream, 2, sharded=sharded, num_workers=2, collate=len)
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                assert set(loader) == {2}

    def test_repeat(self) -> None:
        loader = Loader(self.xb, range(5), 2)
        assert self._rows(repeat(loader, batches=2)) == [[0, 1], [2, 3]]
        assert self._rows(repeat(loader, samples=4)) == [[4], [0, 1], [2, 3]]
        assert self._rows(repeat(loader, batches=1)) == [[4]]
        assert len(self._rows(repeat(loader, epochs=2, batches=99))) == 6
        with refused(ValueError, "empty"):
            list(repeat(Loader(self.xb, range(1), 2, tail="drop")))
        with refused(RuntimeError, "cannot restart"):
            list(repeat(Loader(self.xb, iter(range(2)), 2)))

    @on_ranks
    def test_ranks_cover_an_epoch_exactly(self) -> None:
        for dataset in (range(7), shard(self.xb, range(7)), range(1)):
            loader = Loader(self.xb, dataset, 2, tail="exact", num_workers=1)
            ranks = self.xb.dist.gather_objects(self._rows(loader))
            seen = sorted(item for batches in ranks for batch in batches for item in batch)
            assert seen == list(range(1 if dataset == range(1) else 7))

    @on_ranks
    def test_ranks_stop_with_the_shortest_stream(self) -> None:
        xb, own = self.xb, self.xb.rank * 100
        loader = Loader(xb, Uneven(xb), 2, sharded=True, num_workers=2)
        whole = self._rows(loader)
        assert (len(whole), whole[:2]) == (4, [[own, own + 1], [own + 10, own + 11]])
        assert self._rows(itertools.islice(loader, 1)) == whole[:1]
        loader.load_state_dict(loader.state_dict())
        assert self._rows(loader) == whole[1:]
        assert len(self._rows(Loader(xb, Uneven(xb), 2, sharded=True, tail="exact"))) == 1 + xb.rank

    @on_ranks
    def test_ranks_whose_shares_do_not_add_up_are_warned(self) -> None:
        xb, rank = self.xb, self.xb.rank
        later = Loader(xb, range(12), 2, shuffle=True)
        later.set_epoch(rank)
        with xb.preserve_rng():
            xb.seed(40 + rank)
            by_default = Loader(xb, range(12), 2, shuffle=True)
            by_default.state_dict()  # which settles its seed
            xb.seed(0)
        for loader, match in (
            (by_default, "seed 40 .* rank 1 .* seed 41 .*per_rank=True"),
            (later, "epoch 0, but rank 1 .* epoch 1"),
            (Loader(xb, range(12 + rank), 2), "12 samples .* rank 1 loaded 13 samples"),
            (Loader(xb, range(12), 2 + rank), "global batches"),
            (Loader(xb, range(12), batch_sampler=[[rank, 5, 6]]), "batch_sampler's order"),
            (Loader(xb, iter(range(rank, 12)), 2), "pass sharded=True"),
            (Loader(xb, iter(range(12)), 2, sharded=True, tail="exact"), "Ranks 0 and 1 both"),
        ):
            xb.dist.barrier()
            list(loader)
            with pytest.warns(RuntimeWarning, match=match):
                xb.dist.barrier()

    @on_ranks
    def test_ranks_whose_shares_add_up_are_not_warned(self) -> None:
        xb = self.xb
        xb.dist.barrier()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if xb.is_main:
                next(iter(Loader(xb, range(5), 2, shuffle=True)))
            list(Loader(xb, range(12), 2, shuffle=True))
            list(Loader(xb, range(12), 2, seed=xb.rank))
            list(Loader(xb, NoisyStream(self.harness, 1), 2, tail="exact"))
            list(Loader(xb, Uneven(xb), 2, sharded=True, tail="exact"))
            assert xb.dist.all_reduce(1) == xb.world_size
