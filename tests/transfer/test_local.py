"""The `local` backend between two real processes."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvrelay.transfer.backend import BackendOptions, TransferError
from kvrelay.transfer.backends.local import LocalBackend
from tests.support.cluster import eventually

SIZE = 4 * 2**20


def receive(device, pipe):
    backend = LocalBackend(BackendOptions(device))
    memory = backend.allocate(SIZE, device).zero_()
    assert not memory.any()  # which also waits for a GPU
    pipe.send((backend.endpoint(), memory.data_ptr()))
    while pipe.recv():
        pipe.send(memory.cpu().numpy())


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def peer(device):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=receive, args=(device, theirs))
    process.start()
    theirs.close()
    yield process, pipe, *pipe.recv()
    process.kill()
    process.join()


def test_ranges_land_exactly_where_they_should_and_nowhere_else(device, peer):
    _, pipe, endpoint, base = peer
    backend = LocalBackend(BackendOptions(device))
    source = backend.allocate(SIZE, device).random_(1, 256)
    sent, expected = source.cpu().numpy(), np.zeros(SIZE, np.uint8)
    ranges = np.array([(0, SIZE - 64, 64), (4096, 128, 2**20 + 64), (SIZE - 2**17, 2**21, 2**17)])
    for start, to, size in ranges:
        expected[to : to + size] = sent[start : start + size]

    with ThreadPoolExecutor(1) as writer:  # a thread that has never touched the device, as on a node
        connection = writer.submit(backend.connect, endpoint).result()
        writer.submit(connection.write, ranges + np.array([source.data_ptr(), base, 0])).result()
        for outside in (base - 64, base + SIZE - 64):
            with pytest.raises(TransferError, match="registered memory"):
                writer.submit(connection.write, np.array([(source.data_ptr(), outside, 128)])).result()
        writer.submit(connection.close).result()
    pipe.send(True)
    assert (pipe.recv() == expected).all()


def test_only_a_process_that_has_ended_counts_as_exited(device, peer):
    process, _, endpoint, _ = peer
    backend = LocalBackend(BackendOptions(device))
    os.kill(process.pid, signal.SIGSTOP)
    assert not backend.has_exited(endpoint)

    process.kill()
    eventually(lambda: backend.has_exited(endpoint))  # already as a zombie, before anyone has waited for it
    with pytest.raises(TransferError, match="cannot map"):
        backend.connect(endpoint)
