"""Short gathers among a few ranks, through Paddle's store.

Paddle's gloo cannot wait for a late rank, so the ranks would have to meet in the store first. Among
a few, it is quicker to leave the messages themselves there.
"""

from __future__ import annotations

import os
import selectors
import struct
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xbackend_paddle import store_client

MOST_RANKS = 4
MOST_BYTES = 2048

_READ = "read"
_NUMBER = struct.Struct("=Q")
_EAGER_SECONDS = 0.001  # the shortest sleep takes longer than a request does


class Board:
    """Each rank's slots in the store. A slot holds the number of a gather, and then a message.

    No rank gets two gathers ahead of another, so two slots each are enough. A third tells the
    store's `owner`, if that is one of the ranks, that this rank has read all and it may exit.
    """

    def __init__(self, name: str, rank: int, size: int, owner: int | None) -> None:
        self._connection = store_client.connect()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._connection, selectors.EVENT_READ)
        self._unread = b""
        self._prefix = f"{name}/{rank}"
        self._peers = size - 1
        self.rank = rank
        self.owner = owner
        self.count = 0
        slots = ("0", "1", _READ)
        self._questions = {
            slot: b"".join(
                store_client.get_request(f"{name}/{peer}/{slot}")
                for peer in range(size)
                if peer != rank
            )
            for slot in slots
        }
        for slot in slots:  # asking for a key that was never set would end the connection
            self.post(slot)
        self._connection.sendall(store_client.get_request(f"{self._prefix}/{_READ}") * self._peers)
        while self.answers(1.0) is None:
            pass

    def close(self) -> None:
        """Give the connection up."""
        self._selector.close()
        self._connection.close()

    def post(self, slot: str, message: bytes = b"", *, ask: bool = False) -> None:
        """Fill one of this rank's slots, and perhaps ask for the peers' in the same packet."""
        value = _NUMBER.pack(self.count) + message
        request = store_client.set_request(f"{self._prefix}/{slot}", value)
        self._connection.sendall(request + self._questions[slot] if ask else request)

    def ask(self, slot: str) -> None:
        """Ask for a slot of each peer."""
        self._connection.sendall(self._questions[slot])

    def answers(self, seconds: float) -> list[bytes] | None:
        """Read what comes within `seconds`, and return the peers' slots once they are whole."""
        if (found := self._take()) is not None or not self._selector.select(seconds):
            return found
        if not (received := self._connection.recv(1 << 16)):
            raise ConnectionError("Paddle's store closed the connection")
        self._unread += received
        return self._take()

    def _take(self) -> list[bytes] | None:
        answers: list[bytes] = []
        end = 0
        while len(answers) < self._peers and end + _NUMBER.size <= len(self._unread):
            start = end + _NUMBER.size
            end = start + _NUMBER.unpack_from(self._unread, end)[0]
            answers.append(self._unread[start:end])
        if len(answers) < self._peers or end > len(self._unread):
            return None
        self._unread = self._unread[end:]
        return answers


class Gather:
    """A `Transfer` that joins the ranks' arrays on a board."""

    patient = True

    def __init__(self, board: Board, array: NDArray[Any]) -> None:
        board.count += 1
        self._board = board
        self._stamp = _NUMBER.pack(board.count)
        self._slot = str(board.count % 2)
        self._own = array.tobytes()
        self._rows: list[bytes] = []
        self._outcome: bool | ConnectionError = False
        self._since = time.monotonic()
        self._asked = True
        board.post(self._slot, self._own, ask=True)

    def done(self, seconds: float) -> bool:
        """Do `Transfer.done`."""
        deadline = time.monotonic() + seconds
        try:
            while not self._outcome and (left := deadline - time.monotonic()) > 0:
                self._advance(left)
        except ConnectionError as error:
            self._outcome = error
        except BaseException:  # Ctrl-C may have cost an answer, and one too many does no harm
            self._asked = False
            raise
        return bool(self._outcome)

    def result(self) -> NDArray[Any]:
        """Do `Transfer.result`."""
        if isinstance(self._outcome, ConnectionError):
            raise self._outcome
        return np.frombuffer(b"".join(self._rows), np.uint8)

    def _advance(self, seconds: float) -> None:
        board = self._board
        if not self._asked:
            if (waited := time.monotonic() - self._since) > _EAGER_SECONDS:
                time.sleep(min(waited / 8, 0.05))
            elif hasattr(os, "sched_yield"):  # The store's thread may be waiting for this core.
                os.sched_yield()
            self._asked = True
            board.ask(self._slot)
        answers = board.answers(seconds)
        if answers is None:
            return
        self._asked = False
        if not all(answer.startswith(self._stamp) for answer in answers):
            return
        if self._slot != _READ:
            rows = [answer[_NUMBER.size :] for answer in answers]
            self._rows = [*rows[: board.rank], self._own, *rows[board.rank :]]
            if board.owner == board.rank:
                self._slot, self._since = _READ, time.monotonic()
                return
            if board.owner is not None:
                board.post(_READ)
        self._outcome = True
