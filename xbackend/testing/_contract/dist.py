"""The dist group's contract."""

from __future__ import annotations

import math
import os
import signal
import time
from typing import Any

import numpy as np
import pytest

import xbackend
from xbackend._base.dtypes import dtype_named
from xbackend._cluster.addresses import free_port
from xbackend._runtime.conversion import SHARED_DTYPES
from xbackend.testing._contract.base import in_new_processes, offered, on_ranks, refused
from xbackend.testing._contract.groups import GatherChecks, GroupChecks
from xbackend.testing._harness import Harness
from xbackend.testing._local_jobs import rank_environments, run_together


def _own_group_then_death(harness: Harness, port: str) -> None:
    xb = xbackend.get(harness.backend)
    rank = int(os.environ["OWN_RANK"])
    harness.join_natively(rank, 2, int(port))
    assert (xb.rank, xb.world_size, xb.dist.all_reduce(rank + 1)) == (rank, 2, 3)
    xb.setup("cpu")
    xb.dist.barrier()
    if rank == 1:
        os._exit(0)
    with refused(RuntimeError, "rank 1 died"):
        xb.dist.barrier()


def _rejoin_then_time_out(harness: Harness) -> None:
    xb = xbackend.get(harness.backend)
    for _ in range(30):  # leaving straight after a collective is a race with the transport
        xb.setup("cpu")
        xb.dist.barrier()
        xb.dist.shutdown()
    with refused(RuntimeError, r"Call xb.setup\(\) first"):
        xb.dist.barrier()
    xb.setup("cpu")
    assert xb.dist.all_reduce(1) == 2
    xb.setup("cpu", timeout=1)
    if xb.rank == 0:
        with refused(TimeoutError, "after 1 s: rank 1 never arrived"):
            xb.dist.barrier()
    time.sleep(3)
    for _ in range(3):  # from then on, every call fails at once
        with refused(RuntimeError, "cannot complete|connection to the job is lost"):
            xb.dist.barrier()


