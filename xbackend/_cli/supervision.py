"""Watching over a launcher and its ranks: signals, exit codes, and leaving nothing behind."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from xbackend._cli.rank import FOLDER_VARIABLE, kill_group
from xbackend._cluster.processes import JOB_SIGNALS, describe_exit

_ENDINGS = ("SIGINT", "SIGTERM", "SIGHUP")  # the others are warnings
_LAUNCHER_GRACE = 10.0


@dataclass
class _Rank:
    name: str = "?"
    pid: int | None = None
    code: int | None = None
    unread: bytes = b""


class Supervisor:
    """Serves the stand-ins of `rank.py` while a launcher runs them."""

    def __init__(self, folder: Path, command: list[str], environment: dict[str, str]) -> None:
        self._folder = folder
        self._environment = {**environment, FOLDER_VARIABLE: str(folder)}
        # Paddle's launcher crashes on an empty CUDA_VISIBLE_DEVICES, and removes the proxies.
        names = ("CUDA_VISIBLE_DEVICES", "http_proxy", "https_proxy")
        withheld = {name: environment[name] for name in names if name in environment}
        if not withheld.get(names[0], "set"):
            del self._environment[names[0]]
        (folder / "job.json").write_text(json.dumps({"command": command, "withheld": withheld}))
        self._ranks: list[_Rank] = []
        self._failed: list[_Rank] = []
        self._signals: list[int] = []
        self._stopped_by: int | None = None

    def run(self, launcher: list[str]) -> int:
        """Run the launcher to its end, and return the job's exit code."""
        log = self._folder / "launcher.log"
        with contextlib.ExitStack() as cleanup:
            for number in JOB_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before = signal.signal(number, lambda number, _: self._signals.append(number))
                    cleanup.callback(signal.signal, number, before or signal.SIG_DFL)
            server = cleanup.enter_context(self._listen())
            process = subprocess.Popen(
                launcher,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=cleanup.enter_context(log.open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches each rank once, through us
                # SLURM signals every process of a step. A launcher would die of that, or kill
                # ranks that are still writing their checkpoint.
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS),
            )
            cleanup.callback(self._kill_all, process)
            self._serve(server, process, cleanup)
        return self._verdict(process.returncode, log)

    def _listen(self) -> socket.socket:
        server = socket.socket(socket.AF_UNIX)
        here = os.getcwd()
        os.chdir(self._folder)  # a socket's path may not be long
        try:
            server.bind("link")
        finally:
            os.chdir(here)
        server.listen(1024)
        return server

    def _serve(
        self, server: socket.socket, process: subprocess.Popen[bytes], cleanup: contextlib.ExitStack
    ) -> None:
        selector = cleanup.enter_context(selectors.DefaultSelector())
        selector.register(server, selectors.EVENT_READ)
        idle_since = time.monotonic()
        while True:
            over = process.poll() is not None
            events = selector.select(0 if over else 0.05)
            for key, _ in events:
                if key.data is None:
                    link = cleanup.enter_context(server.accept()[0])
                    socket.send_fds(link, [b"."], [0, 1, 2])
                    self._ranks.append(_Rank())
                    selector.register(link, selectors.EVENT_READ, (link, self._ranks[-1]))
                elif not self._hear(*key.data):
                    selector.unregister(key.fileobj)
            if not self._pass_signals_on() or (over and not events):
                return
            if any(rank.code is None for rank in self._ranks) or not self._failed:
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > _LAUNCHER_GRACE:  # it waits for other nodes
                return

    def _hear(self, link: socket.socket, rank: _Rank) -> bool:
        try:
            data = link.recv(4096)
        except OSError:
            data = b""
        *lines, rank.unread = (rank.unread + data).split(b"\n")
        for facts in map(json.loads, lines):
            if "pid" in facts:
                rank.pid, rank.name = facts["pid"], facts["rank"]
                if self._stopped_by is not None:
                    os.kill(facts["pid"], self._stopped_by)
            else:
                rank.code = facts["code"]
                self._failed += [rank] if rank.code else []
        if not data and rank.code is None:  # the launcher has killed the stand-in
            rank.code = -signal.SIGKILL
            self._failed.append(rank)
            if rank.pid is not None:
                kill_group(rank.pid)
        return bool(data)

    def _pass_signals_on(self) -> bool:
        """Signal the running ranks; return False if the job is to be killed at once."""
        while self._signals:
            number = self._signals.pop(0)
            if signal.Signals(number).name in _ENDINGS:
                impatient = number == self._stopped_by == signal.SIGINT
                self._stopped_by = number
                if impatient or not self._ranks:
                    return False
            for rank in self._ranks:
                if rank.pid is not None and rank.code is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(rank.pid, number)
        return True

    def _kill_all(self, process: subprocess.Popen[bytes]) -> None:
        for rank in self._ranks:
            if rank.pid is not None and rank.code is None:
                kill_group(rank.pid)
        if process.poll() is None:
            kill_group(process.pid)
            process.wait()

    def _verdict(self, launcher_code: int, log: Path) -> int:
        if self._failed:
            name, code = self._failed[0].name, self._failed[0].code or 0
            print(f"xbackend: rank {name} {describe_exit(code)}.", file=sys.stderr)
            return code if code > 0 else 128 - code
        if self._ranks and all(rank.code == 0 for rank in self._ranks):
            return 0
        if self._stopped_by is not None:
            return 128 + self._stopped_by
        output = log.read_text(errors="replace")[-4000:]
        print(f"{output}\nxbackend: the launcher failed; its output is above.", file=sys.stderr)
        return launcher_code if launcher_code > 0 else 1
