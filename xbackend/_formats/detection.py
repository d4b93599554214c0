"""Tells a file's format from its first bytes, and opens it with the right reader."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from xbackend._base.errors import InvalidTypeError, InvalidValueError, NotFoundError
from xbackend._formats import pdparams, safetensors_files, torch_files
from xbackend._formats.blobs import MalformedError, OpenFile, RefusedError, damaged
from xbackend._formats.contents import Contents, choose
from xbackend._formats.lazy import LazyArray

_HEAD_BYTES = 512
_BOM = b"\xef\xbb\xbf"
# In order of preference: a Hugging Face folder often holds the same weights twice.
_USUAL_FILES = [
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "model_state.pdparams.index.json",
    "model_state.pdparams",
]
_SUFFIXES = (".safetensors", ".pdparams", ".pt", ".pth", ".bin", ".ckpt")
_IMPOSTORS = {
    rb"\Z": "it is empty. Download, copy or save it again.",
    rb"version https://git-lfs": (
        "it is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|error|meta|title)": (
        "it is an HTML or XML page, probably a server's error or login page. Download it again, "
        "from the link to the raw file."
    ),
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd": "it is compressed. Unpack it first.",
    rb"(?s).{257}ustar": (
        "it is a tar archive. Unpack it first or, if it comes from torch 0.1, load it with torch "
        "and save it again."
    ),
    rb"\x89HDF|GGUF|\x93NUMPY": (
        "it is an HDF5, GGUF or .npy file. Read it with its own library, and pass a dict of "
        "arrays to load_weights."
    ),
}


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"{name} must be a str or a Path, not {type(path).__name__}.")
    return Path(os.fsdecode(path)).expanduser()


def open_file(path: Path, *, follow_index: bool = True) -> Contents:
    """Read the description of a weight file, an index of shards, or a folder that has either."""
    if path.is_dir():
        path = _file_in(path)
    file = OpenFile(path)
    try:
        return _read(file, follow_index)
    except MalformedError as error:
        raise damaged(path, error) from error
    except RefusedError as error:
        raise InvalidValueError(f"Cannot read {path}: {error}") from None


def _read(file: OpenFile, follow_index: bool) -> Contents:
    head = file.read(0, min(file.size, _HEAD_BYTES))
    # The length of a safetensors header can begin with any bytes, so this test comes first.
    if head[4:9] == b"\0\0\0\0{":
        return safetensors_files.read(file)
    if head.startswith(b"PK\x03\x04"):
        return torch_files.read_zip(file)
    if re.match(rb"\x80[\x02-\x05]", head):
        is_torch = torch_files.LEGACY_MAGIC in head[:24]
        return torch_files.read_legacy(file) if is_torch else pdparams.read(file)
    if head[8:10] == b'{"':
        return safetensors_files.read(file)
    for pattern, reason in _IMPOSTORS.items():
        if re.match(pattern, head):
            raise RefusedError(reason)
    if follow_index and re.match(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{", head):
        return _read_index(file)
    if re.match(rb"c[\w.]+\n[\w.]+\n", head):  # An old text pickle: let it be refused by name.
        return pdparams.read(file)
    raise RefusedError(
        f"it is not a safetensors, torch or Paddle weight file. It starts with {head[:40]!r}."
    )


def _read_index(file: OpenFile) -> Contents:
    if file.size > safetensors_files.MAX_JSON_BYTES:
        raise RefusedError("it is JSON, and too large to be an index of shards.")
    text = file.read(0, file.size)
    places = safetensors_files.parse_json(text, "index").get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
        raise RefusedError(
            f"it is JSON, but not an index of shards with a 'weight_map'. It starts with "
            f"{text.removeprefix(_BOM)[:80]!r}."
        )
    shards = sorted(set(places.values()))
    for shard in shards:
        # The name is checked and not the real path: Hugging Face's cache is made of links.
        if re.search(r"^/|[\\:\0]", shard) or ".." in PurePosixPath(shard).parts:
            raise RefusedError(f"it names the shard {shard!r}, which is outside its folder.")
    paths = [file.path.parent / shard for shard in shards]
    absent = [shard for shard, path in zip(shards, paths, strict=True) if not os.path.isfile(path)]
    if absent:
        raise NotFoundError(
            f"{file.path} lists shards that are not beside it: {', '.join(absent)}. Download them."
        )
    merged = open_shards(paths)
    assert isinstance(merged.root, dict)
    lost = [name for name in places if name not in merged.root]
    if lost:
        raise MalformedError(f"it lists {lost[0]!r}, which {places[lost[0]]} does not hold")
    return merged


def open_shards(paths: Sequence[Path]) -> Contents:
    """Open several files as one set of weights."""
    shards = [open_file(path, follow_index=False) for path in paths]
    arrays: dict[str, LazyArray] = {}
    for path, shard in zip(paths, shards, strict=True):
        for name, array in choose(shard.root, None, str(path)).items():
            if arrays.setdefault(name, array) is not array:
                raise InvalidValueError(
                    f"{name!r} is in {path} and in another shard. They are not parts of one model."
                )
    if not shards:
        return Contents("no shards", arrays)
    first = shards[0]
    layout = first.layout if all(shard.layout == first.layout for shard in shards) else None
    return Contents(f"{first.format}, {len(shards)} shards", arrays, layout, first.metadata)


def _file_in(folder: Path) -> Path:
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return folder / name
    files = sorted(path.name for path in folder.glob("[!.]*") if path.is_file())
    found = [name for name in files if name.endswith(".index.json")]
    found = found or [name for name in files if name.endswith(_SUFFIXES)]
    if len(found) == 1:
        return folder / found[0]
    if not found:
        raise NotFoundError(f"{folder} is a folder with no weight file in it.")
    raise InvalidValueError(
        f"{folder} holds several weight files and no index of them. Pass one of: "
        f"{', '.join(found[:20])}."
    )
