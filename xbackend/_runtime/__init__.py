"""One backend from the inside: its hooks, identity, device, generators and tensors."""

from xbackend._runtime.runtime import Runtime, runtime_named

__all__ = ["Runtime", "runtime_named"]
