"""The program of each of `launch`'s ranks. Its arguments are the job's folder and the rank."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from xbackend._launch.messages import CALL, Failure, pickled, send


def main(folder: str, rank: str) -> int:
    """Call the function, and leave its result or its error in the folder."""
    link, heard = os.dup(0), threading.Event()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_follow_parent, args=(link, heard), daemon=True).start()
    own_pid = os.getpid()
    try:
        with open(Path(folder, CALL), "rb") as file:
            function, args = pickle.load(file)
        result = None
        try:
            result = function(*args)
        except SystemExit as request:
            if request.code or os.getpid() != own_pid:
                raise
        send(Path(folder, f"{rank}.result"), pickled("the function's result", result))
    except BaseException as error:
        if os.getpid() != own_pid:  # a child that the function has forked
            raise
        send(Path(folder, f"{rank}.failure"), pickle.dumps(Failure.of(error)))
        heard.wait()  # if we left first, our peers would fail too, and hide the cause
        sys.last_value = error  # as after an uncaught error, which tells the peers not to wait
        return 1
    return 0


def _follow_parent(link: int, heard: threading.Event) -> None:
    """The parent writes once it has seen a failure, and its end of the pipe closes if it dies."""
    while os.read(link, 1):
        heard.set()
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
