"""Kills, a full disk, failed renames and a second job: the last good checkpoint stays."""

import errno
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import storage_samples
from storage_samples import mark_of, plan, save
from xbackend._base.errors import StorageError
from xbackend._formats.lazy import HeldArray
from xbackend._storage import CheckpointDirectory, Entry, SavePlan, steps

pytestmark = pytest.mark.filterwarnings("error", "ignore:Step .* (was saved below|is saved, but)")

# After steps 10, 20 and 30: a new step, one saved again, a rollback, and both at once.
SAVES = [40, 30, 15, 10]


@pytest.fixture
def store(tmp_path):
    store = CheckpointDirectory(tmp_path / "run", keep=3)
    for step in (10, 20, 30):
        save(store, step)
    return store


def hidden(store):
    return [name for name in os.listdir(store.directory) if name.startswith(".")]


def copy_of(store, name):
    return CheckpointDirectory(
        shutil.copytree(store.directory, store.directory.with_name(name)), keep=3
    )


def assert_recovers(store):
    for step in store.steps():
        mark_of(store.open(step))
    save(store, 10**6)
    assert mark_of(store.newest()) == 10**6
    assert hidden(store) == []


@contextmanager
def saver(directory, first, count=10**6):
    command = [sys.executable, storage_samples.__file__, str(directory), str(first), str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_kill_9_at_random_moments(tmp_path, kills):
    rng, store, mark = random.Random(kills), CheckpointDirectory(tmp_path, keep=2), -1
    for _ in range(kills):
        with saver(tmp_path, mark + 1) as process:
            first = process.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
            last_done = int((first + process.stdout.read()).split()[-1])
            assert process.wait() == -signal.SIGKILL
        mark = mark_of(store.newest())
        assert mark in (last_done, last_done + 1)
    assert_recovers(store)


@pytest.mark.parametrize("step", SAVES)
def test_a_crash_before_any_one_change_to_the_disk(store, monkeypatch, step):
    """A copy of the directory at that moment is what a killed process would leave."""
    copies, busy = [], []

    def copying_first(real):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                copies.append(copy_of(store, f"crash-{len(copies)}"))
                busy.clear()
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "mkdir", "rmdir", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(store, step, mark=99)
    marks = [mark_of(copy.newest()) for copy in copies]
    assert [mark for mark, _ in itertools.groupby(marks)] == [30, 99]
    for copy in copies:
        assert_recovers(copy)


@pytest.mark.parametrize("step", SAVES)
@pytest.mark.parametrize("call", ["rename", "fsync"])
def test_any_one_failed_rename_or_sync(store, monkeypatch, call, step):
    real, raised = getattr(os, call), 0
    for doomed in itertools.count():
        copy, calls = copy_of(store, f"try-{doomed}"), itertools.count()

        def failing(*args, calls=calls, doomed=doomed):
            if next(calls) == doomed:
                raise OSError(errno.EIO, "Input/output error")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                save(copy, step, mark=99)
                allowed = (99,)
            except StorageError:
                allowed, raised = (30, 99), raised + 1
                assert 10 in copy.steps()
        assert mark_of(copy.newest()) in allowed
        assert_recovers(copy)
        if next(calls) <= doomed:
            break
    assert raised == doomed if call == "fsync" else raised > 0


def test_all_is_synced_before_the_rename_and_the_rename_before_pruning(store, monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), events.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "rename", lambda a, b: (rename(a, b), events.append(b.name)))
    folder = save(store, 40)
    published = events.index(folder.name)
    assert set(events[:published]) == {path.stat().st_ino for path in (folder, *folder.iterdir())}
    assert events[published + 1 :] == [store.directory.stat().st_ino, "step-00000010"]


def test_a_write_that_the_kernel_cuts_short(store):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, before[1]))
    try:
        with pytest.raises(StorageError, match="save step 30.*too large"):
            store.save(30, plan(99, 1 << 20), backend="none", world_size=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (store.steps(), mark_of(store.newest()), hidden(store)) == ([10, 20, 30], 30, [])


def test_a_full_disk_says_what_to_do(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="No space left.*Free some space") as caught:
        save(store, 40)
    assert caught.value.errno == errno.ENOSPC
    assert (store.steps(), hidden(store)) == ([10, 20, 30], [])


def save_with_pause(store, step, meanwhile):
    def fetch():
        meanwhile()
        return np.ones(2)

    entry = Entry("model", {"a": np.ones(2), "b": HeldArray(fetch, (2,), np.dtype("f8"))})
    store.save(step, SavePlan({"m": entry}, shard_bytes=1), backend="none", world_size=1)


def test_ctrl_c_leaves_nothing(store):
    with pytest.raises(KeyboardInterrupt):
        save_with_pause(store, 40, lambda: signal.default_int_handler(signal.SIGINT, None))
    assert (store.steps(), hidden(store)) == ([10, 20, 30], [])


def test_an_atexit_handler_can_save(tmp_path):
    script = "import atexit, storage_samples as s; atexit.register(s.save_from, '.', 0, 1)"
    paths = [os.path.dirname(storage_samples.__file__), *sys.path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, timeout=60)
    assert CheckpointDirectory(tmp_path).steps() == [1]


def test_another_job_leaves_work_in_progress_alone(tmp_path):
    def other_job():
        with saver(tmp_path, 0, 2) as process:
            assert process.wait(60) == 0

    save_with_pause(CheckpointDirectory(tmp_path), 40, other_job)
    assert CheckpointDirectory(tmp_path).steps() == [1, 2, 40]
    assert list(CheckpointDirectory(tmp_path).newest().arrays("m")) == ["a", "b"]


def test_two_jobs_and_a_reader_at_once(tmp_path):
    store = CheckpointDirectory(tmp_path, keep=2)
    save(store, 0)
    with saver(tmp_path, 0, 40) as one, saver(tmp_path, 0, 40) as two:
        deadline = time.monotonic() + 120
        while one.poll() is None or two.poll() is None:
            assert mark_of(store.newest()) < 40
            assert time.monotonic() < deadline
        assert (one.returncode, two.returncode) == (0, 0)
    assert_recovers(store)


def test_a_stuck_job_gives_a_timeout(store, monkeypatch):
    monkeypatch.setattr(steps, "_LOCK_TIMEOUT", 0.05)
    with steps.directory_lock(store.directory), pytest.raises(TimeoutError, match="has held"):
        save(store, 40)
    assert (store.steps(), hidden(store)) == ([10, 20, 30], [])


def test_without_locks_only_old_leftovers_go(store, monkeypatch):
    def unsupported(descriptor, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    old, recent = (store.directory / f".xbackend-work-{digit * 16}" for digit in "01")
    old.mkdir()
    recent.mkdir()
    os.utime(old, (0, 0))
    save(store, 40)
    assert hidden(store) == [recent.name]


def test_locks_that_do_not_reach_another_machine_fail_the_save(store, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    with pytest.raises(StorageError, match="save step 50"):
        save_with_pause(store, 50, lambda: save(store, 40))
    assert mark_of(store.newest()) == 40
