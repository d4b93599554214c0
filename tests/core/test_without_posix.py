"""Windows has no `fcntl`, no `fork` and few signals. Every module must import without them."""

from programs import python

PROGRAM = """
    import importlib, os, pkgutil, signal, sys
    # These have their own ways to tell the system, which taking names away would only confuse.
    import asyncio, multiprocessing.connection, subprocess, numpy.random, pytest, tqdm

    sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
    for name in ("fork", "register_at_fork", "killpg", "getpgid", "setsid", "getuid", "uname"):
        delattr(os, name)
    on_windows = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}
    on_windows |= {"SIG_DFL", "SIG_IGN"}
    for name in dir(signal):
        if name.startswith(("SIG", "pthread", "alarm", "setitimer")) and name not in on_windows:
            delattr(signal, name)

    import xbackend
    modules = [each.name for each in pkgutil.walk_packages(xbackend.__path__, "xbackend.")]
    print(len([importlib.import_module(name) for name in modules]) > 100)
"""


def test_every_module_imports():
    assert python(PROGRAM) == "True\n"
