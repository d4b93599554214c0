"""What the contract classes share, and how their multi-process checks share one launch."""

from __future__ import annotations

import functools
import json
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pytest

import xbackend
from xbackend.testing._harness import Harness
from xbackend.testing._local_jobs import rank_environments, run_together

_Class = TypeVar("_Class", bound="Contract")
_Value = TypeVar("_Value")


class Contract:
    """The base of each group's class. `contract_suite` fills in the attributes."""

    harness: Harness
    xb: xbackend.Backend

    def tensor(self, values: Any, dtype: str = "float32") -> Any:
        """Return a native CPU tensor."""
        return self.harness.tensor(np.array(values, dtype))

    def values(self, tensor: Any) -> Any:
        """Return a native tensor's values as Python numbers."""
        assert self.xb.is_tensor(tensor)
        return self.harness.array(tensor).tolist()

    def dtype(self, tensor: Any) -> str:
        """Return a native tensor's dtype, if it is one of numpy's own."""
        return self.harness.array(tensor).dtype.name


def offered(thing: _Value | None, what: str) -> _Value:
    """Skip the test if the harness says that its framework has no such thing."""
    if thing is None:
        pytest.skip(f"this framework has no {what}")
    return thing


@contextmanager
def refused(kind: type[Exception], match: str) -> Iterator[None]:
    """Expect an error that is both ours and the built-in `kind`."""
    with pytest.raises(kind, match=match) as caught:
        yield
    assert isinstance(caught.value, xbackend.XBackendError)


@contextmanager
def start_method(method: str) -> Iterator[None]:
    """Make `method` multiprocessing's default for a block."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


def on_ranks(check: Callable[[_Class], None]) -> Callable[[_Class, int], None]:
    """Run a test on every rank of real groups of 2 and 3. All such tests share those two jobs."""

    @pytest.mark.parametrize("world_size", [2, 3])
    def test(self: _Class, world_size: int) -> None:
        if "dist" not in self.xb.capabilities:
            pytest.skip("this backend has no dist hooks")
        for rank, (results, output) in enumerate(_job(type(self.harness), world_size)):  # type: ignore[arg-type]
            verdict = results.get(check.__qualname__, f"the process ended early:\n{output}")
            if verdict is not None:
                pytest.fail(f"Rank {rank}: {verdict}", pytrace=False)

    vars(test)["on_each_rank"] = check
    return test


def in_new_processes(harness: type, entry: Callable[..., None], *arguments: str) -> list[str]:
    """Return the command that calls `entry(harness(), *arguments)` in a new interpreter."""
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from {harness.__module__} import {harness.__name__} as harness; "
        f"from {entry.__module__} import {entry.__name__} as entry; entry(harness(), *sys.argv[1:])"
    )
    return [sys.executable, "-c", code, *arguments]


@functools.cache
def _job(harness: type, world_size: int) -> list[tuple[dict[str, str | None], str]]:
    with tempfile.TemporaryDirectory(prefix="xbackend-") as folder:
        command = in_new_processes(harness, _run_checks, folder)
        try:
            outputs = [done.output for done in run_together(command, rank_environments(world_size))]
        except AssertionError as hang:
            outputs = [str(hang)] * world_size
        files = [Path(folder, f"{rank}.json") for rank in range(world_size)]
        results: list[Any] = [
            json.loads(file.read_text()) if file.exists() else {} for file in files
        ]
        return list(zip(results, outputs, strict=True))


def _run_checks(harness: Harness, folder: str) -> None:
    from xbackend.testing._suite import contract_suite

    xb = xbackend.get(harness.backend)
    # With fewer accelerators than ranks, the job runs on the CPU.
    xb.setup("auto" if len(xb.devices()) > xb.world_size else "cpu", seed=0, timeout=60)
    report = Path(folder, f"{xb.rank}.json")
    results: dict[str, str | None] = {}
    for contract in contract_suite(harness).values():
        for name in dir(contract):
            if check := getattr(getattr(contract, name), "on_each_rank", None):
                try:
                    check(contract())
                    results[check.__qualname__] = None
                except (Exception, pytest.fail.Exception):
                    results[check.__qualname__] = traceback.format_exc()
                report.write_text(json.dumps(results))
