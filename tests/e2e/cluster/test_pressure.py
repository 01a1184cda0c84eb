"""A small decode node under more than it can take."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Barrier

import psutil
import pytest

from kvrelay.net.auth import ClusterAuth
from kvrelay.net.sockets import Dialer, new_incarnation
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.messages import Refused, SequenceUpdates, Submit
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.settings import TrustSettings
from tests.support.bootstrap import Member
from tests.support.cluster import Client, Component, cluster, eventually, generate_body
from tests.support.models import fresh_prompt, greedy
from tests.support.versions import slowed

TRUST = ClusterAuth.from_settings(TrustSettings("sesame"), "127.0.0.1")


@pytest.fixture(scope="module")
def small_cluster(tiny):
    limits = {"kv_tokens": 512, "reserved_decode_tokens": 0, "max_sequences": 4, "max_queued": 20}
    with cluster(tiny, cluster_secret="sesame", faults="write_delay=0.01", **limits) as client:
        yield client


@pytest.fixture
def small(small_cluster):
    yield small_cluster
    small_cluster.assert_clean()
    assert small_cluster.call("/cluster")[1]["retries"] == 0


def bootstrap_of(client, token):
    return Client(int(client.call("/cluster")[1]["bootstrap"]["url"].rpartition(":")[2]), admin_key=token)


def test_200_streams_that_are_closed_early_leave_the_whole_pool_free(small, reference):
    def leave_after(seconds):
        with small.abandon("/generate", generate_body(fresh_prompt(60), 400) | {"stream": True}):
            time.sleep(seconds)

    before, draw = small.total("kv_bytes_received"), random.Random(0)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(leave_after, [draw.uniform(0, 0.2) for _ in range(200)]))
    small.assert_clean()
    assert small.total("kv_bytes_received") > before
    assert small.generate(prompt := fresh_prompt(500), 12)["output_ids"] == greedy(reference, prompt, 12)


def test_aborting_retracted_sequences_again_and_again_costs_no_memory(small):
    def resident():
        return sum(child.memory_info().rss for child in psutil.Process(small.up.process.pid).children())

    sizes = []
    for _ in range(10):
        before = small.total("retractions")
        with small.abandon("/generate", generate_body([fresh_prompt(110) for _ in range(8)], 400)):
            eventually(lambda before=before: small.total("retractions") > before)
        small.assert_clean()
        sizes.append(resident())
    assert sizes[-1] - sizes[2] < 8 * 2**20


def test_of_64_at_once_each_gets_its_answer_or_a_429(small, reference):
    def ask(prompt):
        everyone.wait()
        with small.open("/generate", generate_body(prompt, 30)) as reply:
            return reply.status, reply.headers["Retry-After"], json.load(reply).get("output_ids")

    prompts, everyone = [fresh_prompt(20) for _ in range(64)], Barrier(64)
    with ThreadPoolExecutor(64) as threads:
        replies = list(threads.map(ask, prompts))
    for prompt, (status, retry_after, tokens) in zip(prompts, replies, strict=True):
        if status == 200:
            assert tokens == greedy(reference, prompt, 30)
        else:
            assert (status, int(retry_after) > 0) == (429, True)
    assert 24 <= [status for status, *_ in replies].count(200) < 64


def test_a_second_job_for_a_live_room_is_refused_and_the_first_goes_on(small, reference):
    with Member(bootstrap_of(small, None).url, auth=TRUST) as member:
        nodes = {node.role: node for node in eventually(lambda: member.nodes)}
    prompt, heard = fresh_prompt(40), []
    with closing(
        Dialer(Envelopes(new_incarnation()), TRUST, nodes["decode"].incarnation, nodes["decode"].address)
    ) as link:
        for tokens in (prompt, [1, 2, 3]):
            link.send(Submit(7, tokens, SamplingParams(50), nodes["prefill"].incarnation))
        while not (heard and isinstance(heard[-1], SequenceUpdates) and heard[-1].updates[0].finish):
            heard += [event.message for event in eventually(lambda: list(link.receive()))]
    assert heard[0] == Refused(7, "room 7 is in use", 502)
    assert [token for each in heard[1:] for token in each.updates[0].tokens] == greedy(reference, prompt, 50)


def test_the_directory_is_closed_to_parts_without_the_secret_and_they_say_so(small, tiny):
    for token in (None, "sesame", TRUST.token):
        stranger = bootstrap_of(small, token)
        assert stranger.status("/health") == stranger.status("/ready") == 200
        for method, path in [("GET", "/nodes"), ("POST", "/nodes"), ("DELETE", "/nodes/0123456789abcdef")]:
            with stranger.open(path, method=method) as reply:
                assert reply.status == 401
    with ExitStack() as parts:
        router = parts.enter_context(Component("router", model=tiny, port=0, bootstrap=stranger.url))
        eventually(lambda: "does not share our --cluster-secret" in router.output())


def test_no_child_has_the_secret_on_its_command_line_and_faults_are_announced(small):
    children = psutil.Process(small.up.process.pid).children()
    assert [child.environ()["KVRELAY_CLUSTER_SECRET"] for child in children] == ["sesame"] * 4
    assert not any("sesame" in word for child in children for word in child.cmdline())
    assert "prefill-0: *** FAULT INJECTION IS ON: write_delay=0.01 ***" in small.up.output()
    assert [node["faults"] for node in small.nodes().values()] == ["write_delay=0.01"] * 2


def test_a_short_request_passes_one_that_fills_the_slots_the_pool_and_the_queue(small, reference):
    """Its answers would take minutes, and the short one must come while none of them has ended."""
    large = generate_body([fresh_prompt(5) for _ in range(2)], 400, n=12, temperature=1)
    with slowed(small, 0.3), small.abandon("/generate", large):
        eventually(lambda: small.nodes()["decode-0"]["sequences"] == 24)
        assert small.generate(prompt := fresh_prompt(20), 3)["output_ids"] == greedy(reference, prompt, 3)
        eventually(lambda: small.nodes()["decode-0"]["sequences"] == 24)
