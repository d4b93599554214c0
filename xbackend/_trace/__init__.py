"""Recording what each layer puts out, and comparing two such traces."""

from xbackend._trace.comparison import Comparison, compare
from xbackend._trace.recorder import Trace, trace

__all__ = ["Comparison", "Trace", "compare", "trace"]
