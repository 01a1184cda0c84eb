"""What real nodes tell of their transfers, queues and throughput."""

from contextlib import ExitStack

import pytest

from tests.support.cluster import Client, Component, eventually, free_port, frozen, generate_body
from tests.support.metrics import samples
from tests.support.models import fresh_prompt

ODD_ID = 'a "b"} 1\n\\n <é>'
PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 4  # tokens, layers, keys and values, heads, their size, float32


@pytest.fixture(scope="module")
def components(tiny):
    """With this seed the first transfer is good, and the second fails once its bytes are written."""
    client, port = Client(free_port()), free_port()
    common = {"model": tiny, "bootstrap": f"127.0.0.1:{port}", "silence_seconds": 120}
    node = common | {"kv_tokens": 4096, "local_prefill_below": 0, "threads": 1, "step_tokens": 8, "fault_seed": 0}
    with (
        Component("bootstrap", port=port),
        Component("router", port=client.port, **common),
        Component("prefill", node_id="p", faults="step_delay=0.02", **node),
        Component("decode", node_id=ODD_ID, faults="fail_check=0.5,step_delay=0.02", **node),
    ):
        eventually(lambda: client.status("/ready") == 200 and len(client.nodes()) == 2, seconds=300)
        client.urls = {node["role"]: node["url"] for node in client.nodes().values()}
        eventually(lambda: all(read(url, "partners") == [1] for url in client.urls.values()))
        eventually(lambda: {node["state"] for node in client.nodes().values()} == {"ready"})
        client.note_pids()
        yield client


@pytest.fixture
def cluster(components):
    yield components
    components.assert_clean()


def read(url, *names):
    found = samples(url)
    return [sum(sample.value for sample in found if sample.name == f"kvrelay_{name}") for name in names]


def test_one_good_and_one_failed_transfer_move_the_series_by_just_that(cluster):
    names = "kv_transfer_bytes_total", "kv_transfer_latency_ms_count", "num_transfer_failed_reqs_total"
    names += "kv_sent_bytes_total", "retries_total", "kv_transfer_latency_ms_sum"
    assert read(cluster.url, *names) == [0] * 6

    cluster.generate(fresh_prompt(40), 1)
    cluster.assert_clean()
    *counts, latency = read(cluster.url, *names)
    assert (counts, latency > 0) == ([3 * PAGE_BYTES, 1, 0, 3 * PAGE_BYTES, 0], True)

    cluster.generate(fresh_prompt(20), 1)
    cluster.assert_clean()
    assert read(cluster.url, *names) == [3 * PAGE_BYTES, 1, 1, 5 * PAGE_BYTES, 1, latency]
    eventually(lambda: read(cluster.urls["decode"], *names[:3]) == [3 * PAGE_BYTES, 1, 1])
    eventually(lambda: read(cluster.urls["prefill"], "kv_sent_bytes_total") == [5 * PAGE_BYTES])


def test_queue_depths_show_where_work_waits(cluster):
    """One prefill node is entrusted with half the pool, which is two of these prompts."""
    depths = "num_decode_prealloc_queue_reqs", "num_decode_transfer_queue_reqs", "num_running_reqs", "queued_tokens"
    with ExitStack() as requests:
        with frozen(cluster.pids["p"][0]):
            for _ in range(5):
                requests.enter_context(cluster.abandon("/generate", generate_body(fresh_prompt(900), 1)))
            eventually(lambda: read(cluster.urls["decode"], *depths) == [3, 2, 0, 4500])
        eventually(lambda: read(cluster.urls["prefill"], "num_running_reqs", "num_queue_reqs") == [1, 1])
    eventually(lambda: read(cluster.url, *depths, "num_queue_reqs") == [0] * 5)


def test_throughput_drops_to_0_when_idle(cluster):
    gauges = cluster.urls["decode"], "gen_throughput", "num_running_reqs", "token_usage"
    with cluster.abandon("/generate", generate_body(fresh_prompt(8), 2000)):
        eventually(lambda: all(read(*gauges)))
    eventually(lambda: not any(read(*gauges)))


def test_an_odd_node_id_stays_text(cluster):
    assert {sample.labels["node"] for sample in samples(cluster.urls["decode"])} == {ODD_ID}
    assert {sample.labels.get("node") for sample in samples(cluster.url)} == {ODD_ID, "p", None}
