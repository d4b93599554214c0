"""Weights that cross between frameworks, and the traces that check a port."""

from xbackend._weights.comparing import Comparison, compare
from xbackend._weights.loading import load_weights
from xbackend._weights.report import LoadReport
from xbackend._weights.saving import save_weights
from xbackend._weights.sources import read_weights
from xbackend._weights.tracing import Trace, trace

__all__ = [
    "Comparison",
    "LoadReport",
    "Trace",
    "compare",
    "load_weights",
    "read_weights",
    "save_weights",
    "trace",
]
