"""Saving, finding, pruning and reading checkpoints when nothing goes wrong."""

import json
import math
import os
import shutil
import tracemalloc
import zlib
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

from programs import python
from storage_samples import mark_of, save
from xbackend._base.errors import XBackendError
from xbackend._formats.lazy import HeldArray, read_all
from xbackend._storage import (
    Checkpoint,
    CheckpointDirectory,
    Entry,
    SavePlan,
    is_checkpoint,
    model_files,
    summary,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def save_entries(directory, entries, **options):
    return CheckpointDirectory(directory).save(
        1, SavePlan(entries, **options), backend="torch", world_size=2
    )


def test_no_checkpoint_is_none_and_creates_nothing(tmp_path):
    store = CheckpointDirectory(tmp_path / "absent")
    assert (store.steps(), store.newest()) == ([], None)
    with pytest.raises(FileNotFoundError, match="no step 3"):
        store.open(3)
    assert os.listdir(tmp_path) == []


def test_newest_is_the_highest_number(tmp_path):
    store = CheckpointDirectory(tmp_path / "a" / "b")
    for step in (0, 9, 99_999_999, 100_000_000):
        save(store, step)
    assert store.steps() == [0, 9, 99_999_999, 100_000_000]
    assert (mark_of(store.newest()), mark_of(store.open(9))) == (100_000_000, 9)
    assert len(os.listdir(store.directory)) == 4


def test_shards_are_bounded_plain_safetensors_of_one_object(tmp_path):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {"a.T": grid.T, "b": grid[0], "big": np.ones(100), "n": np.array(7), "e": grid[:0]}
    entry = Entry("model", arrays, {"buffer": np.ones(2)}, {"format": "pt"})
    folder = save_entries(tmp_path, {"net": entry, "other": Entry("x", arrays)}, shard_bytes=64)
    keys = []
    for path in model_files(folder):
        with safe_open(path, "np") as shard:
            assert shard.metadata() == {"format": "pt"}
            keys.append(sorted(shard.keys()))
            for key in keys[-1]:
                np.testing.assert_array_equal(shard.get_tensor(key), arrays[key], strict=True)
    assert keys == [["a.T", "b"], ["big"], ["e", "n"]]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["backend"], manifest["world_size"]) == (1, "torch", 2)
    assert {*manifest["files"], "manifest.json"} == set(os.listdir(folder))
    for name, record in manifest["files"].items():
        assert int(record["crc32"], 16) == zlib.crc32((folder / name).read_bytes())


def test_any_name_stays_inside_the_folder(tmp_path):
    names = ["../up", "a/b", "a_b", "A_B", "", "模型", "x" * 999, "manifest.json"]
    folder = save_entries(tmp_path, {name: Entry("state", state=[name]) for name in names})
    assert [Checkpoint(folder).state(name) for name in names] == [[name] for name in names]
    assert os.listdir(tmp_path) == [folder.name]


def test_arrays_are_fetched_once_each_and_may_share_a_buffer(tmp_path):
    buffer, order = np.empty(1 << 20, np.float32), []

    def fetcher(value):
        def fetch():
            order.append(value)
            buffer[:] = value
            return buffer

        return HeldArray(fetch, buffer.shape, buffer.dtype)

    plan = SavePlan({"m": Entry("model", {str(value): fetcher(value) for value in range(10)})})
    assert order == []
    CheckpointDirectory(tmp_path).save(1, plan, backend="none", world_size=1)
    plan.rehearse()
    assert order == [*range(10), *range(10)]
    for key, array in CheckpointDirectory(tmp_path).newest().arrays("m").items():
        assert (array.read() == int(key)).all()


def test_a_large_transposed_array_passes_through_little_memory(tmp_path):
    weight = np.arange(1 << 25, dtype=np.int32).reshape(1 << 13, -1)
    target = np.empty_like(weight)
    tracemalloc.start()
    try:
        save_entries(tmp_path, {"m": Entry("model", {"w": weight.T})})
        CheckpointDirectory(tmp_path).newest().arrays("m")["w"].read_into(target.T)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(target, weight)
    assert peak < weight.nbytes / 2


def test_many_arrays_are_read_together(tmp_path):
    arrays = {f"w{n}": np.arange(n * 700_000, dtype="i4").reshape(n, 700_000) + n for n in range(5)}
    save_entries(tmp_path, {"m": Entry("model", arrays)})
    stored = CheckpointDirectory(tmp_path).newest().arrays("m") | {"w2": HeldArray.of(arrays["w2"])}
    buffers = {key: np.empty(array.shape, "f8", order="F") for key, array in arrays.items()}
    read_all((stored[key], buffer) for key, buffer in buffers.items())
    assert all(np.array_equal(buffers[key], array) for key, array in arrays.items())


