"""Weights that cross between frameworks."""

from xbackend._weights.load import load_weights
from xbackend._weights.report import LoadReport
from xbackend._weights.save import save_weights
from xbackend._weights.sources import read_weights

__all__ = ["LoadReport", "load_weights", "read_weights", "save_weights"]
