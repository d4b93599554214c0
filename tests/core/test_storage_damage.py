"""Corruption is passed over with a warning; a refusal never is."""

import json
import os

import pytest

from storage_samples import mark_of, save
from xbackend._storage import (
    Checkpoint,
    CheckpointDirectory,
    CorruptCheckpointError,
    RefusedCheckpointError,
)

SHARD = "00-model.0001.safetensors"


@pytest.fixture
def store(tmp_path):
    store = CheckpointDirectory(tmp_path / "run")
    save(store, 1)
    save(store, 2)
    return store


@pytest.fixture
def newest(store):
    return store.directory / "step-00000002"


def edit_manifest(folder, old, new):
    text = (folder / "manifest.json").read_text()
    assert old in text
    (folder / "manifest.json").write_text(text.replace(old, new))


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "missing": os.unlink,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("name", ["manifest.json", SHARD, "01-extra.state.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_gives_way_unless_asked_for(store, newest, name, damage):
    DAMAGE[damage](newest / name)
    with pytest.warns(RuntimeWarning, match=f"step 2 is corrupt.*{name}.*Taking step 1"):
        assert mark_of(store.newest()) == 1
    with pytest.raises(CorruptCheckpointError, match=name):
        store.open(2)
    save(store, 2, mark=9)
    assert mark_of(store.newest()) == 9


def test_a_flipped_bit_in_any_byte_is_found(store, newest):
    for path in newest.iterdir():
        sound = path.read_bytes()
        with open(path, "r+b", buffering=0) as file:
            for offset, byte in enumerate(sound):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << offset % 8]), offset)
                with pytest.raises((CorruptCheckpointError, RefusedCheckpointError)):
                    store.open(2)
                os.pwrite(file.fileno(), bytes([byte]), offset)
    assert mark_of(store.open(2)) == 2


def test_with_none_sound_it_raises(store, newest):
    for path in newest.iterdir():
        path.unlink()
    (store.directory / "step-00000001" / SHARD).unlink()
    with pytest.raises(CorruptCheckpointError, match="(?s)Every checkpoint.*step 2.*step 1"):
        store.newest()


def test_a_folder_renamed_to_another_step_is_not_believed(store, newest):
    newest.rename(store.directory / "step-00000003")
    with pytest.raises(CorruptCheckpointError, match="holds step 2"):
        store.open(3)


def test_a_newer_version_is_refused_and_never_deleted(store, newest):
    edit_manifest(newest, '"version": 1', '"version": 2')
    with pytest.raises(RefusedCheckpointError, match="version 2.*Upgrade"):
        store.newest()
    save(CheckpointDirectory(store.directory, keep=1), 3)
    assert store.steps() == [2, 3]


@pytest.mark.parametrize("name", [f"../step-00000001/{SHARD}", "/absent", "..\\x", "C:x", ".."])
def test_a_manifest_that_points_outside_is_refused(store, newest, name):
    edit_manifest(newest, f'"{SHARD}"', json.dumps(name))
    with pytest.raises(RefusedCheckpointError, match="outside its folder"):
        store.newest()


def test_a_link_that_points_outside_is_refused(store, newest, tmp_path):
    (newest / SHARD).rename(tmp_path / "moved")
    (newest / SHARD).symlink_to(tmp_path / "moved")
    with pytest.raises(RefusedCheckpointError, match="outside its folder"):
        store.newest()


def test_a_manifest_may_be_laid_out_anew(store, newest):
    document = json.loads((newest / "manifest.json").read_text())
    text = json.dumps(document, indent=4, sort_keys=True).replace("\n", "\r\n")
    (newest / "manifest.json").write_text(text, encoding="utf-8-sig")
    assert mark_of(store.newest()) == 2


def test_a_folder_that_is_not_proven_ours_is_set_aside_when_saved_over(store, newest):
    (newest / "manifest.json").unlink()
    save(store, 2)
    (aside,) = store.directory.glob("abandoned-*")
    assert (aside / SHARD).exists()


def test_a_step_replaced_while_it_is_opened_is_not_called_corrupt(store, monkeypatch, recwarn):
    real, pending = Checkpoint._open, [lambda: save(store, 2, mark=9)]

    def open_late(self, name):
        if name == SHARD and pending:
            pending.pop()()
        return real(self, name)

    monkeypatch.setattr(Checkpoint, "_open", open_late)
    assert mark_of(store.newest()) == 9
    assert not recwarn
