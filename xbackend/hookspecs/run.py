"""The logging hook. It is no backend group: extensions implement it, to add a place for metrics."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import pluggy

from xbackend.hookspecs._markers import PROJECT

__all__ = ["RunHooks"]

_told_to_all = pluggy.HookspecMarker(PROJECT)


class RunHooks(Protocol):
    """What a `Run` tells its sinks, on the main rank only.

    Unlike the other hooks, these reach every implementation, and what it returns is ignored.
    """

    @_told_to_all
    def xb_log(self, directory: Path, step: int, values: Mapping[str, Any]) -> None:
        """Take one call of `Run.log`, after the built-in sinks have.

        Args:
            directory: The run's folder, which tells runs apart.
            step: The step that was logged.
            values: Plain JSON values, with None for NaN and infinities. Do not change them.
        """

    @_told_to_all
    def xb_log_end(self, directory: Path) -> None:
        """Flush and close whatever is open for the run in `directory`, also after an error."""
