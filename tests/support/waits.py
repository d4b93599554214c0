"""Waiting for something that another process does."""

import time


def until(condition, explain=str, seconds=240):
    """Return once `condition()` holds, or fail with `explain()`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
