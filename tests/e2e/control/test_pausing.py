"""Pausing a cluster, and releasing its memory."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.messages import Sibling
from kvrelay.protocol.sampling_params import SamplingParams
from tests.support.cluster import Client, cluster, eventually, frozen, generate_body
from tests.support.hosts import private_network
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy
from tests.support.versions import push, slowed, states, streaming

RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"


@pytest.fixture(scope="module")
def running(versions):
    with cluster(versions.root / "default", host_cache_tokens=256, device="cpu") as client:
        yield client


@pytest.fixture
def client(running, versions):
    versions.load(running, "default")
    yield running
    running.assert_clean()


def pools(client):
    """The shared memory that each node has mapped: its own and its peers'."""
    return [Path(f"/proc/{pid}/maps").read_text().count("memfd:kvrelay") for [pid] in client.pids.values()]


def own_mib(pid):
    """Without the pools, which are shared."""
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) >> 20


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_pause_stops_all_tokens_and_changes_no_answer(client, versions, mode):
    with ThreadPoolExecutor() as threads, slowed(client), streaming(client, prompt := fresh_prompt(20), 40) as running:
        assert client.post("/pause_generation", {"mode": mode})["status"] == "ok"
        node, waiting = client.nodes()["decode-0"], threads.submit(versions.assert_serves, client, "default")
        assert (node["state"], node["pages"]["held"] > 0) == ("paused", mode == "in_place")
        for _ in range(20):
            assert client.total("tokens_generated") == node["tokens_generated"]
        assert (waiting.done(), client.status("/ready")) == (False, 200)
        client.post("/continue_generation", {})
        waiting.result()
        reply = running.result()[1]
    assert reply["meta_info"]["finish_reason"]["type"] == ("abort" if mode == "abort" else "length")
    assert reply["output_ids"] == greedy(versions.models["default"], prompt, 40)[: len(reply["output_ids"])]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_paused_answer_never_goes_on_with_other_weights(client, versions, mode):
    with slowed(client), streaming(client, fresh_prompt(20), 200) as running:
        client.post("/pause_generation", {"mode": mode})
        status, reply = push(client, versions.tensors("one"))
        assert (status, "abort_all_requests" in reply["message"]) == (409, True)
        assert states(versions.load(client, "one", abort_all_requests=True))["decode-0"] == ("paused", "one")
        assert running.result()[1]["meta_info"]["finish_reason"]["type"] == "abort"
    client.post("/continue_generation", {})
    versions.assert_serves(client, "one")


def test_memory_goes_and_comes_back_by_tag_around_an_update(client, versions):
    session = client.post("/open_session", {"capacity_of_str_len": 100})
    before, computed = pools(client), client.nodes()["decode-0"]["prompt_tokens_computed"]
    assert set(states(client.post(RELEASE, {})).values()) == {("released", "default")}
    assert pools(client) == [2, 2] < before  # only the metadata slots and the receipts are left
    status, reply = client.call("/generate", generate_body([1], 1))
    assert (status, "released" in reply["error"]["message"], client.status("/ready")) == (503, True, 503)
    node = Client(urlsplit(client.nodes()["decode-0"]["url"]).port)
    assert (node.status("/started"), node.status("/ready")) == (200, 503)
    assert "resume them first" in push(client, versions.tensors("one"))[1]["message"]

    client.post(RESUME, {"tags": ["weights"]})
    assert client.nodes()["decode-0"]["released"] == ["cuda_graph", "kv_cache"]
    assert push(client, versions.tensors("one"), weight_version="one")[0] == 200
    assert set(states(client.post(RESUME, {})).values()) == {("ready", "one")}
    versions.assert_serves(client, "one")
    assert (pools(client), client.nodes()["decode-0"]["prompt_tokens_computed"]) == (before, computed)
    assert client.call("/close_session", {"session_id": session})[0] == 200


def test_a_release_gives_the_steps_working_memory_back_to_the_system(client):
    for length in (900, 1900, 1100, 2000):
        client.generate(fresh_prompt(length), 4)
    before = own_mib(pid := client.pids["prefill-0"][0])
    client.post(RELEASE, {})
    after = own_mib(pid)
    client.post(RESUME, {})
    assert after < before - 4  # it falls by 11 to 17 MiB, and by none if the heap is not trimmed


