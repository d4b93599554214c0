"""Choices that the ranks must share but make in local calls, checked at the next collective."""

from __future__ import annotations

import warnings

_MOST = 256  # a job may never make a collective call

Made = dict[str, set[str]]


class Claims:
    """This rank's choices since the last exchange, under the advice to give if they differ."""

    def __init__(self) -> None:
        self._made: Made = {}

    def add(self, choice: str, advice: str) -> None:
        """Record a choice, in words that follow "Rank 0"."""
        choices = self._made.setdefault(advice, set())
        if len(choices) < _MOST:
            choices.add(choice)

    def take(self) -> Made:
        """Return the choices and forget them."""
        made, self._made = self._made, {}
        return made


def warn_of_conflicts(ranks: list[Made]) -> None:
    """Warn where two ranks each chose what the other did not. One alone may have done more."""
    for advice in sorted({advice for made in ranks for advice in made}):
        choices = [made.get(advice, set()) for made in ranks]
        fullest = max(range(len(ranks)), key=lambda rank: len(choices[rank]))
        for rank, own in enumerate(choices):
            if not own <= choices[fullest]:
                warnings.warn(
                    f"Rank {fullest} {min(choices[fullest] - own)}, but rank {rank} "
                    f"{min(own - choices[fullest])}. {advice}",
                    RuntimeWarning,
                    stacklevel=4,
                )
                break
