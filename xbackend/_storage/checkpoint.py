"""One checkpoint folder, opened for reading."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xbackend._base.arguments import did_you_mean
from xbackend._base.errors import InvalidValueError, NotFoundError, XBackendError
from xbackend._formats import safetensors_files
from xbackend._formats.blobs import MalformedError, OpenFile, RefusedError
from xbackend._formats.copies import in_threads
from xbackend._formats.lazy import LazyArray
from xbackend._storage.codec import ToTensor, decode
from xbackend._storage.faults import CorruptCheckpointError, RefusedCheckpointError, storage_errors
from xbackend._storage.manifest import ObjectRecord, read_manifest


class Checkpoint:
    """A checkpoint whose manifest and file sizes are sound; `verify` checks the contents.

    Its files stay open for as long as it or its arrays live. So what was verified is what is read,
    even if another job prunes or replaces the folder meanwhile.

    Args:
        folder: One step's folder.
        names: The objects whose files are opened; all by default.

    Attributes:
        folder: As given.
        step, backend, world_size, created: As saved.
        objects: Each object's record by name, with its `kind` and `metadata`.
        files: Each file's size and checksum by name.
        fingerprint: A checksum of the manifest, by which ranks can tell that they opened one save.

    Raises:
        CorruptCheckpointError: The manifest is damaged, or a file is missing or of another size.
        RefusedCheckpointError: The format is newer, or a file lies outside the folder.
    """

    def __init__(self, folder: Path, names: Iterable[str] | None = None) -> None:
        self.folder = folder
        with storage_errors(f"read the checkpoint {folder}"):
            manifest = read_manifest(folder)
            self.step, self.created = manifest.step, manifest.created
            self.backend, self.world_size = manifest.backend, manifest.world_size
            self.objects = manifest.objects
            self.fingerprint = zlib.crc32(manifest.to_bytes())
            self.files = manifest.files
            wanted = [self._object(name) for name in (self.objects if names is None else names)]
            self._opened = {name: self._open(name) for record in wanted for name in record.files}

    def verify(self) -> None:
        """Read every opened file, and raise CorruptCheckpointError if one fails its checksum."""
        largest_first = sorted(self._opened, key=lambda name: -self._opened[name].size)
        in_threads(self._verify_file, largest_first)

    def arrays(self, name: str) -> dict[str, LazyArray]:
        """An object's arrays by key, unread. Each has `shape`, `dtype`, `read` and `read_into`."""
        return self._arrays_in(self._object(name).shards)

    def state(self, name: str, to_tensor: ToTensor | None = None) -> Any:
        """An object's state. `to_tensor` is given each stored tensor, unread."""
        record = self._object(name)
        if record.state is None:
            return None
        file, arrays = self._opened[record.state], self._arrays_in(record.state_shards)
        from_caller: list[Exception] = []

        def convert(array: LazyArray) -> Any:
            try:
                return array.read() if to_tensor is None else to_tensor(array)
            except Exception as error:
                from_caller.append(error)
                raise

        try:
            return decode(json.loads(file.read(0, file.size)), arrays, convert)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            if from_caller or isinstance(error, XBackendError):
                raise
            raise CorruptCheckpointError(f"{file.path} cannot be decoded: {error!r}.") from error

    def _object(self, name: str) -> ObjectRecord:
        if name not in self.objects:
            raise InvalidValueError(
                f"{self.folder} holds no object {name!r}. It holds: "
                f"{', '.join(map(repr, self.objects))}.{did_you_mean(str(name), self.objects)}"
            )
        return self.objects[name]

    def _open(self, name: str) -> OpenFile:
        path = self.folder / name
        if path.is_symlink() and Path(os.path.realpath(path)).parent != self.folder.resolve():
            raise RefusedCheckpointError(
                f"{path} is a link that points outside its folder. If you made the link, copy the "
                "folder with `cp -rL` and use the copy."
            )
        try:
            file = OpenFile(path)
        except (NotFoundError, InvalidValueError):
            raise CorruptCheckpointError(f"{path} is missing.") from None
        if file.size != (size := self.files[name].size):
            raise CorruptCheckpointError(f"{path} has {file.size} bytes; {size} were written.")
        return file

    def _verify_file(self, name: str) -> None:
        if f"{self._opened[name].checksum():08x}" != self.files[name].crc32:
            raise CorruptCheckpointError(f"{self.folder / name} does not match its checksum.")

    def _arrays_in(self, shards: list[str]) -> dict[str, LazyArray]:
        arrays: dict[str, LazyArray] = {}
        for file in (self._opened[name] for name in shards):
            try:
                found: Any = safetensors_files.read(file).root
            except MalformedError as error:
                raise CorruptCheckpointError(f"{file.path} is damaged: {error}.") from error
            except RefusedError as error:
                raise RefusedCheckpointError(f"Cannot read {file.path}: {error}") from error
            arrays.update(found)
        return arrays
