"""The store in memory, and its state file."""

import asyncio

import pytest

from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.bootstrap.store import LEASE_SECONDS, MemoryStore, StoreUnavailableError, open_state_file
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.errors import StartupError
from tests.support.fakes import record

PAUSED = DesiredState(7, pause="abort")


def test_a_lease_lasts_while_it_is_renewed():
    store = MemoryStore()
    asyncio.run(store.put(record("a", "decode")))
    asyncio.run(store.put(record("b", "decode")))
    version = store.version

    asyncio.run(store.tick(3))
    asyncio.run(store.put(record("a", "decode")))
    assert store.version == version
    asyncio.run(store.tick(LEASE_SECONDS - 2))
    assert (list(store.records), store.version != version) == (["a"], True)


def test_a_new_directory_is_incomplete_for_one_lease():
    store = MemoryStore()
    asyncio.run(store.tick(LEASE_SECONDS - 1))
    assert not store.complete
    asyncio.run(store.tick(1))
    assert store.complete


def test_the_default_file_outlasts_a_crash_of_its_own_cluster_but_not_a_stop(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(MemoryError), open_state_file(None, 1, "secret") as file:
        asyncio.run(MemoryStore(file).replace_desired_state(PAUSED))
        raise MemoryError
    for port, token, expected in [(2, "secret", 0), (1, "other", 0), (1, "secret", 7), (1, "secret", 0)]:
        with open_state_file(None, port, token) as file:
            assert MemoryStore(file).desired_state().version == expected


def test_a_server_runs_without_a_default_file_if_it_must(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with open_state_file(None, 1, "") as file:
        assert (file, "--state-file" in caplog.text) == (None, True)


def test_a_named_file_stays_small_and_loses_nothing_to_a_write_that_was_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay.bootstrap.store._MAX_BYTES", 500)
    for version in range(1, 20):
        with open_state_file(str(path := tmp_path / "state"), 1, "") as file:
            assert MemoryStore(file).desired_state().version == version - 1
            file.write({"": DesiredState(version)})
        path.write_bytes(path.read_bytes() + b'\n{"version":99,"adap')
        assert path.stat().st_size < 1000


def test_a_change_that_cannot_be_written_is_not_made(tmp_path, monkeypatch):
    with open_state_file(str(tmp_path / "state"), 1, "") as file:
        store = MemoryStore(file)
        monkeypatch.setattr("os.pwrite", lambda *_: 0)
        with pytest.raises(StoreUnavailableError, match="disk is full"):
            asyncio.run(store.replace_desired_state(PAUSED))
    assert store.desired_state() == DesiredState()


def test_a_file_that_cannot_serve_is_refused_by_its_flag(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with open_state_file(str(tmp_path / "taken"), 1, ""):
        for name, cause in [("notes", "something else"), ("taken", "another bootstrap"), ("no/folder", "No such")]:
            with (
                pytest.raises(StartupError, match=f"--state-file .*{cause}"),
                open_state_file(str(tmp_path / name), 1, ""),
            ):
                pass
    with pytest.raises(StartupError, match="--etcd or --state-file"):
        EtcdSettings(etcd="localhost:1", state_file="state")
