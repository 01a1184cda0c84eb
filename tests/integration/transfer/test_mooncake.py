"""Mooncake remembers peers by their ports, which a later process may get again."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from kvrelay.transfer.backend import BackendOptions, TransferError
from tests.integration.transfer.peers import SIZES, Peer
from tests.support.hosts import private_network

OPTIONS, MIB = BackendOptions(torch.device("cpu")), 2**20


def allow_only_four_ports():
    os.environ.update(MC_MIN_RPC_PORT="20000", MC_MAX_RPC_PORT="20003")


def test_a_successor_on_the_same_ports_gets_its_own_writes_and_not_its_predecessors():
    offsets = np.array([(start, start, MIB) for start in range(0, SIZES["pool"], MIB)])
    with private_network() as network, ExitStack() as stack:
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")  # in this network, ports are free again at once
        writer, previous = Peer(network).start("mooncake", OPTIONS), None
        stack.callback(writer.kill)
        writer.fill(0)
        for _ in range(6):
            receiver = Peer(network)
            stack.callback(receiver.kill)
            receiver.run(allow_only_four_ports)
            receiver.start("mooncake", OPTIONS)
            ranges = offsets + np.array([writer.bases["pool"], receiver.bases["pool"], 0])
            if previous:
                with pytest.raises(TransferError):
                    writer.write(*previous)
                assert not receiver.read("pool").any()
            writer.write(receiver.endpoint, ranges)
            assert receiver.read("pool").all()
            receiver.kill()
            previous = receiver.endpoint, ranges
