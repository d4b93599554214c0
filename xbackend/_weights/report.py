"""What did not fit when weights were matched to a model."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field

_MAX_SUGGESTIONS = 40  # Each one searches all the unexpected names.


@dataclass
class LoadReport:
    """What `load_weights` left out. Names are those of the source's layout, after `rename`.

    Attributes:
        missing: The weights of the model that the source lacks. They keep their values.
        unexpected: The tensors of the source that the model has no place for.
        mismatched: The tensors whose shape or values do not fit. The model keeps its own.
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    _reasons: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Whether every weight was loaded and every tensor was used."""
        return not (self.missing or self.unexpected or self.mismatched)

    def __str__(self) -> str:
        return "\n".join(self._lines()) or "All weights match."

    def _lines(self) -> Iterator[str]:
        if self.missing:
            yield f"Missing from the source ({len(self.missing)}):"
            for index, name in enumerate(self.missing):
                others = self.unexpected if index < _MAX_SUGGESTIONS else []
                near = difflib.get_close_matches(name, others, n=1)
                yield f"  {name}" + (f"  (the source has {near[0]!r})" if near else "")
        for title, names in ("Unexpected", self.unexpected), ("Mismatched", self.mismatched):
            if names:
                yield f"{title} in the source ({len(names)}):"
                for name in names:
                    reason = self._reasons.get(name)
                    yield f"  {name}" + (f": {reason}" if reason else "")
        yield from self._prefix_hint()

    def _prefix_hint(self) -> Iterator[str]:
        if len(self.missing) < 2 or len(self.unexpected) < 2:
            return
        have, want = _shared_prefix(self.unexpected), _shared_prefix(self.missing)
        moved = {want + name.removeprefix(have) for name in self.unexpected}
        if 2 * len(moved.intersection(self.missing)) > len(self.missing):
            pattern = "^" + have.replace(".", r"\.")
            yield f"The names differ by a prefix. Try rename={{r'{pattern}': {want!r}}}."


def _shared_prefix(names: list[str]) -> str:
    prefix = names[0][: names[0].rfind(".") + 1]
    while not all(name.startswith(prefix) for name in names):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return prefix
