"""metrics.jsonl: one strict JSON object per line, also after a crash and a resume."""

from __future__ import annotations

import codecs
import json
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xbackend._run.strict_json import dumps

NAME = "metrics.jsonl"
DROPPED = "metrics.dropped.txt"
MONITOR_PREFIX = "monitor/"


class MetricsFile:
    """Appends rows, and moves to DROPPED the torn lines and those that a resumed run repeats."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / NAME
        # The highest step at which earlier starts logged each key that this one has not yet.
        self._earlier: dict[str, int] = {}
        self._file = open(self._path, "ab", buffering=0)  # noqa: SIM115
        try:
            if not self._survey() and (torn := self._drop(lambda row: False)):
                warnings.warn(
                    f"{torn} torn or foreign line(s) of {self._path} were moved to {DROPPED}.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        except BaseException:
            self.close()
            raise

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        """Write one row of plain JSON values; it is with the operating system on return."""
        if self._earlier:
            again = {key for key in values if self._earlier.pop(key, -1) >= step}
            if again:
                self._drop(lambda row: row["step"] >= step and not again.isdisjoint(row))
        line = (dumps({"step": step, "timestamp": time.time(), **values}) + "\n").encode()
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            with suppress(OSError):
                self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
            raise

    def close(self) -> None:
        self._file.close()

    def _survey(self) -> bool:
        """Note what earlier starts logged, and return whether every line is whole."""
        whole = True
        with open(self._path, "rb") as file:
            for line in file:
                row = _parse(line)
                whole = whole and row is not None and line.endswith(b"\n")
                if row is not None:
                    for key in row:
                        self._earlier[key] = max(row["step"], self._earlier.get(key, 0))
        for key in list(self._earlier):
            if key in ("step", "timestamp") or key.startswith(MONITOR_PREFIX):
                del self._earlier[key]  # These say nothing about which work is being repeated.
        return whole

    def _drop(self, unwanted: Callable[[dict[str, Any]], bool]) -> int:
        """Take the torn and the unwanted lines out, in one rename; return how many they were."""
        count = 0
        draft = self._path.with_name(f".{NAME}.new")
        try:
            with (
                open(self._path, "rb") as old,
                open(draft, "wb") as kept,
                open(self._path.with_name(DROPPED), "ab") as dropped,
            ):
                for line in filter(bytes.strip, old):
                    row = _parse(line)
                    target = dropped if row is None or unwanted(row) else kept
                    count += target is dropped
                    target.write(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n")
                for file in (dropped, kept):
                    file.flush()
                    os.fsync(file.fileno())
            self._file.close()  # Windows cannot replace an open file.
            try:
                os.replace(draft, self._path)
            finally:
                self._file = open(self._path, "ab", buffering=0)  # noqa: SIM115
        finally:
            draft.unlink(missing_ok=True)
        return count


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
