"""The `retry` decorator."""

from __future__ import annotations

import contextvars
import functools
import inspect
import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from xbackend._base.arguments import real_number, whole_number
from xbackend._base.errors import InvalidTypeError, WaitTimeoutError

_F = TypeVar("_F", bound=Callable[..., Any])
_LOG = logging.getLogger("xbackend.retry")
# From the operating system: it leaves seeded streams alone, and ranks seeded alike still differ.
_JITTER = random.SystemRandom()


def retry(
    attempts: int = 3,
    *,
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception,
    delay: float = 1.0,
    max_delay: float = 32.0,
    deadline: float | None = None,
    timeout: float | None = None,
) -> Callable[[_F], _F]:
    """Return a decorator that calls a function, plain or async, again when it fails. Local.

    The back-off starts at `delay` and doubles up to `max_delay`; each wait is a random 50 to 100%
    of it. Each retry is logged as a warning to "xbackend.retry". The last error is raised as it is.

    Args:
        attempts: The most calls to make, the first included.
        on: The exception type, or a tuple of them, to retry. Any other is raised at once.
        delay: The first back-off, in seconds.
        max_delay: The longest back-off, in seconds.
        deadline: No attempt starts later than this many seconds after the first. A running one
            is not interrupted.
        timeout: The seconds after which an attempt fails with a `TimeoutError`, which is retried
            whatever `on` says. An async function is cancelled. A plain one runs in a thread of its
            own, which Python cannot stop: it is left behind, and may overlap the next attempt.

    Example:
        >>> answers = iter([None, "data"])
        >>> @xbackend.retry(on=AttributeError, delay=0, timeout=60)
        ... def fetch():
        ...     return next(answers).upper()
        >>> fetch()
        'DATA'
    """
    if callable(attempts):
        raise InvalidTypeError("retry needs parentheses: write @retry(), or @retry(on=OSError).")
    errors = on if isinstance(on, tuple) else (on,)
    if not errors or not all(isinstance(e, type) and issubclass(e, BaseException) for e in errors):
        raise InvalidTypeError(f"on must be an exception type or a tuple of them, not {on!r}.")
    policy = _Policy(
        whole_number("attempts", attempts, low=1),
        real_number("delay", delay, at_least=0),
        real_number("max_delay", max_delay, at_least=0),
        None if deadline is None else real_number("deadline", deadline, at_least=0),
    )
    limit = None if timeout is None else real_number("timeout", timeout, above=0)
    errors = (*errors, _AttemptTimeoutError)

    def decorate(function: _F) -> _F:
        name = getattr(function, "__qualname__", repr(function))
        if not callable(function):
            raise InvalidTypeError(f"retry decorates a function, not {function!r}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidTypeError(
                f"{name} is a generator, whose errors come after the call has returned, so "
                "nothing would be retried. Decorate the function that fetches one item."
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            tries = _Tries(policy, name)
            while True:
                try:
                    if limit is None:
                        return function(*args, **kwargs)
                    return _within(limit, name, functools.partial(function, *args, **kwargs))
                except errors as error:
                    if (wait := tries.wait_after(error)) is None:
                        raise
                time.sleep(wait)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            import asyncio

            tries = _Tries(policy, name)
            while True:
                try:
                    if limit is None:
                        return await function(*args, **kwargs)
                    return await _await_within(limit, name, function(*args, **kwargs))
                except errors as error:
                    if (wait := tries.wait_after(error)) is None:
                        raise
                await asyncio.sleep(wait)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(_F, functools.wraps(function)(wrapper))

    return decorate


class _AttemptTimeoutError(WaitTimeoutError):
    """One attempt took longer than `timeout`."""


def _too_slow(name: str, limit: float) -> _AttemptTimeoutError:
    return _AttemptTimeoutError(
        f"{name} did not return within {limit:g} s. If it needs longer, raise retry(timeout=...)."
    )


def _within(limit: float, name: str, call: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    # A daemon, unlike an executor's thread, does not keep the process from exiting.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(attempt,), daemon=True)
    thread.start()
    thread.join(min(limit, threading.TIMEOUT_MAX))
    if not outcome.done():
        raise _too_slow(name, limit)
    return outcome.result()


async def _await_within(limit: float, name: str, call: Awaitable[Any]) -> Any:
    import asyncio

    task = asyncio.ensure_future(call)
    try:
        return await asyncio.wait_for(task, limit)
    except asyncio.TimeoutError:
        if not task.cancelled():  # the function's own error
            raise
        raise _too_slow(name, limit) from None


@dataclass(frozen=True)
class _Policy:
    attempts: int
    delay: float
    max_delay: float
    deadline: float | None


class _Tries:
    """The attempts of one call."""

    def __init__(self, policy: _Policy, name: str) -> None:
        self._policy = policy
        self._name = name
        self._failures = 0
        self._backoff = min(policy.delay, policy.max_delay)
        self._start = time.monotonic()

    def wait_after(self, error: BaseException) -> float | None:
        """The seconds to wait before the next attempt, or None if there is to be none."""
        policy = self._policy
        self._failures += 1
        wait = self._backoff * _JITTER.uniform(0.5, 1.0)
        self._backoff = min(2 * self._backoff, policy.max_delay)
        if self._failures >= policy.attempts:
            return None
        if policy.deadline is not None and time.monotonic() + wait - self._start > policy.deadline:
            return None
        _LOG.warning(
            "%s failed (attempt %d of %d): %r. Trying again in %.1f s.",
            *(self._name, self._failures, policy.attempts, error, wait),
        )
        return wait
