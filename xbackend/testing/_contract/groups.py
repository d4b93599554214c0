"""The dist group's contract for groups of ranks, and for `all_gather` of nests."""

from __future__ import annotations

import copy
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

import xbackend
from xbackend.testing._contract.base import Contract, needs_api, offered, on_ranks, refused


class GroupChecks(Contract):
    """`new_group`, and the collectives of a `Group`."""

    def test_a_group_of_the_only_process(self) -> None:
        group = self.xb.dist.new_group(range(1))
        assert group is not None
        assert (group.rank, group.world_size, group.gather_objects("a")) == (0, 1, ["a"])
        with refused(TypeError, "group must be .* not a list"):
            xbackend.Metrics(self.xb, group=[0])

    @needs_api(2)
    @on_ranks
    def test_a_group_involves_only_its_ranks(self) -> None:
        xb, last = self.xb, self.xb.world_size - 1
        pair, alone = xb.dist.new_group([last, last - 1]), xb.dist.new_group([0])
        assert (pair is None, alone is None) == (xb.rank < last - 1, xb.rank != 0)
        if alone is not None:
            assert (alone.rank, alone.world_size, alone.all_reduce(5)) == (0, 1, 5)
        if pair is not None:
            assert (pair.rank, pair.world_size) == (xb.rank - last + 1, 2)
            assert pair.gather_objects(xb.rank) == [last - 1, last]
            assert pair.broadcast("x" * 5000 * pair.rank, src=1) == "x" * 5000
            for size, dtype in ((2, "float32"), (99, "float32"), (99, "int32")):
                own = xb.move(self.tensor([xb.rank] * size, dtype))
                assert self.values(pair.all_reduce(own, "mean")) == [last - 0.5] * size
                assert self.values(pair.all_reduce(own, "max")) == [last] * size
            assert self.values(pair.all_gather(self.tensor(xb.rank))) == [last - 1, last]
            with pair.main_first(), refused(RuntimeError, "inside main_first"):
                xb.dist.barrier()
            with refused(ValueError, f"on rank {last - 1} but .* on rank {last}"):
                pair.all_reduce(self.tensor([0] * (1 + pair.rank)))
            for twin in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
                assert (twin.rank, twin.all_reduce(1)) == (pair.rank, 2)
            metrics = xbackend.Metrics(xb, group=pair)
            metrics.update({"rank": xb.rank})
            assert metrics.compute() == {"rank": last - 0.5}
        assert xb.dist.all_reduce(1) == xb.world_size

    @needs_api(2)
    @on_ranks
    def test_bad_ranks_are_refused_everywhere(self) -> None:
        xb = self.xb
        cases: list[tuple[type[Exception], str, Any]] = [
            (ValueError, r"ranks=\[0\] on rank 0 and ranks=\[1\] on rank 1", [xb.rank]),
            (ValueError, "each once", [0, xb.rank % 2]),
            (ValueError, "at least one", []),
            (ValueError, f"from 0 to {xb.world_size - 1}", [0, xb.world_size]),
            (TypeError, "a list such as", 1),
        ]
        for kind, words, ranks in cases:
            with refused(kind, words):
                xb.dist.new_group(ranks)
        assert xb.dist.all_reduce(1) == xb.world_size


