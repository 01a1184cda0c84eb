"""The Unix sockets over which a router's workers call each other."""

import os
import socket
import tempfile

import pytest

from kvrelay.protocol.errors import StartupError
from kvrelay.router.workers import WorkerSockets


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """One worker, whose temporary folder has a longer path than a Unix address may."""
    (folder := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    public, context = WorkerSockets([socket.socket()], max_requests=1).take(0)
    with public, context.listener:
        yield context


def test_a_socket_is_reachable_and_leaves_no_file(worker):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(worker.addresses[0])
        worker.listener.accept()[0].close()
    assert os.listdir(tempfile.tempdir) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_user_cannot_connect(worker):
    with socket.socket(socket.AF_UNIX) as client, pytest.raises(PermissionError):
        os.seteuid(65534)
        try:
            client.connect(worker.addresses[0])
        finally:
            os.seteuid(0)


def test_a_missing_temporary_folder_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with socket.socket() as public, pytest.raises(StartupError, match="TMPDIR"):
        WorkerSockets([public], max_requests=1)
