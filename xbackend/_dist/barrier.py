"""Waiting for all ranks in the group's store, before any of them enters a collective.

A framework's collective waits badly: Paddle's gloo gives up after 30 s, NCCL ends the process,
and none says who is missing. So a collective starts only once everyone is known to be there.
"""

from __future__ import annotations

import time
from contextlib import suppress

from xbackend._base.errors import ExecutionError, WaitTimeoutError
from xbackend._cluster.processes import ProcessMark, has_ended
from xbackend._cluster.roll_call import name_ranks
from xbackend._plugins.manager import Hooks

_FAILURE_SHIFT = 40  # the counter's high bits name the rank that broke the job, plus one
_LOOK_EVERY = 0.25


class Meeting:
    """One counter of arrivals: a meeting is complete at each multiple of the world size."""

    def __init__(self, hooks: Hooks, rank: int, world_size: int, prefix: str) -> None:
        self._hooks = hooks
        self._rank = rank
        self._size = world_size
        self._goal = self._announced = 0
        self.prefix = prefix
        self.marks: list[ProcessMark | None] = []

    def wait(self, call: str, timeout: float) -> None:
        """Return once every rank has arrived."""
        # A wait that Ctrl-C cut short has counted this rank already, so the next takes it up.
        seen = self._add("arrived", 0 if self._goal else 1)
        goal = self._goal = (
            self._goal or -(-(seen % (1 << _FAILURE_SHIFT)) // self._size) * self._size
        )
        start = now = time.monotonic()
        next_look = start + min(_LOOK_EVERY, timeout / 4)
        while seen < goal:
            if now >= next_look:
                next_look = now + _LOOK_EVERY
                self._look_around(call, goal, timeout if now - start >= timeout else None)
            time.sleep(min((now - start) / 8, 0.05))
            seen = self._add("arrived", 0)
            now = time.monotonic()
        self._goal = 0
        if culprit := seen >> _FAILURE_SHIFT:
            raise ExecutionError(
                f"{call} cannot complete: rank {culprit - 1} died, failed, or was late beyond the "
                "timeout, and the job cannot go on. See the other ranks' output."
            )

    def abandon(self, culprit: int) -> None:
        """Make every rank that waits, now or later, raise."""
        with suppress(ExecutionError):
            if self._add("failures", 1) == 1:
                self._add("arrived", (culprit + 1) << _FAILURE_SHIFT)

    def _look_around(self, call: str, goal: int, expired: float | None) -> None:
        if self._announced != goal:  # only slow meetings pay for saying who is there
            self._add(f"waiting/{self._rank}", goal - self._announced)
            self._announced = goal
        own = self.marks[self._rank] if self.marks else None
        if dead := [rank for rank, mark in enumerate(self.marks) if has_ended(mark, own)]:
            if self._add("arrived", 0) >= goal:  # it left because of another rank
                return
            self.abandon(dead[0])
            raise ExecutionError(
                f"{call} cannot complete: {name_ranks(dead)} died or exited before making this "
                "call. See its output; every rank must make each collective call."
            )
        if expired is not None:
            absent = [r for r in range(self._size) if self._add(f"waiting/{r}", 0) != goal]
            if self._add("arrived", 0) >= goal:
                return
            self.abandon(absent[0] if absent else self._rank)
            raise WaitTimeoutError(
                f"{call} timed out after {expired:g} s: {name_ranks(absent)} never arrived, and "
                "may be stuck or dead. Every rank must make each collective call; for a slow one, "
                "raise setup(timeout=...)."
            )

    def _add(self, key: str, amount: int) -> int:
        try:
            return self._hooks.xb_store_add(key=f"{self.prefix}/{key}", amount=amount)
        except Exception as error:
            raise ExecutionError(
                "The connection to the job is lost: rank 0 or the launcher died or exited. "
                "See its output."
            ) from error
