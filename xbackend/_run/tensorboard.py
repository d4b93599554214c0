"""The TensorBoard sink."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xbackend._base.errors import UnavailableError


def writer_class() -> Any:
    """Import tensorboardX's writer, or say which extra has it."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise UnavailableError(
            "tensorboard=True needs tensorboardX, from xbackend's `tensorboard` extra: "
            f"pip install tensorboardX ({error})"
        ) from error
    return SummaryWriter


class TensorBoard:
    """Writes numbers as scalars and strings as text. Nested keys are joined by a slash."""

    def __init__(self, directory: Path) -> None:
        # The suffix keeps a restart within the same second from overwriting the earlier file.
        folder = directory / "tensorboard"
        suffix = f".{len(list(folder.glob('events.*')))}"
        self._writer = writer_class()(str(folder), flush_secs=10, filename_suffix=suffix)

    def append(self, step: int, values: Mapping[str, Any], prefix: str = "") -> None:
        for key, value in values.items():
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, dict):
                self.append(step, value, f"{prefix}{key}/")
            elif isinstance(value, int | float):
                self._writer.add_scalar(prefix + key, float(value), step)
            elif isinstance(value, str):
                self._writer.add_text(prefix + key, value, step)

    def close(self) -> None:
        self._writer.close()