class GatherChecks(Contract):
    """`all_gather` of nests, with `pad` and `grad`."""

    def test_all_gather_takes_its_argument_by_either_name(self) -> None:
        gather, tensor = self.xb.dist.all_gather, self.tensor([1])
        assert self.values(gather(tensor=tensor)) == self.values(gather(x=tensor)) == [1]
        with refused(TypeError, "takes one tensor"):
            gather()

    @on_ranks
    def test_nests_are_gathered_by_key_and_padded(self) -> None:
        xb, size, rank = self.xb, self.xb.world_size, self.xb.rank
        items = [
            ("ids", xb.move(self.tensor([[rank] * (rank + 1)], "int64"))),
            ("more", (np.full((rank, 3 - rank, rank), 0.5), None)),
        ]
        mine = dict(items[::-1] if rank else items)
        found = xb.dist.all_gather(mine, pad=-100)
        assert list(found) == list(mine)
        assert xb.describe(found["ids"]).device == xb.device
        rows = [[r] * (r + 1) + [-100] * (size - r - 1) for r in range(size)]
        assert (self.values(found["ids"]), self.dtype(found["ids"])) == (rows, "int64")
        padded = [[[0.5, -100], [0.5, -100]], *[[[0.5, 0.5], [-100, -100]]] * 2]
        assert found["more"][0].tolist() == ([[[0.5], [0.5]]] if size == 2 else padded)
        assert found["more"][1] is None
        holes = xb.dist.all_gather(np.ones((1, rank)), pad=math.nan)
        assert np.isnan(holes).sum(axis=1).tolist() == list(range(size))[::-1]

    @on_ranks
    def test_gathers_that_cannot_be_joined(self) -> None:
        xb, odd = self.xb, self.xb.rank == 1
        gather, ragged = xb.dist.all_gather, np.zeros((1, 1 + odd), "uint8")
        cases: list[tuple[type[Exception], str, Callable[[], Any]]] = [
            (ValueError, r"x\['a'\] is uint8\[1, 1\] .* pad=", lambda: gather({"a": ragged})),
            (ValueError, r"x\['a'\] is there on rank 0", lambda: gather({"ab"[odd]: ragged})),
            (ValueError, "pad=0 on rank 0 and pad=1", lambda: gather(ragged, pad=int(odd))),
            (ValueError, "pad=-100 does not fit", lambda: gather(ragged, pad=-100)),
            (ValueError, "pad=0.5 does not fit", lambda: gather(ragged, pad=0.5)),
            (ValueError, "does not fit", lambda: gather(ragged.astype("float16"), pad=-1e9)),
            (ValueError, "number of axes", lambda: gather(ragged[0] if odd else ragged, pad=0)),
            (TypeError, "pad must be a number", lambda: gather(ragged, pad="0" if odd else 0)),  # type: ignore[arg-type]
            (TypeError, r"x\[1\] is a str", lambda: gather([ragged, "name"])),
        ]
        for kind, words, call in cases:
            with refused(kind, words):
                call()
        assert xb.dist.all_reduce(1) == xb.world_size

    def _leaf(self, array: Any) -> Any:
        return offered(self.harness.leaf(np.asarray(array, "float32")), "autograd")

    def _check_gradients(self) -> None:
        xb, size, rank = self.xb, self.xb.world_size, self.xb.rank
        rows, scalar = self._leaf(np.ones((rank + 1, rank + 2))), self._leaf(3)
        mine = {"rows": rows * 2, "scalar": scalar, "labels": self.tensor([rank], "int64")}
        assert not self.harness.tracks_gradient(xb.dist.all_gather(mine, pad=0)["rows"])
        found = xb.dist.all_gather(xb.move(mine), pad=0, grad=True)
        assert not self.harness.tracks_gradient(found["labels"])
        weights = np.arange(size * (size + 1) ** 2 // 2, dtype="float32").reshape(-1, size + 1)
        loss = (found["rows"] * xb.to_tensor(weights * (rank + 1))).sum()
        (loss + found["scalar"].sum()).backward()
        start, factors = sum(range(rank + 1)), sum(range(size + 1))
        wanted = 2 * factors * weights[start : start + rank + 1, : rank + 2]
        assert self.values(rows.grad) == wanted.tolist()
        assert self.values(scalar.grad) == size

    @needs_api(2)
    def test_one_process_keeps_its_graph(self) -> None:
        self._check_gradients()

    @needs_api(2)
    @on_ranks
    def test_gathered_rows_get_the_gradients_of_every_ranks_loss(self) -> None:
        self._check_gradients()

    @needs_api(2)
    @on_ranks
    def test_a_rank_without_rows_or_graph_still_gives_its_gradients(self) -> None:
        xb = self.xb
        rows, unused = self._leaf([[1, 2]]), self._leaf([1])
        empty = self.tensor([]) if xb.rank == 1 else self._leaf(np.zeros((0, 2)))
        found = xb.dist.all_gather(xb.move([rows if xb.is_main else empty, unused]), grad=True)
        (found[0] * found[0]).sum().backward()
        if xb.is_main:
            assert self.values(rows.grad) == [[2 * xb.world_size, 4 * xb.world_size]]
        assert self.values(unused.grad) == [0]
