"""Checkpoints on disk, for one process and no framework. See docs/checkpoint-format.md.

Saving is two calls, so that everything is checked before anything is written:

    plan = Plan({"model": Entry("model", arrays=weights), "loader": Entry("state", state=state)})
    Store(directory, keep=3).save(step, plan, backend="torch", world_size=2)

An array is a numpy array of any strides, or any `LazyArray` of `xbackend._formats`. Each is
fetched once, in the calling thread, and is done with before the next is fetched.
`Plan(from_tensor=...)` and `Checkpoint.state(to_tensor=...)` carry native tensors inside a state.

Restoring verifies first, and then reads only what is asked for:

    checkpoint = store.newest()             # or store.open(step); None if there is no checkpoint
    stored = checkpoint.arrays("model")     # shapes and dtypes, nothing read yet
    state = checkpoint.state("loader")

Once one rank has chosen and verified a step, the others can `store.open(step, verify=False)` and
compare `fingerprint`.

`CorruptCheckpointError` means damage, which `newest` passes over with a warning.
`RefusedCheckpointError` and `StorageError` (the file system refused) are never passed over.
"""

from xbackend._store.browsing import is_checkpoint, model_files, summary
from xbackend._store.codec import decode, encode
from xbackend._store.faults import CorruptCheckpointError, RefusedCheckpointError
from xbackend._store.planning import Entry, Plan
from xbackend._store.reading import Checkpoint
from xbackend._store.store import Store

__all__ = [
    "Checkpoint",
    "CorruptCheckpointError",
    "Entry",
    "Plan",
    "RefusedCheckpointError",
    "Store",
    "decode",
    "encode",
    "is_checkpoint",
    "model_files",
    "summary",
]
