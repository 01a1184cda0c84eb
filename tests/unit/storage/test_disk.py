import fcntl
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from kvrelay.node.cache_tiers import open_storage
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage import base, disk
from tests.support.stored_pages import PAGE_BYTES, get, prefix, put

A, B, C = prefix("a", 6), prefix("b", 6), prefix("c", 6)
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def opened(folder, blocks=100, identity=b"model", size=PAGE_BYTES, model="ours"):
    settings = NodeSettings(disk_cache=str(folder), disk_cache_gib=blocks * 4096 / GIB)
    return open_storage(settings, identity, size, "", model)


def file_of(storage, digest):
    (path,) = storage.path.glob(f"*{digest.hex()}*")
    return path


def blocks_in(storage):
    blocks = 0
    for path in storage.path.glob("*.kvpage*"):
        with suppress(FileNotFoundError):  # a writer that gives up removes its parts without the lock
            blocks += -(-path.stat().st_size // 4096)
    return blocks


def exit_code_of(work):
    process = FORK.Process(target=work)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(("size", "pages"), [(PAGE_BYTES, 150), (2**21, 12)])
def test_pages_survive_a_restart_and_are_read_up_to_the_first_gap(tmp_path, size, pages):
    digests = prefix("long", pages)
    assert put(opened(tmp_path, 10_000, size=size), digests, size=size) == pages
    storage = opened(tmp_path, 10_000, size=size)
    assert storage.count(digests + A) == get(storage, digests + A, size) == pages
    file_of(storage, digests[7]).unlink()
    assert storage.count(digests) == get(storage, digests, size) == 7
    assert storage.count([]) == get(storage, []) == put(storage, []) == 0


def test_a_file_of_format_version_1_is_still_read(tmp_path):
    shutil.copytree(Path(__file__).parent / "version1", tmp_path / "kvrelay-pages")
    assert get(opened(tmp_path, size=64), A[:1], 64) == 1


def test_the_least_recently_used_go_first_and_ends_before_starts(tmp_path):
    storage = opened(tmp_path, 14)
    put(storage, A), put(storage, B), get(storage, A), put(storage, C)
    assert [storage.count(digests) for digests in (A, B, C)] == [6, 2, 6]
    assert storage.take_evicted() == B[:1:-1]
    assert storage.take_evicted() == []


def test_a_prefix_that_was_stored_in_pieces_loses_its_end_first(tmp_path):
    storage = opened(tmp_path, 8)
    put(storage, A[:3]), put(storage, A), put(storage, B)
    assert storage.count(A) == 2


def test_a_prefix_that_is_larger_than_the_folder_keeps_its_start(tmp_path):
    storage, digests = opened(tmp_path, 70), prefix("long", 200)
    assert put(storage, digests) == get(storage, digests) == blocks_in(storage) == 70


def test_a_lower_limit_and_the_limit_on_files_hold(tmp_path, monkeypatch):
    put(opened(tmp_path), A + B)
    assert put(storage := opened(tmp_path, 8), C[:1]) == 1
    assert blocks_in(storage) == 8
    monkeypatch.setattr(disk, "MAX_FILES", 3)
    assert put(storage, B) == blocks_in(storage) == 3


def test_processes_of_several_models_share_one_bound(tmp_path):
    def work(seed):
        size, chance = PAGE_BYTES * (1 + seed % 2), random.Random(seed)
        storage, hits = opened(tmp_path, 60, b"%d" % size, size), 0
        for _ in range(60):
            digests = prefix(chance.randrange(12), chance.randint(1, 12))
            put(storage, digests, size=size)
            hits += get(storage, digests, size)
            with open(storage.path / "ledger") as ledger:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                assert blocks_in(storage) <= 60
        assert hits

    processes = [FORK.Process(target=work, args=[seed]) for seed in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert blocks_in(opened(tmp_path)) > 30


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 2
    path.write_bytes(data)


def of_another_model(path):
    put(other := opened(path.parent.parent / "other", identity=b"other"), A)
    file_of(other, A[3]).rename(path)


DAMAGE = {
    "torn": lambda path: flip(path, -1),
    "another version": lambda path: flip(path, 8),
    "truncated": lambda path: os.truncate(path, 1000),
    "empty": lambda path: os.truncate(path, 0),
    "longer": lambda path: os.truncate(path, path.stat().st_size + 1),
    "renamed": lambda path: shutil.copy(next(path.parent.glob(f"*{A[0].hex()}*")), path),
    "another model": of_another_model,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a link": lambda path: (path.unlink(), path.symlink_to("ledger")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_a_miss_and_can_be_stored_again(tmp_path, caplog, damage):
    put(storage := opened(tmp_path), A)
    for _ in range(3):
        DAMAGE[damage](file_of(storage, A[3]))
        assert get(storage, A) == 3
        assert storage.take_evicted() == [A[3]]
        assert put(storage, A) == get(storage, A) == 6
    assert len(caplog.records) == 1


def test_another_format_version_lives_beside_ours(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(base, "FORMAT_VERSION", 2)
        put(opened(tmp_path), A)
    storage = opened(tmp_path)
    assert get(storage, A) == 0
    assert blocks_in(storage) == 6


@pytest.mark.parametrize("ledger", [b"", b"\0" * 24, b"\xff" * 99])
def test_a_damaged_ledger_is_counted_again(tmp_path, ledger):
    put(storage := opened(tmp_path, 8), A)
    (storage.path / "ledger").write_bytes(ledger)
    assert put(storage, B) == 6
    assert blocks_in(storage) == 8


def test_what_a_crash_in_mid_write_leaves_is_not_read_and_is_evicted(tmp_path):
    def crash():
        os.utime = lambda path, **_: os.kill(os.getpid(), signal.SIGKILL) if ".part" in path else os.stat(path)
        put(opened(tmp_path), A)

    assert exit_code_of(crash) == -signal.SIGKILL
    storage = opened(tmp_path, 6)
    assert (get(storage, A), blocks_in(storage)) == (0, 6)
    assert put(storage, A) == get(storage, A) == blocks_in(storage) == 6


def test_a_frozen_holder_of_the_ledger_stops_only_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.05)
    put(storage := opened(tmp_path), A)
    with open(storage.path / "ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert (put(storage, B), get(storage, A)) == (0, 6)
    assert put(storage, B) == 6


def test_a_folder_that_vanishes_is_made_again(tmp_path):
    put(storage := opened(tmp_path / "cache"), A)
    shutil.rmtree(tmp_path / "cache")
    assert storage.clear()
    assert storage.count(A) == get(storage, A) == 0
    assert put(storage, A) == get(storage, A) == 6


def test_only_its_own_files_are_deleted_and_only_their_owner_can_read_them(tmp_path):
    storage, other = opened(tmp_path, 12), opened(tmp_path, 12, b"other", model="other")
    theirs = [tmp_path / "notes", storage.path / "notes", storage.path / "mine.kvpage", storage.path / A[0].hex()]
    for path in theirs:
        path.write_text("keep me")
    put(storage, A), put(storage, B), put(other, C)
    assert (storage.path.stat().st_mode & 0o777, file_of(storage, B[0]).stat().st_mode & 0o777) == (0o700, 0o600)
    storage.clear()
    assert (get(storage, B), get(storage, C), get(other, C)) == (0, 0, 6)
    assert all(path.read_text() == "keep me" for path in theirs)


def test_a_clear_removes_every_version_and_layout_of_its_model_and_pages_whose_model_is_unknown(tmp_path):
    put(unrecorded := opened(tmp_path, identity=b"unrecorded"), A)
    shutil.rmtree(unrecorded.path / "models")
    put(opened(tmp_path, identity=b"before a restart"), A), put(opened(tmp_path, identity=b"other heads"), B)
    put(other := opened(tmp_path, identity=b"other", model="other"), C)
    put(storage := opened(tmp_path), A)
    storage.set_identity(b"half an update")
    assert storage.clear()
    assert (blocks_in(storage), get(other, C), len([*storage.path.glob("models/*")])) == (6, 6, 1)


def test_a_limit_on_the_size_of_files_leaves_nothing_behind(tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert put(storage := opened(tmp_path), A) == 0
        assert not list(storage.path.glob("*.part"))

    assert exit_code_of(limited) == 0


def on_a_small_disk(folder):
    storage = opened(folder, 1000)
    for name in range(10):  # 60 pages, on a disk of 16 blocks
        assert put(storage, prefix(name, 6)) == get(storage, prefix(name, 6)) == 6
    storage, digests = opened(folder, 1000), prefix("long", 40)
    assert 10 < put(storage, digests) == get(storage, digests) < 16
    assert not list(storage.path.glob("*.part"))

    subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
    assert not storage.clear()
    assert (put(storage, A), get(storage, digests[:10])) == (0, 10)
    with pytest.raises(StartupError, match=r"--disk-cache .*Read-only"):
        opened(folder)


def test_a_full_disk_takes_new_pages_for_old_and_a_read_only_one_is_still_read(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"', tmp_path]
    if subprocess.run([*mount, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = f"from tests.unit.storage.test_disk import on_a_small_disk; on_a_small_disk({str(tmp_path)!r})"
    run = subprocess.run([*mount, sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("full disk") == 2  # once for each start


def test_what_cannot_work_is_refused_at_the_start_by_its_flag(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(StartupError, match="cannot write to --disk-cache"):
            opened(folder)
    with pytest.raises(StartupError, match="--disk-cache-gib"):
        opened(tmp_path, 0)
    with pytest.raises(StartupError, match="--disk-cache or --mooncake-store"):
        open_storage(NodeSettings(disk_cache=str(tmp_path), mooncake_store="127.0.0.1:1"), b"", 1, "")
