import asyncio
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import xbackend
from programs import python
from xbackend import _retry
from xbackend._base.errors import XBackendError
from xbackend._retry import retry


@pytest.fixture
def waits(monkeypatch):
    """The sleeps asked for, on a clock that only they advance."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(_retry, "time", clock)
    return slept


def failing(times, raised):
    def fetch(value=None):
        """Fetch."""
        if len(raised) < times:
            raised.append(OSError(len(raised)))
            raise raised[-1]
        return value

    return fetch


def test_returns_the_first_success(waits, caplog):
    fetch = retry()(failing(2, []))
    assert fetch(value=7) == 7
    assert len(waits) == 2
    assert (fetch.__name__, fetch.__doc__) == ("fetch", "Fetch.")
    assert "attempt 2 of 3" in caplog.text


def test_backoff_doubles_to_its_cap_and_the_last_error_is_raised(waits):
    raised = []
    with pytest.raises(OSError, match="1099") as caught:
        retry(1100, delay=1, max_delay=5)(failing(9999, raised))()
    assert caught.value is raised[-1]
    assert caught.value.__context__ is None
    for wait, full in zip(waits, [1, 2, 4] + [5] * 1096, strict=True):
        assert full / 2 <= wait <= full


@pytest.mark.parametrize(("on", "error"), [(KeyError, OSError), (Exception, KeyboardInterrupt)])
def test_other_errors_pass_at_once(waits, on, error):
    @retry(on=on)
    def fetch():
        raise error

    with pytest.raises(error):
        fetch()
    assert waits == []


def test_no_wait_crosses_the_deadline_and_each_call_has_its_own(waits):
    fetch = retry(99, max_delay=1, deadline=10)(failing(9999, []))
    for _ in range(2):
        before = sum(waits)
        with pytest.raises(OSError, match=r"\d"):
            fetch()
        assert 9 <= sum(waits) - before <= 10


def test_jitter_is_apart_from_the_seeded_generators(waits):
    for _ in range(2):
        random.seed(0)
        np.random.seed(0)
        retry()(failing(1, []))()
        assert random.random() == random.Random(0).random()
        assert np.random.rand() == np.random.RandomState(0).rand()
    assert waits[0] != waits[1]


def test_coroutines_are_retried():
    inner = failing(2, [])

    @retry(delay=0)
    async def fetch():
        return inner(5)

    assert asyncio.run(fetch()) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: retry(print), "parentheses"),
        (lambda: retry(0), "attempts"),
        (lambda: retry(on=OSError()), "exception type"),
        (lambda: retry(on=()), "exception type"),
        (lambda: retry(delay=-1), "delay"),
        (lambda: retry(deadline="1"), "deadline"),
        (lambda: retry()(lambda: (yield)), "generator"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(XBackendError, match=message):
        call()


def test_an_attempt_that_hangs_is_retried_whatever_on_says():
    release, calls = threading.Event(), []

    @xbackend.retry(on=KeyError, delay=0, timeout=0.5)
    def fetch():
        calls.append(1)
        return release.wait() if len(calls) == 1 else "data"

    assert (fetch(), len(calls)) == ("data", 2)
    with pytest.raises(TimeoutError, match="wait did not return within 0.01 s") as caught:
        xbackend.retry(2, delay=0, timeout=0.01)(release.wait)()
    assert isinstance(caught.value, xbackend.XBackendError)
    release.set()


def test_a_timeout_keeps_the_functions_own_error():
    with pytest.raises(ZeroDivisionError):
        xbackend.retry(on=KeyError, timeout=60)(lambda: 1 / 0)()


def test_an_async_attempt_is_cancelled():
    cancelled = []

    @xbackend.retry(2, on=KeyError, delay=0, timeout=0.01)
    async def fetch():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(1)

    with pytest.raises(TimeoutError, match="did not return"):
        asyncio.run(fetch())
    assert len(cancelled) == 2


def test_a_hung_attempt_does_not_keep_the_process_alive():
    source = """
        import time, xbackend
        try:
            xbackend.retry(1, timeout=0.01)(time.sleep)(3600)
        except TimeoutError:
            print("gave up")
    """
    assert python(source) == "gave up\n"
