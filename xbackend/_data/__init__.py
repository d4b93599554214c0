"""Loading data in the same order, and with the same randomness, on every framework."""

from xbackend._data.datasets import as_dataset
from xbackend._data.loader import Loader
from xbackend._data.repeating import repeat
from xbackend._data.sharding import shard

__all__ = ["Loader", "as_dataset", "repeat", "shard"]
