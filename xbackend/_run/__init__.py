"""A run's folder, logs, metrics and signals."""

from xbackend._run.run import Run
from xbackend._run.strict_json import to_json

__all__ = ["Run", "to_json"]
