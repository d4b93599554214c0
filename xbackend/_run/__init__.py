"""A run's folder, logs, metrics and signals."""

from xbackend._run.encoding import to_json
from xbackend._run.run import Run

__all__ = ["Run", "to_json"]
