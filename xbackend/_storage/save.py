"""The write and the commit of one save. Neither talks to another rank, except through files."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from xbackend._base.errors import ExecutionError, describe_error
from xbackend._storage.drafts import Draft
from xbackend._storage.faults import storage_errors
from xbackend._storage.index import encode_index
from xbackend._storage.manifest import FileRecord, Manifest, manifest_name
from xbackend._storage.retention import Retention
from xbackend._storage.save_plan import SavePlan
from xbackend._storage.writer import Tally


def saving(draft: Draft) -> AbstractContextManager[None]:
    """Word a failure of the file system as one of this save."""
    return storage_errors(f"save step {draft.step} in {draft.folder.parent}")


class Save:
    """One rank's part in a save.

    Args:
        draft: Where the files go.
        plan: This rank's files.
        heading: The manifest, without its objects and files.
        rank: This rank.
    """

    def __init__(
        self,
        draft: Draft,
        plan: SavePlan,
        heading: Manifest,
        rank: int = 0,
    ) -> None:
        self.draft = draft
        self._plan = plan
        self._heading = replace(heading, tag=draft.tag)
        self._rank = rank
        self._files: dict[str, FileRecord] = {}

    def write(self) -> None:
        """Write this rank's files, and then its receipt, which tells of a failure too."""
        try:
            with saving(self.draft):
                self._files = self.draft.write(self._plan.files())
                if self._rank:
                    self.draft.write([self._own_manifest()])
                    self.draft.post(self._rank, self._receipt())
        except Exception as error:
            if self._rank:
                with suppress(OSError):
                    failure = json.dumps({"failure": describe_error(error)})
                    self.draft.post(self._rank, failure.encode())
            raise

    def stream(self) -> Iterator[tuple[str | None, bytes | memoryview]]:
        """Yield what `write` would write, for rank 0 to do so.

        An empty piece ends each file. The receipt comes last, and has no name.
        """
        for name, pieces in self._plan.files():
            tally = Tally()
            yield from ((name, piece) for piece in tally.count(pieces) if len(piece))
            yield name, b""
            self._files[name] = tally.record
        name, (text,) = self._own_manifest()
        yield from ((name, text), (name, b""), (None, self._receipt()))

    def await_receipts(self, pause: Callable[[float, set[int]], None]) -> None:
        """On rank 0, wait until the others have written. `pause` gets seconds and who is late."""
        others, start = set(range(1, self._heading.world_size)), time.monotonic()
        with saving(self.draft):
            while others and (late := others - self.draft.posted()):
                pause(min(0.005 + (time.monotonic() - start) / 8, 1), late)

    def commit(self, retention: Retention) -> str | None:
        """On rank 0, once all have written: check that the checkpoint is whole, and publish it.

        Returns:
            The path of a trained weight that is not finite, if there is one.
        """
        with saving(self.draft):
            others = range(1, self._heading.world_size)
            receipts = [json.loads(self.draft.receipt(rank)) for rank in others]
            for rank, receipt in zip(others, receipts, strict=True):
                if "failure" in receipt:
                    raise ExecutionError(f"Rank {rank} could not write: {receipt['failure']}")
            records, files = dict(self._plan.records), dict(self._files)
            for name, record in records.items():
                differs = any(name in receipt["states"] for receipt in receipts)
                records[name] = replace(record, differs=differs)
                if record.index is not None:
                    written = [self._plan.boxes, *(receipt["boxes"] for receipt in receipts)]
                    boxes = [each.get(name, {}) for each in written]
                    text = encode_index(name, self._plan.tables[name], boxes)
                    files |= self.draft.write([(record.index, [text])])
            flaws = [self._plan.not_finite, *(receipt["not_finite"] for receipt in receipts)]
            manifest = replace(
                self._heading,
                created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
                objects=records,
                files=files,
                ranks=[receipt["crc32"] for receipt in receipts],
                finite=not any(flaws),
            )
            sizes = {name: record.size for name, record in files.items()}
            for receipt in receipts:
                sizes |= receipt["sizes"]
            self.draft.publish(manifest, sizes, retention)
        return next(filter(None, flaws), None)

    def _manifest(self) -> Manifest:
        records = {name: replace(each, index=None) for name, each in self._plan.records.items()}
        return replace(self._heading, objects=records, files=self._files)

    def _own_manifest(self) -> tuple[str, list[bytes]]:
        return manifest_name(self.draft.tag, self._rank), [self._manifest().to_bytes()]

    def _receipt(self) -> bytes:
        name, (text,) = self._own_manifest()
        receipt: dict[str, Any] = {
            "crc32": self._manifest().checksum,
            "sizes": {name: len(text)} | {file: each.size for file, each in self._files.items()},
            "boxes": self._plan.boxes,
            "states": [name for name, record in self._plan.records.items() if record.state],
            "not_finite": self._plan.not_finite,
        }
        return json.dumps(receipt, separators=(",", ":")).encode()