def test_checksums_are_the_same_without_zlib_ng():
    python(
        "import sys; sys.modules['zlib_ng'] = None; "
        "from xbackend._storage import CheckpointDirectory; "
        f"assert CheckpointDirectory({str(FIXTURE)!r}).open(7, verify=True).step == 7"
    )


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({1: Entry("x")}, "must be a str"),
        ({"m": Entry("x", {"__metadata__": np.ones(1)})}, "allows no key"),
        ({"m": Entry("x", {"w": np.ones(1, "c16")})}, r"objects\['m'\]\['w'\].*complex128"),
        ({"m": Entry("x", {"w": [1]})}, "no array"),
        ({"m": Entry("x", metadata={"a": 1})}, "strings"),
        ({"m": Entry("x", state=[print], path="extra")}, r"store extra\[0\]"),
        (
            {"m": Entry("x", {"w": HeldArray(lambda: np.ones(5), (6,), np.dtype("f8"))})},
            "announced",
        ),
    ],
)
def test_what_cannot_be_stored_leaves_nothing(tmp_path, entries, message):
    with pytest.raises(XBackendError, match=message):
        save_entries(tmp_path, entries)
    assert os.listdir(tmp_path) == []


def test_keep_deletes_only_our_own_older_folders(tmp_path):
    directory = tmp_path / "run"
    store = CheckpointDirectory(directory, keep=2)
    shutil.copytree(save(store, 5), directory / "best")
    shutil.copytree(directory / "best", directory / "step-00000004")
    (directory / "step-00000003").symlink_to(save(CheckpointDirectory(tmp_path / "elsewhere"), 3))
    (directory / "step-00000002").mkdir()
    (directory / "step-00000002" / "notes.txt").write_text("mine")
    (directory / "step-00000001").write_text("mine")
    theirs = set(os.listdir(directory)) - {"step-00000005"}
    for step in (6, 7, 8):
        save(store, step)
    assert set(os.listdir(directory)) == theirs | {"step-00000007", "step-00000008"}
    assert mark_of(store.open(3)) == 3
    for step in (1, 2):
        with pytest.raises(OSError, match="in the way"):
            save(store, step)


def test_saving_a_step_again_replaces_it_under_an_open_reader(tmp_path):
    store = CheckpointDirectory(tmp_path, keep=1)
    save(store, 1, mark=10)
    reader = store.newest()
    save(store, 1, mark=20)
    assert (mark_of(reader), mark_of(store.newest())) == (10, 20)
    assert reader.fingerprint != store.newest().fingerprint == store.open(1).fingerprint
    assert os.listdir(tmp_path) == ["step-00000001"]


def test_a_rollback_sets_higher_steps_aside_for_good(tmp_path):
    for step in (10, 20, 30):
        save(CheckpointDirectory(tmp_path), step)
    store = CheckpointDirectory(tmp_path, keep=1)
    with pytest.warns(RuntimeWarning, match=r"below existing steps \(20, 30\)"):
        save(store, 15)
    assert store.steps() == [15]
    save(store, 40)
    assert sorted(mark_of(Checkpoint(path)) for path in tmp_path.glob("abandoned-*")) == [20, 30]


def test_one_checkpoint_is_not_taken_for_an_empty_directory(tmp_path):
    with pytest.raises(ValueError, match="is one checkpoint"):
        CheckpointDirectory(save(CheckpointDirectory(tmp_path), 1)).newest()


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="keep"):
        CheckpointDirectory(tmp_path, keep=0)
    with pytest.raises(ValueError, match="step"):
        save(CheckpointDirectory(tmp_path), -1)
    (tmp_path / "file").touch()
    with pytest.raises(XBackendError, match="Not a directory"):
        CheckpointDirectory(tmp_path / "file").newest()


def test_model_files_chooses_or_lists_the_candidates(tmp_path):
    model = Entry("model", {"w": np.ones(2)})
    folder = save_entries(tmp_path, {"g": model, "d": model, "loader": Entry("loader", state=1)})
    with pytest.raises(ValueError, match="several models.*'g', 'd'"):
        model_files(folder)
    with pytest.raises(ValueError, match="no object 'x'.*'g', 'd', 'loader'"):
        model_files(folder, "x")
    with pytest.raises(ValueError, match="no weights"):
        model_files(folder, "loader")
    (shard,) = model_files(folder, "d")
    assert model_files(tmp_path, "d") == [shard]
    shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match="checksum"):
        model_files(folder, "d")
    with pytest.raises(ValueError, match="checksum"):
        summary(folder)
    assert len(model_files(folder, "g")) == 1


def test_is_checkpoint(tmp_path):
    folder = save(CheckpointDirectory(tmp_path / "run"), 1)
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    others = [tmp_path, tmp_path / "absent", folder / "manifest.json"]
    assert [is_checkpoint(path) for path in (folder, folder.parent)] == [True, True]
    assert not any(map(is_checkpoint, others))
    (folder / "manifest.json").unlink()
    assert is_checkpoint(folder)


def test_version_1_still_opens():
    checkpoint = CheckpointDirectory(FIXTURE).newest()
    assert (checkpoint.step, checkpoint.backend, checkpoint.world_size) == (7, "torch", 2)
    arrays = checkpoint.arrays("model")
    assert arrays["weight"].read().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert arrays["bias"].dtype == ml_dtypes.bfloat16
    state = checkpoint.state("extra")
    assert state.pop("history").tolist() == [1, 2]
    assert state == {
        "best": math.inf,
        "milestones": Counter({30: 1}),
        "betas": (0.9, 0.999),
        "seen": {b"a"},
        "loss": np.float32(0.25),
    }
    lines = summary(FIXTURE).splitlines()
    assert lines[0].endswith("steps 7")
    assert "by torch, world size 2" in lines[2]
    assert lines[-2].split()[:4] == ["model", "model", "2", "1"]
