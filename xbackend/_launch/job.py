"""`launch`."""

from __future__ import annotations

import codecs
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import IO, Any, TypeVar

from xbackend._backend import Backend
from xbackend._backend.selection import get, resolve
from xbackend._base.arguments import kind_of, whole_number
from xbackend._base.errors import ExecutionError, InvalidTypeError
from xbackend._cluster.addresses import LOOPBACK, free_port
from xbackend._cluster.processes import JOB_SIGNALS, describe_exit
from xbackend._cluster.variables import without_outer_job
from xbackend._launch.messages import CALL, Failure, pickled, send

_Result = TypeVar("_Result")

_PROGRAM = (
    "import sys; folder, rank, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from xbackend._launch.rank import main; sys.exit(main(folder, rank))"
)
_POLL_SECONDS = 0.02
_CAUSE_SECONDS = 2.0  # how long an error about another rank waits for that rank's own
_EXIT_SECONDS = 5.0  # how long the ranks of a failed job have to clean up


def launch(
    function: Callable[..., _Result],
    n: int,
    *,
    args: Sequence[Any] = (),
    backend: str | Backend | None = None,
) -> list[_Result]:
    """Call `function(*args)` in `n` new processes, the ranks of one job on this machine. Local.

    The function calls `xb.setup()`, as a script under `xbackend run` does. It may come from a
    notebook's cell, and a script needs no `__main__` guard. It needs the `launch` extra.

    Args:
        function: What each rank runs. It travels with copies of the globals that it uses.
        n: The number of ranks.
        args: The function's arguments; each rank gets a copy.
        backend: What `xbackend.get()` gives in the ranks; by default, what it gives here.

    Returns:
        Each rank's result, in rank order.

    Raises:
        Exception: The error of the first rank to fail, with that rank's traceback as its cause.
            The other ranks are ended. A rank that crashes gives a `RuntimeError`.

    Example:
        >>> xbackend.launch(lambda base: base + xbackend.topology().rank, 2, args=(10,))
        [10, 11]
    """
    if not callable(function):
        raise InvalidTypeError(
            f"launch takes a function first, not a {kind_of(function)}. Pass it uncalled, with its "
            "arguments in args=."
        )
    n = whole_number("n", n, 1)
    if not isinstance(args, tuple | list):
        raise InvalidTypeError(f"args must be a tuple such as (config,), not a {kind_of(args)}.")
    if backend is None or isinstance(backend, Backend):
        name = (backend or get()).name
    else:
        name = resolve(backend, f"backend={backend!r}")
    call = pickled("the function and its arguments", (function, args))
    environment = _environment(name, n)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="xbackend-")))
        send(folder / CALL, call)
        ranks: list[_Rank] = []
        _forward_signals(ranks, cleanup)
        cleanup.callback(_end, ranks)
        for rank in range(n):
            ranks.append(_Rank(folder, rank, environment))
        _watch(ranks, lambda: all(rank.code == 0 for rank in ranks) or _failed(ranks), None)
        if _failed(ranks):
            raise _first_error(ranks)
        return [rank.result() for rank in ranks]


def _environment(backend: str, n: int) -> dict[str, str]:
    environment = without_outer_job()
    environment.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // n, 1)))
    environment.update(WORLD_SIZE=str(n), LOCAL_WORLD_SIZE=str(n), XBACKEND=backend)
    environment.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(free_port()), PYTHONIOENCODING="utf-8")
    return environment


class _Output:
    """A rank's output, which we copy to our own stream: a notebook shows no other."""

    def __init__(self, file: IO[bytes], stream: str) -> None:
        self._file, self._stream, self._unshown = file, stream, ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def show(self, *, last: bool) -> None:
        text = self._unshown + self._decode(self._file.read(), last)
        end = len(text) if last else max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unshown = text[end:]  # whole lines, so that the ranks' do not mix
        if end and (stream := getattr(sys, self._stream)) is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text[:end].encode(encoding, "replace").decode(encoding))
            stream.flush()


class _Rank:
    """One process of the job."""

    def __init__(self, folder: Path, rank: int, environment: dict[str, str]) -> None:
        self.name = f"rank {rank} of {environment['WORLD_SIZE']}"
        self.code: int | None = None
        self.failure: Failure | None = None
        self._stem = folder / str(rank)
        out, err = self._stem.with_suffix(".stdout"), self._stem.with_suffix(".stderr")
        with open(out, "ab") as stdout, open(err, "ab") as stderr:
            self._files = [open(path, "rb") for path in (out, err)]  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, folder, str(rank), *map(str, sys.path)],
                env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,
            )
        self._outputs = list(map(_Output, self._files, ("stdout", "stderr")))

    @property
    def crashed(self) -> bool:
        """Whether it has ended badly, or early, without telling of an error."""
        ended = self.code is not None and self.failure is None
        return ended and (self.code != 0 or not self._stem.with_suffix(".result").exists())

    def update(self) -> None:
        self.code = self._process.poll()
        if self.failure is None and (path := self._stem.with_suffix(".failure")).exists():
            self.failure = pickle.loads(path.read_bytes())
        for output in self._outputs:
            output.show(last=False)

    def result(self) -> Any:
        return pickle.loads(self._stem.with_suffix(".result").read_bytes())

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def ask_to_end(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(b".")
        if self.failure is None:
            self._process.terminate()

    def kill(self) -> None:
        """End it with everything that it started, and show the rest of its output."""
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with self._process:
            self._process.kill()
        for output, file in zip(self._outputs, self._files, strict=True):
            with file:
                output.show(last=True)


def _failed(ranks: list[_Rank]) -> bool:
    return any(rank.failure or rank.crashed for rank in ranks)


def _watch(ranks: list[_Rank], is_over: Callable[[], bool], seconds: float | None) -> None:
    start = time.monotonic()
    while not is_over() and (seconds is None or time.monotonic() - start < seconds):
        time.sleep(_POLL_SECONDS)
        for rank in ranks:
            rank.update()


def _first_error(ranks: list[_Rank]) -> BaseException:
    """A rank that fails stays until we have heard it, so a crash is never another's consequence."""

    def cause_is_known() -> bool:
        return all(rank.failure or rank.code is not None for rank in ranks) or any(
            rank.crashed or (rank.failure and not rank.failure.is_echo) for rank in ranks
        )

    _watch(ranks, cause_is_known, _CAUSE_SECONDS)
    # A peer may notice a crash, as a broken connection, just before we can.
    _watch(ranks, lambda: any(rank.crashed for rank in ranks), 10 * _POLL_SECONDS)
    for rank in ranks:
        if rank.crashed:
            return ExecutionError(
                f"The function failed on {rank.name}, which {describe_exit(rank.code or 0)}. "
                "See its output; signal 9 often means that the memory ran out."
            )
    failure, name = min((rank.failure, rank.name) for rank in ranks if rank.failure)
    return failure.error(name)


def _end(ranks: list[_Rank]) -> None:
    with ExitStack() as finally_:
        for rank in ranks:
            finally_.callback(rank.kill)
            rank.ask_to_end()
        _watch(ranks, lambda: all(rank.code is not None for rank in ranks), _EXIT_SECONDS)


def _forward_signals(ranks: list[_Rank], cleanup: ExitStack) -> None:
    """Pass on the signals that would end this process, so that the ranks can stop cleanly."""

    def forward(number: int, frame: FrameType | None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    if threading.current_thread() is threading.main_thread():
        for number in JOB_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, forward)
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
