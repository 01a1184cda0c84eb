"""Identity and exits, which the network backends share."""

import socket
from contextlib import closing
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from kvrelay.net.ports import reset_on_close
from kvrelay.transfer.backend import TransferError, why_not_free
from kvrelay.transfer.backends.beacon import Beacon, ExitDetector, Identity, Line
from kvrelay.transfer.backends.local import this_host
from kvrelay.transfer.backends.network import NetworkBackend
from tests.support.cluster import eventually, free_port

CPU = torch.device("cpu")


class FakeLibrary:
    """It is also its own link."""

    batch_ranges = 20

    def __init__(self):
        self.links, self.batches, self.failing = 0, [], False

    def register(self, segment):
        pass

    def describe(self):
        return b""

    def link(self, peer, description, line):
        self.links += 1
        return self

    def write(self, ranges, source, destination):
        if self.failing:
            raise OSError("broken")
        self.batches.append(len(ranges))

    def close(self):
        pass


def test_a_failed_write_may_still_land_and_the_next_connects_again():
    library = FakeLibrary()
    backend = NetworkBackend("fake", "127.0.0.1", library)
    address = backend.allocate(64, CPU).data_ptr()
    connection, ranges = backend.connect(backend.endpoint()), np.array([(address, address, 64)] * 21)

    library.failing = True
    with pytest.raises(TransferError, match="broken") as caught:
        connection.write(ranges)
    assert caught.value.may_still_land

    library.failing = False
    connection.write(ranges)
    connection.close()
    assert (library.links, library.batches) == (2, [16, 16, 20, 1])  # each link is warmed first


def test_a_successor_at_the_same_address_gets_nothing_and_proves_the_exit():
    library = FakeLibrary()
    backend = NetworkBackend("fake", "127.0.0.1", library)
    endpoint = msgspec.msgpack.decode(backend.endpoint())
    endpoint["identity"]["token"] = bytes(16)
    predecessor = msgspec.msgpack.encode(endpoint)

    with pytest.raises(TransferError, match="taken its place"):
        backend.connect(predecessor)
    assert library.links == 0
    eventually(lambda: backend.has_exited(predecessor))


def test_only_a_library_that_can_deregister_gives_a_backend_that_can_free():
    library, deregistered = FakeLibrary(), []
    assert "no way to free" in why_not_free(NetworkBackend("fake", "127.0.0.1", library))
    library.deregister = deregistered.append
    assert why_not_free(NetworkBackend("fake", "127.0.0.1", library, "it clings")) == "it clings"
    backend = NetworkBackend("fake", "127.0.0.1", library)
    assert why_not_free(backend) is None
    address = backend.allocate(64, CPU).data_ptr()
    backend.free()
    assert [segment.address for segment in deregistered] == [address]


def test_an_exit_counts_only_once_our_sockets_have_been_read(monkeypatch):
    monkeypatch.setattr("kvrelay.transfer.backends.beacon._SCAN_SECONDS", 0)  # so that each call scans
    gone, exits = replace(Beacon("127.0.0.1").identity, token=bytes(16)), ExitDetector()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as writer:
            writer.sendall(bytes(1000))
        eventually(lambda: exits.has_exited(gone) or exits._watches[gone]._gone)
        assert not any(exits.has_exited(gone) for _ in range(5))
        with listener.accept()[0] as accepted:
            accepted.recv(1000)
            eventually(lambda: exits.has_exited(gone))


def watch_until_it_has_dialled_again(exits, identity, times=3):
    """Whether the peer counted as gone, before the drain of our own sockets."""
    with patch("kvrelay.transfer.backends.beacon.Line", wraps=Line) as dial:
        eventually(lambda: exits.has_exited(identity) or exits._watches[identity]._gone or dial.call_count >= times)
    return exits._watches[identity]._gone


@pytest.mark.parametrize("host", [this_host(), "another host"], ids=["same host", "another host"])
def test_a_refused_port_alone_is_no_exit(host):
    running = Beacon("127.0.0.1").identity
    rejected = replace(running, port=free_port(), process=replace(running.process, host=host))
    assert not watch_until_it_has_dialled_again(ExitDetector(), rejected)


@pytest.mark.parametrize(("ending", "is_gone"), [("closed", True), ("reset", False), ("closed ungreeted", False)])
def test_on_another_host_an_exit_is_an_orderly_close_and_then_a_refusal(ending, is_gone):
    exits = ExitDetector()
    with socket.create_server(("127.0.0.1", free_port())) as listener:
        peer = Identity(*listener.getsockname(), bytes(16))
        assert not exits.has_exited(peer)
        line = listener.accept()[0]
    with line:
        if ending != "closed ungreeted":
            line.sendall(bytes(24))
            eventually(lambda: exits.has_exited(peer) or exits._watches[peer]._line.greeting)
        if ending == "reset":
            reset_on_close(line)
    assert watch_until_it_has_dialled_again(exits, peer) == is_gone


def test_a_beacon_that_frees_its_memory_does_not_close_its_lines_as_an_exit_does():
    beacon = Beacon("127.0.0.1")
    with closing(Line(beacon.identity)) as line:
        line.await_greeting(0)
        beacon.next_generation()
        with pytest.raises(ConnectionResetError):
            eventually(line.check)
