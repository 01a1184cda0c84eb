"""Whole clusters on Mooncake and NIXL, each in a network namespace. By default, `test_hosts.py` covers Mooncake."""

import itertools
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import msgspec
import pytest
import zmq

from kvrelay.net.auth import NO_AUTH
from kvrelay.net.sockets import Dialer
from kvrelay.protocol.directory import Directory
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.messages import Submit
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.transfer.backends.nics import SYSFS
from tests.support import models
from tests.support.cluster import KVRELAY, Client, Component, arguments, cluster, eventually, free_port
from tests.support.hosts import private_network
from tests.support.models import fresh_prompt, greedy

HEAD_PAGE_BYTES = 16 * 2 * 2 * 16 * 4  # tokens, layers, key and value, head size, float32


@pytest.fixture(autouse=True)
def network():
    with private_network():
        yield


@pytest.mark.parametrize(
    ("transfer", "protocol"),
    [
        ("nixl", "tcp"),
        *(pytest.param(*link, marks=pytest.mark.long) for link in [("mooncake", "tcp"), ("nixl", "ipc")]),
    ],
)
def test_answers_equal_transformers(tiny, reference, transfer, protocol):
    prompts = [fresh_prompt(length) for length in (1, 16, 17, 100, 1000)]
    with cluster(tiny, transfer=transfer, transfer_protocol=protocol, kv_checksum=True, step_tokens=600) as client:
        assert client.generate_at_once(prompts, 12) == [greedy(reference, prompt, 12) for prompt in prompts]
        assert client.total("kv_bytes_received") == (1 + 1 + 2 + 7 + 63) * 2 * HEAD_PAGE_BYTES
        assert client.nodes()["decode-0"]["fingerprint"]["transfer"].startswith(f"{transfer} {protocol}")
        client.assert_clean()
        client.assert_no_fallback()


@pytest.mark.parametrize("transfer", ["mooncake", pytest.param("nixl", marks=pytest.mark.long)])
def test_rdma_works_only_with_an_adapter_and_never_falls_back(tiny, transfer):
    flags = arguments(model=tiny, port=0, transfer=transfer, ib_device="absent_0")
    run = subprocess.run([*KVRELAY, "decode", *flags], capture_output=True, text=True, timeout=300)
    [line] = run.stderr.splitlines()
    assert (run.returncode, "absent_0" in line if any(SYSFS.glob("*")) else "no adapter" in line) == (1, True)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("transfer", ["local", "mooncake", "nixl"])
def test_every_pair_of_sizes(tiny, reference, transfer):
    """Six nodes at once. The test takes the router's place, so that it can choose the pairs."""
    bootstrap, sizes = Client(free_port()), (1, 2, 4)
    flags = {"model": tiny, "bootstrap": bootstrap.url, "transfer": transfer, "tp_backend": "gloo", "dtype": "float32"}
    flags |= {"kv_tokens": 512, "max_sequences": 4, "threads": 1, "local_prefill_below": 0, "step_tokens": 40}

    def directory():
        nodes = msgspec.convert(bootstrap.call("/nodes")[1], Directory).nodes if bootstrap.status("/nodes") else ()
        return len(nodes) == 6 and {(node.role, len(node.ranks)): node for node in nodes}

    with ExitStack() as stack:
        zmq.Context.instance().term()  # its I/O thread stays in the network in which it was started
        stack.callback(lambda: zmq.Context.instance().term())
        stack.enter_context(Component("bootstrap", port=bootstrap.port))
        for role, size in itertools.product(("prefill", "decode"), sizes):
            stack.enter_context(Component(role, tp=size, **flags))
        router = Client(free_port())  # only to read the counters
        stack.enter_context(Component("router", model=tiny, bootstrap=bootstrap.url, port=router.port))
        nodes = eventually(directory, seconds=600)

        for room, (prefill_size, decode_size) in enumerate(itertools.product(sizes, repeat=2), 1):
            prefill, decode, prompt = nodes["prefill", prefill_size], nodes["decode", decode_size], fresh_prompt(100)
            with closing(Dialer(Envelopes(f"test{room}"), NO_AUTH, decode.incarnation, decode.address)) as link:
                link.send(Submit(room, prompt, SamplingParams(8), prefill.incarnation))
                tokens = []
                while len(tokens) < 8:
                    for event in eventually(lambda link=link: list(link.receive())):
                        tokens += event.message.updates[0].tokens
            assert tokens == greedy(reference, prompt, 8)
        assert router.total("kv_bytes_received") == 3 * 7 * (2 + 2 + 4) * HEAD_PAGE_BYTES
        router.assert_no_fallback()


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("transfer", ["mooncake", "nixl"])
def test_a_slow_receiver_decodes_nothing_before_it_has_landed(tmp_path, transfer):
    model = models.random_model(head_dim=256, num_hidden_layers=4, initializer_range=0.1)  # 16 KiB of KV a token
    prompts = [fresh_prompt(192) for _ in range(400)]
    with cluster(models.save(model, tmp_path), transfer=transfer) as client, ThreadPoolExecutor(16) as clients:
        replies = [clients.submit(client.generate, prompt, 3) for prompt in prompts]
        while not all(reply.done() for reply in replies):  # the decode node runs a third of the time
            for number, seconds in ((signal.SIGSTOP, 0.1), (signal.SIGCONT, 0.05)):
                os.kill(client.pids["decode-0"][0], number)
                time.sleep(seconds)
        assert [reply.result()["output_ids"] for reply in replies] == [greedy(model, prompt, 3) for prompt in prompts]
        assert client.total("kv_bytes_received") == 400 * 3 * 2**20
        client.assert_clean()
        client.assert_no_fallback()
