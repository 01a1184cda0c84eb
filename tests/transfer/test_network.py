"""Identity and exits, which the network backends share."""

import socket
import time

import msgspec
import numpy as np
import pytest
import torch

from kvrelay.transfer.backend import TransferError, why_not_free
from kvrelay.transfer.backends.beacon import Beacon
from kvrelay.transfer.backends.exits import Exits
from kvrelay.transfer.backends.network import NetworkBackend
from tests.support.cluster import eventually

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


def test_an_exit_counts_only_once_our_sockets_have_been_read():
    gone, exits = msgspec.structs.replace(Beacon("127.0.0.1").identity, token=bytes(16)), Exits()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as writer:
            writer.sendall(bytes(1000))
        for _ in range(15):
            assert not exits.has_exited(gone)
            time.sleep(0.1)
        with listener.accept()[0] as accepted:
            accepted.recv(1000)
            eventually(lambda: exits.has_exited(gone))