def test_a_release_lets_requests_finish_that_still_wait_for_their_hand_off(client, versions):
    prompts = [fresh_prompt(1100) for _ in range(3)]  # a writer is trusted with one of these at a time
    with ThreadPoolExecutor() as threads, slowed(client, 0.2):
        replies = [threads.submit(client.generate, prompt, 2) for prompt in prompts]
        eventually(lambda: client.nodes()["decode-0"]["sequences"] == len(prompts))
        client.post(RELEASE, {})
    client.post(RESUME, {})
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.result()["output_ids"] == greedy(versions.models["default"], prompt, 2)


def test_a_paused_answer_outlasts_a_release(client, versions):
    with slowed(client), streaming(client, prompt := fresh_prompt(20), 40) as running:
        client.post("/pause_generation", {"mode": "in_place"})
        for route in (RELEASE, RESUME):
            client.post(route, {"tags": ["kv_cache"]})
        client.post("/continue_generation", {})
        assert running.result()[1]["output_ids"] == greedy(versions.models["default"], prompt, 40)


@pytest.mark.long
def test_a_pool_that_may_yet_be_written_is_not_released(client, versions):
    with slowed(client, 1), ThreadPoolExecutor() as threads:
        running = threads.submit(versions.assert_serves, client, "default")
        eventually(lambda: client.nodes()["prefill-0"]["sequences"])
        with frozen(client.pids["prefill-0"][0]):
            running.result()
            status, reply = client.call(RELEASE, {})
    assert (status, "every write" in reply["message"], states(reply)["decode-0"][0]) == (400, True, "ready")
    eventually(lambda: len(client.nodes()) == 2)
    client.post("/slow_down", {})


@pytest.mark.long
def test_a_node_that_restarts_releases_its_memory_too(client, versions):
    client.post(RELEASE, {})
    os.kill((old := client.pids["decode-0"])[0], signal.SIGKILL)
    eventually(lambda: (node := client.nodes().get("decode-0")) and node["pids"] != old and node["state"] == "released")
    client.note_pids()
    client.post(RESUME, {})
    versions.assert_serves(client, "default")


@pytest.mark.long
@pytest.mark.parametrize("transfer", ["local", "mooncake", "nixl"])
def test_hand_offs_work_again_after_each_resume(versions, transfer):
    flags = {"transfer": transfer, "decode_tp": 2, "tp_backend": "gloo", "kv_checksum": True}
    with (
        nullcontext() if transfer == "local" else private_network(),
        cluster(versions.root / "default", **flags) as client,
    ):
        for tags in (["kv_cache"], ["weights"], ["cuda_graph", "kv_cache", "weights"]):
            client.post(RELEASE, {"tags": tags})
            client.post(RESUME, {"tags": tags})
            versions.assert_serves(client, "default")
        client.assert_no_fallback()
        client.assert_clean()


def test_a_pause_settles_though_a_hand_off_forks_during_it(versions):
    harness, prompt = InProcessNodes(versions.root / "default"), fresh_prompt(21)
    room, sibling = harness.room()
    lead = harness.submit(prompt, SamplingParams(5), siblings=[Sibling(room, 1)])
    harness.decode.turn()
    harness.decode.inbox.append(DesiredState(1, pause="in_place"))

    def is_settled():
        for node in harness.nodes:
            node.turn()
        return sibling.tokens and harness.decode.loop._control.status.is_settled

    eventually(is_settled, seconds=10)
    assert (len(lead.tokens), len(sibling.tokens)) == (1, 1)
    harness.decode.inbox.append(DesiredState(2))
    harness.run()
    assert lead.tokens == sibling.tokens == greedy(versions.models["default"], prompt, 5)


@pytest.mark.long
def test_an_answer_whose_node_dies_while_a_release_waits_goes_on_after_the_resume(client, versions):
    with (
        ThreadPoolExecutor() as threads,
        slowed(client, 0.2),
        streaming(client, prompt := fresh_prompt(20), 90) as running,
    ):
        release = threads.submit(client.call, RELEASE, {})
        eventually(lambda: client.nodes()["decode-0"]["state"] == "updating")
        os.kill((old := client.pids["decode-0"])[0], signal.SIGKILL)
        assert release.result()[0] == 200
        eventually(
            lambda: (node := client.nodes().get("decode-0")) and node["pids"] != old and node["state"] == "released",
            200,
        )
        client.note_pids()
        client.post(RESUME, {})
        assert running.result()[1]["output_ids"] == greedy(versions.models["default"], prompt, 90)
