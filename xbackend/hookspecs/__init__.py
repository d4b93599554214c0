"""The plugin interface: the descriptor, the `hookimpl` marker, and one module per hook group.

Every hook stops at the first implementation that returns something other than None, and
extensions are asked before the backend. An implementation may leave out parameters that it does
not need, but may not give one a default or make it keyword-only.

A hook that is declared to return None has only an effect. An extension that has brought that
effect about returns True, and the backend is then not asked. If it returns None, the backend's
implementation runs as well. An optimizer that an extension has stepped is never stepped again.
"""

from xbackend.hookspecs._descriptor import API_VERSION, Descriptor
from xbackend.hookspecs._markers import hookimpl

__all__ = ["API_VERSION", "Descriptor", "hookimpl"]