class DistContract(GroupChecks, GatherChecks):
    """Joining, and collectives that are right or refuse."""

    def test_one_process_needs_no_group(self) -> None:
        dist, tensor = self.xb.dist, self.tensor([1, 2], "int64")
        dist.barrier()
        with dist.main_first():
            assert dist.broadcast("a") == "a"
        assert dist.gather_objects("a") == ["a"]
        assert self.values(dist.all_gather(tensor)) == [1, 2]
        assert dist.all_reduce(tensor) is not tensor
        assert self.dtype(dist.all_reduce(tensor, "mean")) == "float64"
        dist.shutdown()

    def test_a_job_is_never_taken_for_one_process(self, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "8")
        with refused(RuntimeError, "needs all 8 processes"):
            self.xb.dist.all_reduce(1)
        with refused(RuntimeError, "needs all 8 processes"):
            xbackend.Metrics(self.xb).compute()

    @pytest.mark.parametrize(("rank", "missing"), [(0, "rank 1"), (1, "rank 0")])
    def test_joining_times_out(
        self, rank: int, missing: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        for name, value in rank_environments(2)[rank].items():
            monkeypatch.setenv(name, value)
        with refused(TimeoutError, f"{missing} .*never arrived"):
            self.xb.setup("cpu", timeout=0.3)

    def test_a_users_group_is_used_and_a_death_is_noticed(self) -> None:
        command = in_new_processes(type(self.harness), _own_group_then_death, str(free_port()))
        for done in run_together(
            command, [{"OWN_RANK": r, "GLOO_SOCKET_IFNAME": "lo"} for r in "01"]
        ):
            assert done.code == 0, done.output

    def test_rejoining_and_a_late_peer(self) -> None:
        command = in_new_processes(type(self.harness), _rejoin_then_time_out)
        for done in run_together(command, rank_environments(2)):
            assert done.code == 0, done.output

    @on_ranks
    def test_setup_twice(self) -> None:
        assert self.xb.setup(timeout=60) == self.xb.device
        assert self.xb.dist.gather_objects(self.xb.rank) == list(range(self.xb.world_size))

    @on_ranks
    def test_every_dtype_shape_and_op(self) -> None:
        xb = self.xb
        for name in sorted(SHARED_DTYPES):
            for shape in ((), (0, 2), (2, 3), (20, 20)):
                base = np.arange(math.prod(shape)).reshape(shape)
                parts = np.stack([(base + rank) % 3 for rank in range(xb.world_size)]).astype("f")
                parts = parts.astype(dtype_named(name))
                if name.startswith("complex"):
                    parts *= 1 + 2j
                exact = parts.astype("complex128" if name.startswith("complex") else "float64")
                tensor = xb.to_tensor(np.asarray(parts[xb.rank]))
                for op in (
                    ("sum", "mean") if name.startswith("complex") else ("sum", "mean", "min", "max")
                ):
                    found = xb.to_numpy(xb.dist.all_reduce(tensor, op))
                    counted = name == "bool" and op == "sum"
                    divided = parts.dtype.kind in "biu" and op == "mean"
                    dtype = "int64" if counted else "float64" if divided else name
                    assert (found.dtype.name, found.shape) == (dtype, shape), (name, op)
                    wanted = np.asarray(getattr(exact, op)(axis=0)).astype(found.dtype)
                    assert np.allclose(found.astype(exact.dtype), wanted.astype(exact.dtype)), (
                        name,
                        op,
                    )
                assert xb.to_numpy(tensor).tobytes() == parts[xb.rank].tobytes()
                assert xb.to_numpy(xb.dist.all_gather(tensor)).tobytes() == parts.tobytes()

    @on_ranks
    def test_strided_tensors_and_graphs(self) -> None:
        xb = self.xb
        base = np.arange(600, dtype="float32").reshape(20, 30)
        leaf = offered(self.harness.leaf(base), "autograd")
        total = xb.dist.all_reduce(leaf.T[::2])
        assert self.values(total) == (base.T[::2] * xb.world_size).tolist()
        assert not self.harness.tracks_gradient(total)
        assert self.values(xb.dist.all_gather(leaf.T)) == base.T.tolist() * xb.world_size

    @on_ranks
    def test_nan_wins_min_and_max_from_any_rank(self) -> None:
        xb = self.xb
        for op in ("min", "max"):
            for size in (4, 400):
                mine = np.where(np.arange(size) == xb.rank, np.nan, 1.0)
                found = np.isnan(self.values(xb.dist.all_reduce(self.tensor(mine), op)))
                assert found.tolist() == [index < xb.world_size for index in range(size)]
            assert math.isnan(xb.dist.all_reduce(math.nan if xb.rank == 1 else 0, op))

    @on_ranks
    def test_nests_pair_by_key(self) -> None:
        xb, size = self.xb, self.xb.world_size
        items = [
            ("a", self.tensor([1] * 99)),
            ("b", self.tensor([2] * 99)),
            ("n", [xb.rank + 1, None]),
        ]
        mine = dict(items if xb.rank == 0 else items[::-1])
        found = xb.dist.all_reduce(mine, "mean")
        assert list(found) == list(mine)
        assert (self.values(found["a"])[0], self.values(found["b"])[0]) == (1, 2)
        assert found["n"] == [(size + 1) / 2, None]
        assert xb.dist.all_reduce(2**70) == size * 2**70
        for count in (1, 99):
            large = self.tensor([-(2**60) - 1] * count, "int64")
            assert self.values(xb.dist.all_reduce(large))[0] == size * (-(2**60) - 1)
            assert self.values(xb.dist.all_reduce(large * 7, "mean"))[0] == pytest.approx(
                -7 * 2**60
            )

    @on_ranks
    def test_gathers_of_uneven_length(self) -> None:
        xb = self.xb
        for scale in (1, 1000):
            rows = np.full(((2 - xb.rank) * scale, 2), xb.rank)
            found = self.values(xb.dist.all_gather(self.tensor(rows, "int16")))
            assert found == [[0, 0]] * 2 * scale + [[1, 1]] * scale

    @on_ranks
    def test_objects(self) -> None:
        xb = self.xb
        for size in (1, 2030, 100_000):
            gathered = xb.dist.gather_objects("x" * size * xb.rank)
            assert gathered == ["x" * size * rank for rank in range(xb.world_size)]
            sent = {"text": "y" * size, "t": self.tensor([7])} if xb.rank == 1 else (lambda: None)
            received: Any = xb.dist.broadcast(sent, src=1)
            assert (received["text"], self.values(received["t"])) == ("y" * size, [7])

    @on_ranks
    def test_mismatches_raise_everywhere_and_do_no_harm(self) -> None:
        xb, odd = self.xb, self.xb.rank == 1
        dist = xb.dist
        cases: list[tuple[type[Exception], str, Any]] = [
            (ValueError, r"float32\[99\]", lambda: dist.all_reduce(self.tensor([0] * (99 + odd)))),
            (ValueError, r"x\['a'\] is .* missing", lambda: dist.all_reduce({"ab"[odd]: 1})),
            (ValueError, "op='max'", lambda: dist.all_reduce(1, "max" if odd else "min")),
            (ValueError, "op must be", lambda: dist.all_reduce(1, "avg" if odd else "sum")),
            (ValueError, "Only axis 0", lambda: dist.all_gather(self.tensor([[0] * (1 + odd)]))),
            (ValueError, "src", lambda: dist.broadcast(1, src=int(odd))),
            (ValueError, "fit in int8", lambda: dist.all_reduce(self.tensor([100], "int8"))),
            (
                ValueError,
                "fit in int64",
                lambda: dist.all_reduce(self.tensor([2**62] * 99, "int64")),
            ),
            (TypeError, "complex", lambda: dist.all_reduce(self.tensor([1], "complex64"), "min")),
            (TypeError, "x is a str", lambda: dist.all_reduce("a" if odd else 1)),
            (TypeError, "pickle", lambda: dist.gather_objects((lambda: 0) if odd else 1)),
            (RuntimeError, "same order", lambda: dist.barrier() if odd else dist.all_reduce(1)),
        ]
        for kind, words, call in cases:
            with refused(kind, words):
                call()
        assert dist.all_reduce(1) == xb.world_size

    @on_ranks
    def test_an_interrupted_wait_leaves_the_ranks_in_step(self) -> None:
        xb = self.xb
        xb.dist.barrier()
        if xb.is_main:
            before = signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                xb.dist.barrier()
            signal.signal(signal.SIGALRM, before)
        else:
            time.sleep(1)
        assert xb.dist.all_reduce(1) == xb.world_size

    @on_ranks
    def test_signals_do_not_break_collectives(self) -> None:
        before = signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            assert sum(self.xb.dist.all_reduce(1) for _ in range(50)) == 50 * self.xb.world_size
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    @on_ranks
    def test_main_goes_first(self) -> None:
        xb = self.xb
        with xb.dist.main_first(), xb.dist.main_first():
            began = time.monotonic()
            time.sleep(0.2 * xb.is_main)
            with refused(RuntimeError, "inside main_first"):
                xb.dist.barrier()
        times = xb.dist.gather_objects(began)
        assert min(times[1:]) >= times[0] + 0.2

        def download() -> None:
            with xb.dist.main_first():
                raise KeyError("no such file" if xb.is_main else "the block ran")

        with pytest.raises(
            KeyError if xb.is_main else xbackend.XBackendError, match="no such file"
        ):
            download()
