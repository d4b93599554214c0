import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest

from xbackend import _retrying
from xbackend._base.errors import XBackendError
from xbackend._retry import retry


@pytest.fixture
def waits(monkeypatch):
    """The sleeps asked for, on a clock that only they advance."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(_retrying, "time", clock)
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
