"""A copy of the source that a run was started from."""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path

from xbackend._run.record import is_run_directory

_MAX_FILE_BYTES = 1 << 20
_MAX_TOTAL_BYTES = 100 << 20
_MAX_FILES = 10_000
_MAX_SEARCHED = 100_000

_CACHES = (
    *(".git", ".hg", ".svn", "__pycache__", "*.py[co]", ".cache", ".*_cache", ".hypothesis"),
    *(".ipynb_checkpoints", "*.egg-info", ".eggs", ".tox", ".nox", "node_modules"),
    *(".venv", "venv", "site-packages", ".xbackend-work-*"),
)
_SECRETS = (
    *(".env*", "*.env", ".netrc", ".pypirc", ".git-credentials", ".ssh", ".aws", "*.pem", "*.key"),
    # Paddle's launcher dumps the whole environment into these, under ./log.
    *("envlog.*", "backup_env.*.json"),
)
_WEIGHTS = ("*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.pdparams", "*.pdopt")
_LEFT_OUT = re.compile("|".join(map(fnmatch.translate, _CACHES + _SECRETS + _WEIGHTS)), re.I)
# A folder that holds one of these is an environment or a cache, whatever it is called.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_SOURCE = (".py", ".pyi", ".sh", ".toml", ".yaml", ".yml", ".cfg", ".c", ".cc", ".cpp", ".cu", ".h")


def copy_source(source: Path, target: Path, run_directory: Path) -> None:
    """Copy the file `source`, or what is worth keeping of that folder, into a new `target`."""
    if not source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
        return
    # Should a data set lie among the source, the limits cut off the data and not the code.
    files = sorted(_candidates(source, run_directory), key=lambda f: f[0].suffix not in _SOURCE)
    target.mkdir(parents=True, exist_ok=True)
    total = 0
    for count, (path, size) in enumerate(files):
        total += size
        if count == _MAX_FILES or total > _MAX_TOTAL_BYTES:
            _warn_incomplete(source, f"{count} files were copied and {len(files) - count} were not")
            break
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(path, copy, follow_symlinks=False)
        except (FileNotFoundError, PermissionError) as error:
            warnings.warn(f"The code snapshot lacks {path}: {error}", RuntimeWarning, stacklevel=2)


def _candidates(source: Path, run_directory: Path) -> Iterator[tuple[Path, int]]:
    """Small files and links with their sizes, the shallowest first. Links are not followed."""
    folders, searched = [source], 0
    for folder in folders:
        try:
            names = sorted(os.listdir(folder))
        except (FileNotFoundError, PermissionError):
            continue
        if folder != source and (any(m in names for m in _MARKERS) or is_run_directory(folder)):
            continue
        searched += min(len(names), _MAX_FILES)
        if searched > _MAX_SEARCHED:
            _warn_incomplete(source, f"the search ended at {folder}")
            return
        for path in (folder / name for name in names if not _LEFT_OUT.match(name)):
            try:
                found = path.lstat()
            except (FileNotFoundError, PermissionError):
                continue
            if stat.S_ISDIR(found.st_mode):
                if path != run_directory:
                    folders.append(path)
            elif stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFLNK):  # noqa: SIM102
                if found.st_size <= _MAX_FILE_BYTES:
                    yield path, found.st_size


def _warn_incomplete(source: Path, detail: str) -> None:
    warnings.warn(
        f"{source} holds too much for a code snapshot: {detail}. Point code= at the source alone.",
        RuntimeWarning,
        stacklevel=2,
    )
