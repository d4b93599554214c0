"""Checkpoints on disk, for one process and no framework. See docs/checkpoint-format.md.

Saving is two calls, so that everything is checked before anything is written:

    plan = SavePlan({"model": Entry("model", arrays=weights)})
    CheckpointDirectory(directory, keep=3).save(step, plan, backend="torch", world_size=2)

An array is a numpy array of any strides, or any `LazyArray` of `xbackend._formats`. Each is
fetched once, in the calling thread, and is done with before the next is fetched.
`SavePlan(from_tensor=...)` and `Checkpoint.state(to_tensor=...)` carry a state's native tensors.

Restoring verifies first, and then reads only what is asked for:

    checkpoint = store.newest()             # or store.open(step); None if there is no checkpoint
    stored = checkpoint.arrays("model")     # shapes and dtypes, nothing read yet
    state = checkpoint.state("loader")

Once one rank has chosen and verified a step, the others can `store.open(step, verify=False)` and
compare `fingerprint`.

`CorruptCheckpointError` means damage, which `newest` passes over with a warning.
`RefusedCheckpointError` and `StorageError` (the file system refused) are never passed over.
"""

from xbackend._storage.checkpoint import Checkpoint
from xbackend._storage.codec import decode, encode
from xbackend._storage.directory import CheckpointDirectory
from xbackend._storage.faults import CorruptCheckpointError, RefusedCheckpointError
from xbackend._storage.overview import is_checkpoint, model_files, summary
from xbackend._storage.save_plan import Entry, SavePlan

__all__ = [
    "Checkpoint",
    "CheckpointDirectory",
    "CorruptCheckpointError",
    "Entry",
    "RefusedCheckpointError",
    "SavePlan",
    "decode",
    "encode",
    "is_checkpoint",
    "model_files",
    "summary",
]
