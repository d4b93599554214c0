"""Which of a `Loader`'s passes its epoch and its saved position follow.

Several passes can be open at once: a training loop's, and a look or an evaluation inside it. Each
has a cursor of its own, and the loader follows the first, the leader. An iterator that the program
merely forgot to drop looks just like a leader, so it must not hold the loader back for good: a
later pass takes over once the leader has sat through too many.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xbackend._data.cursor import Cursor
from xbackend._data.readers import Read

_FORGOTTEN = (
    "An unfinished iterator of this Loader has stood still for three other passes. The loader's "
    "epoch and state followed it until now, and follow the later passes until it moves again. Drop "
    "an iterator when you are done with it, or give the inner passes a Loader of their own."
)


@dataclass(eq=False)
class Pass:
    """One iteration over a loader.

    Attributes:
        number: Counts the loader's passes in the order in which they began.
        cursor: Where this pass stands.
        holds: Whether the next pass goes on from here if this one is left early.
        leads: Whether the loader has followed it.
        given: The number of batches so far.
        gave_all: Whether the latest of them was the last.
        padding: The number of repeats in the latest of them.
        thread: The thread that took the latest of them.
        sat_through: The number of passes that have moved on since that batch.
        successor: Where the latest of those left off.
        is_closed: Whether its end has been recorded.
    """

    number: int
    cursor: Cursor
    holds: bool
    leads: bool
    given: int = 0
    gave_all: bool = False
    padding: int = 0
    thread: int = 0
    sat_through: int = 0
    successor: Cursor | None = None
    is_closed: bool = False

    @property
    def is_midway(self) -> bool:
        """Whether it is neither a look that was kept nor a pass that only has to be dropped."""
        return self.given > 1 and not self.gave_all


class Progress:
    """A loader's place.

    Attributes:
        cursor: What `epoch` and `state_dict` report.
        padding: What `padding` reports.
        holds: Whether a pass that begins now is one that `holds`.
        continuous: Whether all passes are, and also run on from a half-read epoch into the next.
    """

    def __init__(self, cursor: Cursor, continuous: bool = False) -> None:
        self.cursor = cursor
        self.padding = 0
        self.holds = self.continuous = continuous
        self._leader: Pass | None = None
        self._latest: Pass | None = None  # to give a batch, while it is open
        self._count = 0
        self._restored_after = 0
        self._chosen_after, self._chosen_epoch = 0, 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_leader": None, "_latest": None}

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Make the passes that begin in this block leave the loader where they stop."""
        before, self.holds = self.holds, True
        try:
            yield
        finally:
            self.holds = before

    def choose_epoch(self, epoch: int) -> None:
        """Do `Loader.set_epoch`."""
        if epoch != self.cursor.epoch or not self.cursor.is_restored:
            self.cursor, self._leader = Cursor(self.cursor.seed, epoch), None
            self._chosen_after, self._chosen_epoch = self._count, epoch

    def restore(self, cursor: Cursor) -> None:
        """Go to `cursor`, which outdates the open passes."""
        self.cursor, self._leader, self._restored_after = cursor, None, self._count

    def is_outdated(self, run: Pass) -> bool:
        """Tell whether a state was loaded since `run` began."""
        return run.number <= self._restored_after

    def warn_if_ahead(self) -> None:
        """Warn if the position is that of another thread, which reads ahead of this one."""
        if self._leader is not None and self._leader.thread != threading.get_ident():
            warnings.warn(
                "Another thread is iterating this Loader, so its state counts the batches that "
                "still wait in that thread's queue, and a resumed run would skip them. Call "
                "state_dict() in that thread and queue the state with each batch, or let "
                "num_workers do the prefetching.",
                RuntimeWarning,
                stacklevel=3,
            )

    def open(self, holds: bool) -> Pass:
        """Begin a pass. The loader does not move until it gives a batch."""
        latest = self._latest
        if latest is not None and latest.gave_all and latest is not self._leader:
            self.close(latest, ran_out=False)  # its iterator may never be dropped
        leader = self._leader
        if leader is None:
            cursor = self.cursor.at_start()
        elif leader.successor is not None:
            cursor = leader.successor.at_start()
        elif leader.gave_all:
            cursor = leader.cursor.next_epoch()
        elif holds or leader.cursor.is_restored:
            cursor = leader.cursor.at_start()
        else:
            cursor = Cursor(leader.cursor.seed, leader.cursor.epoch)
        self._count += 1
        return Pass(self._count, cursor, holds, leads=leader is None)

    def give(self, run: Pass, read: Read, is_last: bool) -> None:
        """Record that `run` hands out a batch."""
        cursor = run.cursor
        cursor.position, cursor.fingerprint = read.end, read.fingerprint
        if run.holds:
            cursor.start, cursor.start_fingerprint = read.end, read.fingerprint
        if run.holds or run.given:  # a mere look must not make set_epoch forget the position
            cursor.is_restored = False
        run.given += 1
        self._latest = run
        run.gave_all, run.thread = is_last, threading.get_ident()
        run.sat_through, run.successor = 0, None
        run.padding = self.padding = read.padding
        if self._is_overruled(run):
            return
        leader = self._leader
        if self._can_lead(run):
            run.leads, self._leader, self.cursor = True, run, cursor
        elif leader is not None and run.given > 1 and not leader.is_midway:
            self.cursor = cursor  # a save in the middle of this pass more likely means this one

    def close(self, run: Pass, ran_out: bool) -> None:
        """End a pass, which is full if it `ran_out` or gave its last batch."""
        is_full, was_closed = ran_out or run.gave_all, run.is_closed
        run.is_closed = True
        if run is self._latest:
            self._latest = None
        if was_closed or self._is_overruled(run) or not (is_full or run.given):
            return
        left_at = run.cursor.next_epoch() if is_full else run.cursor
        leader, moves_on = self._leader, is_full or run.holds
        if run is leader or (is_full and self._can_lead(run) and (ran_out or leader is None)):
            if ran_out or run is leader or left_at.epoch > self.cursor.epoch:
                self.cursor, self._leader = left_at, None
        elif leader is not None and run.number > leader.number:
            if moves_on:
                leader.sat_through, leader.successor = leader.sat_through + 1, left_at
            if leader.sat_through < (3 if leader.is_midway else 2):
                self.cursor, self.padding = leader.cursor, leader.padding
                return
            self.cursor, self._leader = left_at, None
            if leader.is_midway:
                warnings.warn(_FORGOTTEN, RuntimeWarning, stacklevel=4)

    def _can_lead(self, run: Pass) -> bool:
        if self._leader is None:
            return run.leads or run.cursor.epoch >= self.cursor.epoch
        return run.leads and run.number <= self._leader.number

    def _is_overruled(self, run: Pass) -> bool:
        chosen_since = run.number <= self._chosen_after
        return self.is_outdated(run) or (chosen_since and run.cursor.epoch != self._chosen_epoch)
