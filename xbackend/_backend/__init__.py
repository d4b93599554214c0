"""The `Backend` that users hold, and the choice of one."""

from xbackend._backend.facade import Backend, backend_named, runtime_of

__all__ = ["Backend", "backend_named", "runtime_of"]
