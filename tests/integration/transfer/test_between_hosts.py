"""Real libraries in network namespaces: what other hosts can reach, firewalls, and writes of a writer that has died."""

import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import msgspec
import numpy as np
import psutil
import pytest
import torch

from kvrelay.transfer.backend import BackendOptions
from tests.integration.transfer.peers import Peer
from tests.support.cluster import eventually
from tests.support.hosts import hosts

CPU = torch.device("cpu")


@contextmanager
def writer_and_receiver(name):
    """With their hosts. Neither can see the other's process, as between two machines."""
    with hosts(2) as both, ExitStack() as stack:
        peers = [Peer(host) for host in both]
        for peer, host in zip(peers, both, strict=True):
            stack.callback(peer.kill)
            peer.start(name, BackendOptions(CPU, host.ipv4, "tcp"))
            endpoint = msgspec.msgpack.decode(peer.endpoint)
            peer.beacon_port, endpoint["identity"]["process"] = endpoint["identity"]["port"], None
            peer.endpoint = msgspec.msgpack.encode(endpoint)
        writer, receiver = peers
        writer.fill(0)
        writer.write(receiver.endpoint)
        assert not receiver.has_exited(writer.endpoint)  # a node watches each peer from the moment that it joins
        eventually(lambda: any(each.raddr and each.laddr.port == writer.beacon_port for each in writer.run(sockets)))
        yield *peers, *both


def sockets():
    return psutil.Process().net_connections("tcp")


def listening_ports(peer):
    return {each.laddr.port for each in peer.run(sockets) if each.status == psutil.CONN_LISTEN}


def unsent_bytes(host):
    with host.enter(), open("/proc/thread-self/net/tcp") as table:
        queues = [int(row.split()[4].partition(":")[0], 16) for row in list(table)[1:]]
    return sum(size for size in queues if size > 1)  # a FIN counts as one byte


@pytest.mark.parametrize("address", ["127.0.0.1", pytest.param("::1", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["mooncake", pytest.param("nixl", marks=pytest.mark.long)])
def test_no_port_of_a_backend_on_loopback_is_open_to_other_hosts(name, address):
    with hosts(2) as (own, other), ExitStack() as stack:
        stack.callback((peer := Peer(own)).kill)
        ports = listening_ports(peer.start(name, BackendOptions(CPU, address)))
        assert len(ports) >= 2
        for port in ports:
            with own.enter():
                socket.create_connection((address, port), 30).close()
            for outer in (own.ipv4, own.ipv6):
                with other.enter(), pytest.raises(ConnectionRefusedError):
                    socket.create_connection((outer, port), 30)


@pytest.mark.parametrize("name", ["mooncake", pytest.param("nixl", marks=pytest.mark.long)])
def test_a_dead_writer_s_kernel_keeps_nothing_to_retransmit(name):
    with writer_and_receiver(name) as (writer, receiver, here, _):
        ranges = [(writer.bases["pool"] + at, receiver.bases["pool"] + at, 4096) for at in range(0, 2**22, 4096)]
        writer.write(receiver.endpoint, np.array(ranges))  # it has now opened every socket that it ever will
        here.ip(*(f"rule add dport {port} blackhole" for port in listening_ports(receiver) - {receiver.beacon_port}))
        here.ip("route flush cache")
        writer.begin(receiver.endpoint, np.array(ranges))
        eventually(lambda: unsent_bytes(here))
        writer.kill()
        eventually(lambda: receiver.has_exited(writer.endpoint))
        assert unsent_bytes(here) == 0


@pytest.mark.long
@pytest.mark.parametrize("answer", ["reject", "reject with tcp reset"])
@pytest.mark.parametrize("name", ["mooncake", "nixl"])
def test_a_writer_behind_a_firewall_that_rejects_has_not_exited(name, answer):
    if not shutil.which("nft"):
        pytest.skip("needs the nft command of nftables")
    with writer_and_receiver(name) as (writer, receiver, here, _):

        def watch(seconds):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                assert not receiver.has_exited(writer.endpoint)
                time.sleep(0.1)

        def firewall(rules):
            with here.enter():
                subprocess.run(["nft", rules], check=True)

        chain = "add table inet wall; add chain inet wall input { type filter hook input priority 0; }"
        firewall(f"{chain}; add rule inet wall input tcp dport {writer.beacon_port} {answer}")
        watch(8)  # the first keepalive probe, after 5 s, meets the firewall
        writer.free()  # which ends the line if it is still up, so that the receiver dials again
        watch(3)
        firewall("delete table inet wall")
        watch(3)
        writer.kill()
        eventually(lambda: receiver.has_exited(writer.endpoint))
