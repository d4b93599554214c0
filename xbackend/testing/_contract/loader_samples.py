"""The data group's contract on what a `Loader` reads: quick reads, padding, errors and groups."""

from __future__ import annotations

import errno
import pickle
import random
import warnings
from typing import Any

import numpy as np
import pytest

from xbackend import Loader, as_dataset, shard
from xbackend.testing._contract.base import needs_api, on_ranks, refused, start_method
from xbackend.testing._contract.loader_passes import LoaderContract
from xbackend.testing._contract.samples import Faulty, Opaque, PickyError, SplitsItself


class _Batched:
    def __init__(self) -> None:
        self.calls = 0

    def __len__(self) -> int:
        return 6

    def __getitem__(self, index: int) -> float:
        return index + random.random()

    def __getitems__(self, indices: list[int]) -> list[float]:
        self.calls += 1
        return [_Batched.__getitem__(self, index) for index in indices]


class SamplesContract(LoaderContract):
    """What is in the batches."""

    def test_quick_reads_give_the_same_batches(self) -> None:
        xb, values = self.xb, np.arange(42.0).reshape(7, 2, 3)
        datasets = [
            values,
            values[::-1, :, 1],
            np.asfortranarray(values.astype(">u2")),
            values[:, 0, 0] > 9,
            np.array(list("abcdefg")),
            self.tensor(values),
            self.tensor(values[:, 0, 0], "int32"),
            [(self.tensor(row), 1.5) for row in values],
            as_dataset(xb, values),
        ]

        def noisy(samples: list[Any]) -> Any:
            return np.array([len(samples), random.random(), np.random.random()])

        for dataset in datasets:
            for options in ({}, {"collate": noisy}, {"collate": noisy, "seed_samples": False}):
                quick, slow = (
                    list(Loader(xb, each, global_batch_size=3, shuffle=True, **options))
                    for each in (dataset, Opaque(dataset))
                )
                assert xb.describe(quick) == xb.describe(slow)
                np.testing.assert_equal(xb.to_numpy(quick), xb.to_numpy(slow))

    def test_a_batch_is_a_copy_of_the_dataset_as_it_is_now(self) -> None:
        self.needs("mutable tensors")
        dataset = self.tensor([1, 2])
        batches = iter(Loader(self.xb, dataset, 1, device="cpu"))
        first = next(batches)
        dataset[0] = dataset[1] = 7.0
        assert self._rows([first, *batches]) == [[1], [7]]

    def test_unlike_tensors_are_not_promoted(self) -> None:
        for other in (self.tensor([1], "int32"), self.tensor([1, 2])):
            with refused(ValueError, "differs in shape or dtype"):
                list(Loader(self.xb, [self.tensor([1]), other], 2))

    def test_getitems_is_used_where_it_changes_no_draw(self) -> None:
        class Changed(_Batched):
            def __getitem__(self, index: int) -> float:
                return -super().__getitem__(index)

        for kind, seed_samples, calls in (
            (_Batched, True, 0),
            (_Batched, False, 2),
            (Changed, 0, 0),
        ):
            dataset = kind()
            quick, slow = (
                self._rows(Loader(self.xb, each, 3, seed_samples=bool(seed_samples)))
                for each in (dataset, Opaque(dataset))
            )
            assert (quick, dataset.calls) == (slow, calls)

    @pytest.mark.parametrize("size", [1, 2, 4])
    @pytest.mark.parametrize("length", [1, 13, 16])
    def test_padding_counts_the_repeats(
        self, size: int, length: int, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        sampler = [list(range(first, min(first + 3, length))) for first in range(0, length, 3)]
        monkeypatch.setenv("WORLD_SIZE", str(size))
        cases: list[tuple[Any, dict[str, Any]]] = [
            (range(length), {"global_batch_size": 8, "shuffle": True}),
            (range(length), {"batch_size": 3}),
            (range(length), {"batch_size": 3, "tail": "exact"}),
            (range(length), {"batch_sampler": sampler}),
            (dict.fromkeys(range(length)).keys(), {"global_batch_size": 8}),
        ]
        for dataset, options in cases:
            real = []
            for rank in range(size):
                monkeypatch.setenv("RANK", str(rank))
                loader = Loader(self.xb, dataset, **options)
                assert loader.padding == 0
                for batch in loader:
                    next(iter(loader))
                    rows = self.values(batch)
                    real += rows[: len(rows) - loader.padding]
            assert sorted(real) == [*range(length)]

    @pytest.mark.parametrize(
        "name", ["shuffle", "seed_samples", "sharded", "persistent_workers", "pin_memory"]
    )
    def test_a_switch_takes_no_text(self, name: str) -> None:
        for value in ("false", "", 0.5, 2, [False]):
            options: dict[str, Any] = {name: value}
            with refused(TypeError, f"{name} must be True or False"):
                Loader(self.xb, range(2), 2, **options)
        for harmless in (0, None, np.False_):
            options = {name: harmless}
            assert self._rows(Loader(self.xb, range(2), 2, **options)) == [[0, 1]]

    def test_a_dict_of_columns_is_explained(self) -> None:
        with refused(TypeError, "keys 'x', 'y'.* list of rows"):
            Loader(self.xb, {"x": np.ones(4), "y": np.ones(4)}, 2)
        assert self._rows(Loader(self.xb, {0: 5, 1: 6}, 2)) == [[5, 6]]

    def test_a_dataset_that_is_too_long_to_shuffle(self) -> None:
        with refused(ValueError, "too long to shuffle"):
            next(iter(Loader(self.xb, range(10**14), 2, shuffle=True)))
        assert self.values(next(iter(Loader(self.xb, range(10**14), 2)))) == [0, 1]

    def test_pin_memory_changes_no_batch(self) -> None:
        samples = [{"x": np.full(2, i), "name": str(i)} for i in range(5)]
        loaders = [Loader(self.xb, samples, 2, pin_memory=pin) for pin in (False, None, True)]
        for batches in zip(*loaders, strict=True):
            seen = [(self.values(batch["x"]), self.xb.describe(batch)) for batch in batches]
            assert seen == seen[:1] * 3

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_datasets_error_keeps_its_type_and_pickles(self, workers: int) -> None:
        class LocalError(LookupError):
            pass

        missing = FileNotFoundError(errno.ENOENT, "No such file", "cat.jpg")
        undecodable = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad start")
        for error in (missing, undecodable, PickyError("cat.jpg", 3), LocalError("gone")):
            text = str(error)
            with start_method("fork"), pytest.raises(type(error), match="index 5") as caught:
                list(Loader(self.xb, Faulty(error), 2, num_workers=workers))
            for found in (caught.value, pickle.loads(pickle.dumps(caught.value))):
                assert (type(found), str(found), found.args) == (type(error), text, error.args)
                assert "index 5" in found.__notes__[0]
                for name in ("errno", "filename", "attempts"):
                    assert getattr(found, name, None) == getattr(error, name, None)

    def test_the_share_of_an_iterator_is_an_iterator(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", "1")
        share: Any = shard(self.xb, iter(range(8)))
        assert (next(iter(share)), next(share), list(share)) == (1, 3, [5, 7])

    @needs_api(2)
    @on_ranks
    def test_a_group_shares_the_data_among_its_own_ranks(self) -> None:
        xb = self.xb
        teams = [[*range(0, xb.world_size, 2)], [1]]
        (group,) = (made for made in map(xb.dist.new_group, teams) if made is not None)
        own = [*range(group.rank, 8, group.world_size)]
        assert list(pickle.loads(pickle.dumps(shard(xb, range(8), group=group)))) == own
        xb.dist.barrier()
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            for loader in (
                Loader(xb, range(8), 2, group=group),
                Loader(xb, shard(xb, range(8), group=group), 2),
                Loader(xb, SplitsItself(xb), 2, sharded=True, num_workers=1, group=group),
            ):
                assert [item for rows in self._rows(loader) for item in rows] == own
            xb.dist.barrier()
        everyone = xb.dist.new_group(range(xb.world_size))
        with refused(ValueError, "one place only"):
            Loader(xb, shard(xb, range(8), group=group), 2, group=everyone)
