"""A directory of checkpoints: saving a step safely, and finding the newest sound one."""

from __future__ import annotations

import os
import warnings
from datetime import datetime, timezone
from pathlib import Path

from xbackend._base.arguments import whole_number
from xbackend._base.errors import InvalidValueError, NotFoundError
from xbackend._formats.detection import as_path
from xbackend._storage import manifest, steps, work_folder
from xbackend._storage.checkpoint import Checkpoint
from xbackend._storage.faults import CorruptCheckpointError, storage_errors
from xbackend._storage.save_plan import SavePlan
from xbackend._storage.writer import write_files


class _MovedError(Exception):
    """Another job renamed the folder while it was being opened."""


class CheckpointDirectory:
    """The checkpoints in one directory. Only `save` changes anything, or creates the directory.

    Args:
        directory: It is made absolute at once.
        keep: How many of the highest steps a save leaves; all by default.
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int | None = None) -> None:
        self.directory = as_path(directory, "directory").absolute()
        self.keep = None if keep is None else whole_number("keep", keep, low=1)

    def steps(self) -> list[int]:
        """The saved steps in rising order, whether sound or not."""
        return list(self._folders())

    def save(self, step: int, plan: SavePlan, *, backend: str, world_size: int) -> Path:
        """Write `plan` as the checkpoint of `step`, atomically and durably; return its folder.

        Then higher steps are set aside, and old ones pruned. A failure before that changes no
        checkpoint. An error from fetching an array passes through.

        Raises:
            StorageError: The file system refused, or something else has the folder's name.
            TimeoutError: Another job is stuck in the middle of its renames.
        """
        step, directory = whole_number("step", step), self.directory
        with storage_errors(f"save step {step} in {directory}"):
            work_folder.make_directory(directory)
            steps.check_target(directory, step)
            work_folder.remove_leftovers(directory)  # First, as they may be what fills the disk.
            with work_folder.work_folder(directory) as work:
                _write(work / work_folder.STAGED, step, plan, backend, world_size)
                with steps.directory_lock(directory):
                    steps.finish_replacements(directory, work)
                    folder = steps.publish(directory, step, work)
                    steps.set_higher_aside(directory, step)
                    if self.keep is not None:
                        steps.prune(directory, step, self.keep, work)
        return folder

    def open(self, step: int, *, verify: bool = True) -> Checkpoint:
        """Open the checkpoint of `step`. With `verify`, every byte of it has been checked.

        Raises:
            FileNotFoundError: There is no such step.
            CorruptCheckpointError, RefusedCheckpointError: It cannot be used.
        """
        step = whole_number("step", step)
        while True:
            folders = self._folders()
            if step not in folders:
                saved = ", ".join(map(str, folders)) or "none"
                raise NotFoundError(f"{self.directory} has no step {step}. Saved steps: {saved}.")
            try:
                return _open(folders[step], step, verify)
            except _MovedError:
                continue
            except CorruptCheckpointError as error:
                raise CorruptCheckpointError(
                    f"The checkpoint of step {step} is corrupt: {error} Restore another step."
                ) from error

    def newest(self) -> Checkpoint | None:
        """Open the highest sound step, verified, and warn of each corrupt one above it.

        Returns:
            None only if there is no checkpoint at all.

        Raises:
            CorruptCheckpointError: There are checkpoints, and none is sound.
            RefusedCheckpointError: One that would be next is refused. It is never passed over.
        """
        while True:
            try:
                return self._newest()
            except _MovedError:
                continue

    def _newest(self) -> Checkpoint | None:
        faults: dict[int, CorruptCheckpointError] = {}
        for step, folder in reversed(self._folders().items()):
            try:
                checkpoint = _open(folder, step, verify=True)
            except CorruptCheckpointError as error:
                faults[step] = error
                continue
            for skipped, fault in faults.items():
                warnings.warn(
                    f"The checkpoint of step {skipped} is corrupt: {fault} Taking step {step}.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            return checkpoint
        if faults:
            listed = "".join(f"\n  step {step}: {fault}" for step, fault in faults.items())
            raise CorruptCheckpointError(
                f"Every checkpoint in {self.directory} is corrupt. Bring back a copy, or move them "
                f"away to start from scratch.{listed}"
            )
        return None

    def _folders(self) -> dict[int, Path]:
        with storage_errors(f"list the checkpoints in {self.directory}"):
            found = steps.find_steps(self.directory)
            if not found and manifest.looks_like_checkpoint(self.directory):
                # To answer "no checkpoint" here would start the job from scratch.
                raise InvalidValueError(
                    f"{self.directory} is one checkpoint, not a directory of them. Pass the folder "
                    "above it, and choose with step=."
                )
            return found


def _write(folder: Path, step: int, plan: SavePlan, backend: str, world_size: int) -> None:
    folder.mkdir()
    files = write_files(folder, plan.files())
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    contents = manifest.Manifest(step, backend, world_size, created, plan.records, files)
    write_files(folder, [(manifest.NAME, [contents.to_bytes()])])
    work_folder.sync_folder(folder)


def _open(folder: Path, step: int, verify: bool) -> Checkpoint:
    before = _identity(folder)
    try:
        checkpoint = Checkpoint(folder)
    except CorruptCheckpointError:
        if before is None or _identity(folder) != before:
            raise _MovedError from None
        raise
    if _identity(folder) != before:
        raise _MovedError
    if checkpoint.step != step:
        raise CorruptCheckpointError(f"{folder} holds step {checkpoint.step}; it was renamed.")
    if verify:
        checkpoint.verify()
    return checkpoint


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return None
    # An inode's number is soon used again, but then its time of change differs.
    return status.st_ino, status.st_ctime_ns
