"""Translating a model into another framework, and checking the result against the original."""

from xbackend._translate.loader import load_translated
from xbackend._translate.translator import Translation, translate

__all__ = ["Translation", "load_translated", "translate"]
