"""Importing Paddle without losing the program's logging set-up and signal handlers."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import threading
import warnings
from types import ModuleType

_LOG_LEVEL = "GLOG_minloglevel"
_TAKEN_OVER = ("SIGTERM", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")


def import_paddle() -> ModuleType:
    """Import Paddle, which adds a root log handler, sets the level and takes over signals."""
    if "paddle" in sys.modules:
        return importlib.import_module("paddle")
    import faulthandler
    import logging

    root = logging.getLogger()
    level, log_handlers = root.level, list(root.handlers)
    # Python cannot set a handler from another thread, nor put faulthandler's back.
    names: tuple[str, ...] = _TAKEN_OVER[:1] if faulthandler.is_enabled() else _TAKEN_OVER
    if threading.current_thread() is not threading.main_thread():
        names = ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in numbers}
    # Its native code reports each connection on stderr, unless this is set while it loads.
    quiet = not any(name.startswith("GLOG_") for name in os.environ)
    if quiet:
        os.environ[_LOG_LEVEL] = "1"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")  # only custom operators need it
            return importlib.import_module("paddle")
    finally:
        if quiet:
            del os.environ[_LOG_LEVEL]
        root.setLevel(level)
        root.handlers[:] = log_handlers
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
