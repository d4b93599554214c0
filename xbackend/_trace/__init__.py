"""Recording what each layer puts out, and comparing two such traces."""

from xbackend._trace.comparison import Comparison, compare
from xbackend._trace.layer_pairs import match_layers
from xbackend._trace.recorder import Trace, trace
from xbackend._trace.renaming import Renaming

__all__ = ["Comparison", "Renaming", "Trace", "compare", "match_layers", "trace"]
