"""What every backend must do, with every protocol that needs no RDMA NIC, between real processes.

By default the slow tests run on one built-in backend each, and the rest of the matrix is `long`.
KVRELAY_TEST_BACKENDS=name:protocol,... runs all tests on other backends, such as nixl:rdma or a third party's.
"""

import os
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from kvrelay.transfer.backend import BackendOptions, TransferError
from tests.integration.transfer.peers import SIZES, Peer, pattern
from tests.support.cluster import eventually
from tests.support.hosts import hosts, private_network

CHOSEN = os.environ.get("KVRELAY_TEST_BACKENDS")
BACKENDS = (CHOSEN or "local:ipc,mooncake:tcp,nixl:tcp,nixl:ipc").split(",")
ACROSS_HOSTS = [backend for backend in BACKENDS if backend.endswith(":tcp")]
POOL, MIB = SIZES["pool"], 2**20
WHOLE = [(start, start, MIB) for start in range(0, POOL, MIB)]


def case(*values, is_default):
    return pytest.param(*values, marks=() if CHOSEN or is_default else pytest.mark.long)


def backends(*by_default):
    return [case(backend, is_default=backend in by_default) for backend in BACKENDS]


def by_default_on(*names):
    return pytest.mark.parametrize("start", backends(*names), indirect=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module", params=backends("local:ipc", "mooncake:tcp", "nixl:tcp"))
def start(request, device):
    """Starts one more process on the same host."""
    name, protocol = request.param.split(":")
    with ExitStack() as stack:
        network = stack.enter_context(private_network()) if name == "mooncake" else None  # it listens everywhere

        def start(prepare=None):
            peer = Peer(network)
            stack.callback(peer.kill)
            if prepare:
                peer.run(prepare)
            return peer.start(name, BackendOptions(device, "localhost", protocol))

        yield start


@pytest.fixture(scope="module")
def pair(start):
    return start(), start()


@pytest.fixture
def writer(pair):
    pair[0].fill(0)
    return pair[0]


@pytest.fixture
def receiver(pair):
    pair[1].fill(None)
    return pair[1]


def between(writer, receiver, offsets, block="pool"):
    """The arguments of a write."""
    bases = np.array([writer.bases[block], receiver.bases[block], 0])
    return receiver.endpoint, np.array(offsets, np.int64).reshape(-1, 3) + bases


def assert_lands(writer, receiver, offsets, block="pool"):
    sent, expected = writer.read(block), receiver.read(block)
    for source, destination, size in offsets:
        expected[destination : destination + size] = sent[source : source + size]
    writer.write(*between(writer, receiver, offsets, block))
    assert np.array_equal(receiver.read(block), expected)


def begin_write_to_frozen(writer, receiver, offsets):
    """Returns once the write is stuck at the receiver, or has ended because it needs no help from there."""
    writer.begin(*between(writer, receiver, offsets))
    eventually(lambda: writer.is_finished(receiver.endpoint) or receiver.has_unread_input())


def stays_false(condition, seconds=1.5):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            return False
        time.sleep(0.1)
    return True


def test_connecting_changes_no_memory(writer, receiver):
    assert writer.reach == receiver.reach
    writer.write(*between(writer, receiver, []))
    assert not any(receiver.read(block).any() for block in SIZES)


def test_ranges_land_exactly_where_they_should_in_both_allocations(writer, receiver):
    assert_lands(writer, receiver, [(0, POOL - 64, 64), (4096, 128, MIB + 64), (POOL - 2**17, 2 * MIB, 2**17)])
    assert_lands(writer, receiver, [(64, 0, 64), (0, 4096 - 128, 128)], "slots")


def test_one_write_takes_thousands_of_scattered_ranges(writer, receiver):
    places = np.random.default_rng(1).permutation(POOL // 1024)[:10_000].reshape(2, -1) * 1024
    assert_lands(writer, receiver, [(source, destination, 512) for source, destination in places.T])


def test_bytes_are_visible_as_soon_as_a_write_returns(writer, receiver):
    for seed in range(1, 9):
        writer.fill(seed)
        expected = pattern(seed, "pool")[: 4 * MIB]
        writer.write(*between(writer, receiver, WHOLE[:4]))
        assert np.array_equal(receiver.read("pool", 4 * MIB), expected)


@pytest.mark.parametrize("outside", [-64, POOL - 64])
def test_a_destination_outside_registered_memory_fails_the_write_alone(writer, receiver, outside):
    with pytest.raises(TransferError, match="registered memory") as caught:
        writer.write(*between(writer, receiver, [(0, 0, 128), (0, outside, 128)]))
    assert not caught.value.may_still_land
    assert not receiver.read("pool").any()
    assert_lands(writer, receiver, WHOLE[:1])


def test_a_closed_connection_can_be_made_again(writer, receiver):
    writer.write(receiver.endpoint)
    writer.disconnect(receiver.endpoint)
    assert_lands(writer, receiver, WHOLE[:1])


@by_default_on("nixl:tcp")
def test_an_idle_backend_uses_next_to_no_cpu(writer, receiver):
    writer.write(*between(writer, receiver, WHOLE))
    before = writer.cpu_seconds() + receiver.cpu_seconds()
    time.sleep(1)
    assert writer.cpu_seconds() + receiver.cpu_seconds() - before < 0.1


@by_default_on("mooncake:tcp")
def test_a_stalled_peer_holds_up_only_its_own_writes(start, writer, receiver):
    stalled = start()
    for offsets in (WHOLE[:1], WHOLE):  # at first contact, and then when connected
        with stalled.frozen():
            begin_write_to_frozen(writer, stalled, offsets)
            writer.write(*between(writer, receiver, WHOLE))
        writer.finish(stalled.endpoint)  # it would have timed out, if the other write had had to wait for it
    assert np.array_equal(stalled.read("pool"), pattern(0, "pool"))
    stalled.kill()


@by_default_on("local:ipc", "mooncake:tcp")
def test_a_frozen_writer_has_not_exited_and_a_killed_one_has(start, receiver):
    doomed = start()
    doomed.write(*between(doomed, receiver, WHOLE))
    assert stays_false(lambda: receiver.has_exited(doomed.endpoint), 0.3)
    doomed.freeze()
    assert stays_false(lambda: receiver.has_exited(doomed.endpoint))
    doomed.kill()
    eventually(lambda: receiver.has_exited(doomed.endpoint))
    with pytest.raises(TransferError) as caught:
        receiver.write(doomed.endpoint)
    assert not caught.value.may_still_land


@by_default_on("local:ipc", "nixl:tcp")
def test_a_peer_that_dies_fails_its_writes_and_no_others(start, writer, receiver):
    doomed = start()
    writer.write(doomed.endpoint)
    doomed.freeze()
    begin_write_to_frozen(writer, doomed, WHOLE)
    doomed.kill()
    try:
        writer.finish(doomed.endpoint)
        assert "tcp" not in writer.reach  # the other protocols need no help from the receiver
    except TransferError as error:
        assert error.may_still_land
    if not writer.reach.startswith("local"):  # whose mapping keeps the dead peer's memory, to no harm
        with pytest.raises(TransferError) as caught:
            writer.write(*between(writer, doomed, WHOLE))
        assert not caught.value.may_still_land
    writer.disconnect(doomed.endpoint)
    assert_lands(writer, receiver, WHOLE)


def with_expandable_segments():
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")


def has_expandable_segments():
    torch.empty(MIB, device="cuda")
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
def test_a_pool_is_reached_under_expandable_segments(start):
    writer, receiver = peers = start(with_expandable_segments), start(with_expandable_segments)
    writer.fill(0)
    assert_lands(writer, receiver, WHOLE)
    for peer in peers:
        assert peer.run(has_expandable_segments)
        peer.kill()


def without_ucxs_cache():
    os.environ["UCX_CUDA_IPC_CACHE"] = "n"


@pytest.fixture(scope="module")
def freeing(start):
    peers = start(without_ucxs_cache), start(without_ucxs_cache)
    if cause := peers[0].why_not_free():
        assert not peers[0].reach.startswith(("local", "mooncake", "nixl"))
        pytest.skip(cause)
    return peers


@by_default_on("local:ipc", "nixl:tcp")
def test_freed_memory_goes_back_and_new_memory_is_written_again_and_again(freeing):
    writer, receiver = freeing
    ballast, returned, endpoints = 64 * MIB, [], []  # malloc keeps what is smaller
    for peer in freeing:
        peer.free()
    for seed in range(4):
        for peer in freeing:
            peer.resume(ballast)
        endpoints += [writer.endpoint]
        writer.fill(seed)
        assert_lands(writer, receiver, WHOLE)
        assert_lands(writer, receiver, [(64, 0, 128)], "slots")
        writer.disconnect(receiver.endpoint)
        sizes, memfds = zip(*(peer.free() for peer in freeing), strict=True)
        assert memfds == ([], [])
        returned.append(min(sizes))
    assert sorted(returned)[1] > 0.9 * ballast  # other processes on a GPU may disturb one look
    assert stays_false(lambda: any(map(receiver.has_exited, endpoints)), 1)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@by_default_on("local:ipc", "nixl:tcp")
def test_an_old_endpoint_reaches_none_of_the_new_memory(freeing):
    writer, receiver = freeing
    for peer in freeing:
        peer.free()
        peer.resume(0)
    writer.fill(0)
    old = between(writer, receiver, WHOLE)
    writer.write(*old)
    receiver.free()  # with the connection left open, against the rule
    receiver.resume(0)
    if not writer.reach.startswith("local"):
        with pytest.raises(TransferError, match="has freed the memory") as caught:
            writer.write(*old)
        assert not caught.value.may_still_land
    else:
        writer.write(*old)  # into its mapping of the old memory
    assert not receiver.read("pool").any()
    assert_lands(writer, receiver, WHOLE)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@by_default_on("local:ipc", "nixl:tcp")
def test_a_new_endpoint_works_beside_a_connection_to_the_old_one(freeing):
    writer, receiver = freeing
    for peer in freeing:
        peer.free()
        peer.resume(0)
    writer.fill(0)
    writer.write(old := receiver.endpoint)
    receiver.free()
    receiver.resume(0)
    assert_lands(writer, receiver, WHOLE[:8])
    writer.disconnect(old)
    assert_lands(writer, receiver, WHOLE[8:])


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        case(backend, family, is_default=(backend, family) == ("mooncake:tcp", "ipv6"))
        for backend in ACROSS_HOSTS
        for family in ("ipv4", "ipv6")
    ],
)
def test_writes_cross_hosts_and_an_unreachable_writer_has_not_exited(backend, family):
    name, protocol = backend.split(":")
    with hosts(2) as both, ExitStack() as stack:
        writer, receiver = peers = [Peer(host) for host in both]
        for peer, host in zip(peers, both, strict=True):
            stack.callback(peer.kill)
            peer.start(name, BackendOptions(torch.device("cpu"), getattr(host, family), protocol))
        writer.fill(0)
        assert_lands(writer, receiver, WHOLE)

        both[1].ip("link set eth0 arp off", "neigh flush dev eth0")  # unlike a link that is down, keeps its addresses
        writer.kill()
        assert stays_false(lambda: receiver.has_exited(writer.endpoint))
        both[1].ip("link set eth0 arp on")
        eventually(lambda: receiver.has_exited(writer.endpoint))
