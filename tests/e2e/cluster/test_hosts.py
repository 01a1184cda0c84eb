"""A cluster on five hosts, each a network namespace, with two bootstrap replicas on a real etcd."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvrelay.net.auth import ClusterAuth
from kvrelay.protocol.addresses import url
from kvrelay.settings import TrustSettings
from tests.support.cluster import Client, Component, eventually
from tests.support.etcd import Etcd
from tests.support.hosts import hosts
from tests.support.models import fresh_prompt, greedy


@pytest.mark.parametrize(
    ("transfer", "family"), [("mooncake", "ipv4"), pytest.param("nixl", "ipv6", marks=pytest.mark.long)]
)
def test_serving_goes_on_while_etcd_restarts(tiny, reference, tmp_path, transfer, family):
    with hosts(5) as (store, front, prefill, decode, decode_too), ExitStack() as stack:

        def start(host, command, **flags):
            with host.enter():
                return stack.enter_context(
                    Component(command, host=getattr(host, family), cluster_secret="sesame", **flags)
                )

        def ask(prompt):
            with front.enter():
                return client.generate(prompt, 6)["output_ids"] == greedy(reference, prompt, 6)

        def serve_while(waiting):
            while waiting():
                assert list(threads.map(ask, [fresh_prompt(50) for _ in range(4)])) == [True] * 4

        # The nodes come first and etcd last. The decode node's two ranks are on two hosts.
        replicas = [url("http", getattr(host, family), 8998) for host in (front, prefill)]
        joining = {"model": tiny, "bootstrap": ",".join(replicas)}
        node = joining | {
            "transfer": transfer,
            "device": "cpu",
            "kv_tokens": 2048,
            "threads": 1,
            "local_prefill_below": 0,
        }
        spanning = node | {"tp": 2, "nnodes": 2, "dist_init_addr": url("tcp", getattr(decode, family), 29500)}
        second_rank = start(decode_too, "decode", node_rank=1, **spanning)
        first_rank = start(decode, "decode", node_rank=0, **spanning)
        start(prefill, "prefill", **node)
        start(front, "router", port=8000, wait_for_nodes=2, admin_key="key", **joining)
        with store.enter():
            etcd = Etcd(tmp_path, getattr(store, family))
        replica_parts = [start(host, "bootstrap", etcd=etcd.url, allow_bearer_token=True) for host in (front, prefill)]
        with store.enter():
            stack.enter_context(etcd)

        stack.enter_context(front.enter())
        client = Client(8000, getattr(front, family), admin_key="key")
        replica = Client(8998, getattr(prefill, family), ClusterAuth.from_settings(TrustSettings("sesame")).token)
        threads = stack.enter_context(ThreadPoolExecutor(4))
        eventually(lambda: client.status("/ready") == 200, seconds=300)
        client.note_pids()

        def restart_etcd():
            with store.enter():
                etcd.stop()
                with front.enter():
                    eventually(lambda: replica.status("/ready") == 503)
                etcd.start()

        with ThreadPoolExecutor(1) as operator:
            restart = operator.submit(restart_etcd)
            serve_while(lambda: not restart.done())
            restart.result()
        replica_parts[0].process.kill()
        serve_while(lambda: not (replica.status("/nodes") == 200 and replica.call("/nodes")[1]["complete"]))
        assert ask(fresh_prompt(1000))
        assert client.total("kv_bytes_received") == client.total("kv_bytes_sent") > 0
        client.assert_clean()
        client.assert_no_fallback()

        second_rank.process.kill()
        assert first_rank.process.wait(60) == 1
        assert "rank 1 has gone" in first_rank.output()


@pytest.mark.long
def test_doctor_measures_the_link_between_two_hosts():
    with hosts(2) as (here, there), ExitStack() as stack:
        with there.enter():
            listening = stack.enter_context(Component("doctor", transfer="nixl", host=there.ipv4, listen=7000))
        with here.enter():
            doctor = stack.enter_context(
                Component("doctor", transfer="nixl", host=here.ipv4, peer=f"{there.ipv4}:7000")
            )
        assert (doctor.process.wait(300), listening.process.wait(60)) == (0, 0)
        for line in (
            "versions .*torch",
            "local +loads",
            "mooncake +(loads|does not load: .*install)",
            r"link +[\d.]+ GB/s by nixl tcp.*verified",
        ):
            assert re.search(line, doctor.output())
        assert "InitGoogleLogging" not in doctor.output()
