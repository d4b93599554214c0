"""A checkpoint folder as the weights code and `xbackend inspect` need it."""

from __future__ import annotations

import os
from pathlib import Path

from xbackend._base.errors import InvalidValueError, NotFoundError
from xbackend._storage.checkpoint import Checkpoint
from xbackend._storage.directory import CheckpointDirectory
from xbackend._storage.faults import storage_errors
from xbackend._storage.manifest import VERSION, looks_like_checkpoint
from xbackend._storage.steps import find_steps


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is one step's folder, sound or damaged, or a directory of such folders."""
    folder = Path(path)
    try:
        return looks_like_checkpoint(folder) or any(
            map(looks_like_checkpoint, find_steps(folder).values())
        )
    except OSError:
        return False


def model_files(folder: str | os.PathLike[str], key: str | None = None) -> list[Path]:
    """The verified shards of the one model in a checkpoint, or of the object that `key` names.

    A directory of steps stands for its newest sound one.

    Raises:
        ValueError: The choice is ambiguous or empty, or the checkpoint is corrupt or refused.
    """
    folder = Path(folder)
    if not _is_one_step(folder):
        folder = _newest(folder).folder
    objects = Checkpoint(folder, ()).objects
    if key is None:
        models = [name for name, record in objects.items() if record.kind == "model"]
        if len(models) != 1:
            candidates = models or [name for name, record in objects.items() if record.shards]
            choice = f" Choose with key= (--key on the command line): {_listed(candidates)}."
            raise InvalidValueError(
                f"{folder} holds {'several models' if models else 'no model'}."
                + (choice if candidates else f" It holds: {_listed(list(objects))}.")
            )
        key = models[0]
    checkpoint = Checkpoint(folder, [key])
    record = checkpoint.objects[key]
    if not record.shards and record.kind != "model":
        raise InvalidValueError(f"{key!r} in {folder} is a {record.kind} and holds no weights.")
    checkpoint.verify()
    return [folder / name for name in record.shards]


def summary(folder: str | os.PathLike[str]) -> str:
    """Describe a checkpoint, or a directory's newest, after checking every checksum.

    Raises:
        ValueError: The checkpoint is corrupt or refused.
    """
    folder = Path(folder)
    if _is_one_step(folder):
        lines, checkpoint = [], Checkpoint(folder)
        checkpoint.verify()
    else:
        checkpoint = _newest(folder)
        lines = [f"{folder}: steps {', '.join(map(str, CheckpointDirectory(folder).steps()))}"]
    rows = [("object", "kind", "arrays", "files", "bytes")]
    for name, record in checkpoint.objects.items():
        size = sum(checkpoint.files[file].size for file in record.files)
        counts = (f"{len(checkpoint.arrays(name)):,}", f"{len(record.files):,}", f"{size:,}")
        rows.append((name if name.isprintable() else repr(name), record.kind, *counts))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += [
        f"{checkpoint.folder}: xbackend checkpoint, format version {VERSION}, checksums ok",
        f"step {checkpoint.step}, saved {checkpoint.created} by {checkpoint.backend}, "
        f"world size {checkpoint.world_size}",
        "",
    ]
    for row in rows:
        cells = zip(row, "<<>>>", widths, strict=True)
        lines.append("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))
    return "\n".join(lines)


def _is_one_step(folder: Path) -> bool:
    with storage_errors(f"read {folder}"):
        return looks_like_checkpoint(folder)


def _newest(directory: Path) -> Checkpoint:
    checkpoint = CheckpointDirectory(directory).newest()
    if checkpoint is None:
        raise NotFoundError(f"{directory} is not a checkpoint, and holds none.")
    return checkpoint


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
