"""Sending the files of ranks that cannot reach the folder to rank 0, which writes them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from xbackend._dist.ranks import Ranks
from xbackend._storage import Save
from xbackend._storage.drafts import LocalDraft
from xbackend._storage.save import saving

_ROUND_BYTES = 32 << 20  # from all senders together
_MIN_BATCH_BYTES = 64 << 10

_Batch = list[tuple[str | None, bytes]]


def relay(ranks: Ranks, save: Save, senders: Collection[int]) -> None:
    """Do `save.write` for the senders, in rounds of bounded size. Collective."""
    room = max(_ROUND_BYTES // len(senders), _MIN_BATCH_BYTES)
    batches = _batches(save, room) if ranks.rank in senders else iter(())
    arrived: list[_Batch] = []

    def write_and_send() -> _Batch:
        draft = save.draft
        assert isinstance(draft, LocalDraft)
        with saving(draft):
            for rank, batch in enumerate(arrived if ranks.rank == 0 else ()):
                for name, data in batch:
                    if name is None:
                        draft.post(rank, data)
                    else:
                        draft.append(name, data)
        return next(batches, [])

    while any(arrived := ranks.gather(write_and_send)):
        pass


def _batches(save: Save, room: int) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for name, piece in save.stream():
        step = len(piece) or 1 if name is None else room  # A receipt goes in one piece.
        for first in range(0, len(piece) or 1, step):
            batch.append((name, bytes(piece[first : first + step])))
            size += len(batch[-1][1])
            if size >= room:
                yield batch
                batch, size = [], 0
    yield batch
