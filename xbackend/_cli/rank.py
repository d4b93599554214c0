"""What the launcher starts for each rank: it runs the user's script and reports back.

The launchers hide what `xbackend run` owes its user: torchrun turns every exit code into 1, and
Paddle's shows only rank 0's output. This stand-in gives the script the terminal of `xbackend run`,
and kills it if that goes away. It imports nothing of xbackend, so that it starts at once.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    del sys.path[0]  # this folder's modules must not hide the standard library's

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading

FOLDER_VARIABLE = "XBACKEND_RUN_FOLDER"
PASSED_ON = (signal.SIGINT, signal.SIGTERM)


def kill_group(leader: int) -> None:
    """Kill a rank together with everything that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def main() -> int:
    """Run the script, and return its exit code."""
    folder = os.environ.pop(FOLDER_VARIABLE)
    with open(os.path.join(folder, "job.json"), encoding="utf-8") as file:
        job = json.load(file)
    link = socket.socket(socket.AF_UNIX)
    here = os.getcwd()
    os.chdir(folder)  # a socket's path may not be long
    link.connect("link")
    os.chdir(here)
    streams = socket.recv_fds(link, 1, 3)[1]
    if len(streams) < 3:  # the job is already stopping
        return 1
    environment = {**job["withheld"], **os.environ}
    child = subprocess.Popen(
        job["command"],
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
    )
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: child.send_signal(number))
    # We have inherited the launcher's blocked signals. The supervisor passes the others on.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)

    def report(**facts: object) -> None:
        with contextlib.suppress(OSError):
            link.sendall(json.dumps(facts).encode() + b"\n")

    def end_with_supervisor() -> None:
        with contextlib.suppress(OSError):
            link.recv(1)
        kill_group(child.pid)

    report(pid=child.pid, rank=os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID"))
    threading.Thread(target=end_with_supervisor, daemon=True).start()
    code = child.wait()
    report(code=code)
    kill_group(child.pid)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
