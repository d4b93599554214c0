"""The refusal for a feature whose optional hook a backend lacks."""

from __future__ import annotations

from xbackend._base.errors import UnsupportedError
from xbackend._runtime import Runtime


def require_hook(runtime: Runtime, hook: str, feature: str) -> None:
    """Refuse `feature` unless the backend or an extension implements `hook`."""
    if not runtime.implements(hook):
        raise UnsupportedError(
            f"{feature} needs the hook {hook}, which the {runtime.name} backend does not "
            "implement. Do without it, or upgrade the backend."
        )
