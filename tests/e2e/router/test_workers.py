"""Real routers with several workers, in front of mock nodes."""

import json
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import psutil
import pytest

from kvrelay.bench.router_harness import MockNodes, TokenScript
from kvrelay.net.auth import NO_AUTH
from kvrelay.net.ports import bind_shared
from kvrelay.protocol.errors import OperatorError
from kvrelay.protocol.messages import Drain, NodeReport
from kvrelay.protocol.stats import Counters, PageCounts
from tests.support.background import in_background
from tests.support.cluster import Client, Component, events, eventually, frozen, generate_body
from tests.support.router_harness import request_head, scrape

WORKERS, MAX_REQUESTS = 3, 40  # so many connections all but certainly reach every worker


@contextmanager
def running(mocks):
    with in_background(mocks.running()) as (loop, mocks.bootstrap):
        mocks.step_soon = lambda: loop.call_soon_threadsafe(mocks.step)
        yield mocks


@pytest.fixture(scope="module")
def nodes(chat_model):
    with running(MockNodes(2, TokenScript(chat_model), NO_AUTH)) as mocks:
        yield mocks


@contextmanager
def started(model, nodes, wait_for_nodes=2, admin_key="key"):
    flags = {"workers": WORKERS, "max_requests": MAX_REQUESTS, "wait_for_nodes": wait_for_nodes}
    flags |= {"admin_key": admin_key, "allowed_hosts": "llm.example"}
    with Component("router", model=model, bootstrap=nodes.bootstrap, port=0, **flags) as part:
        parent = psutil.Process(part.process.pid)
        eventually(lambda: len(parent.children()) == WORKERS)
        workers = parent.children()
        [port] = {line.laddr.port for each in workers for line in each.net_connections() if line.status == "LISTEN"}
        client = Client(port, admin_key=admin_key)
        client.part, client.workers = part, workers
        eventually(lambda: client.status("/ready") == 200)
        yield client
    eventually(lambda: not any(map(is_alive, workers)))  # the parent has been killed


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def router(chat_model, nodes):
    with started(chat_model, nodes) as client:
        yield client


@contextmanager
def full(router):
    """Streams that have had the first of their two tokens."""
    with ExitStack() as stack:
        lines = [stack.enter_context(closing(HTTPConnection("127.0.0.1", router.port))) for _ in range(MAX_REQUESTS)]
        for line in lines:
            line.request("POST", "/generate", json.dumps(generate_body("a", 2) | {"stream": True}))
        replies = [line.getresponse() for line in lines]
        for worker in router.workers:
            assert any(line.raddr and line.laddr.port == router.port for line in worker.net_connections())
        yield replies


def assert_whole(replies):
    assert [len(events(reply.read())[-1]["output_ids"]) for reply in replies] == [2] * MAX_REQUESTS


def test_the_limit_on_requests_and_the_metrics_cover_all_workers(router, nodes):
    before = scrape(router)
    for _ in range(2):
        with full(router) as replies:
            assert {router.call("/generate", generate_body("a", 1))[0] for _ in range(5)} == {429}
            assert scrape(router)["requests_in_flight"] == MAX_REQUESTS
            assert len({reply.headers["X-Request-Id"] for reply in replies}) == MAX_REQUESTS
            nodes.step_soon()
            assert_whole(replies)
        eventually(lambda: not scrape(router)["requests_in_flight"])
    gained = {"num_requests_total{200}": 80, "num_requests_total{429}": 10, "generation_tokens_total": 160}
    gained |= {"inter_token_latency_seconds_bucket{+Inf}": 80, "nodes{decode,ready}": 0}
    after = scrape(router)
    assert {name: after[name] - before[name] for name in gained} == gained
    assert (router.call("/cluster")[1]["retries"], len(router.nodes())) == (0, 2)


@pytest.mark.parametrize("count", [2 * MAX_REQUESTS, pytest.param(8192, marks=pytest.mark.long)])
def test_heads_without_bodies_keep_nobody_out(router, count):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection(("127.0.0.1", router.port))).sendall(
                request_head("/generate", 100)
            )
        eventually(lambda: scrape(router)["requests_in_flight"] == count)
        assert len(router.generate("a", 1)["output_ids"]) == 1
    eventually(lambda: not scrape(router)["requests_in_flight"])


def test_the_command_takes_allowed_hosts(router):
    client = Client(router.port)
    for host, status in [("llm.example", 200), ("evil.example", 403)]:
        client.headers = {"Host": host}
        assert client.status("/v1/models") == status


def test_a_malformed_form_is_not_quoted_on_standard_error(router):
    client = Client(router.port)
    client.headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert (
        client.call("/generate_from_file", b"--b\r\nContent-Disposition: private words\r\n\r\n\r\n--b--\r\n")[0] == 400
    )
    assert "private" not in router.part.output()


def test_a_change_of_logging_reaches_all_workers(router):
    assert Client(router.port).call("/configure_logging", {"log_requests": True})[0] == 401
    assert router.call("/configure_logging", {"log_requests": True, "log_level": "loud"})[0] == 400
    assert router.post("/configure_logging", {"log_requests": True})["log_requests"]
    for _ in range(MAX_REQUESTS):
        router.generate("a", 1)
    eventually(lambda: router.part.output().count("a request ended") == MAX_REQUESTS)


def test_a_change_of_role_is_judged_as_by_one_router(router):
    decode = next(name for name in router.nodes() if name.startswith("decode"))
    assert router.call(f"/cluster/nodes/{decode}/role", {"role": "decode"})[1]["id"] == decode
    assert router.call(f"/cluster/nodes/{decode}/role", {"role": "prefill"})[0] == 409


def test_the_last_decode_node_keeps_its_role_whichever_worker_drained_the_others(chat_model):
    mocks, draining = MockNodes(7, TokenScript(chat_model), NO_AUTH), set()

    def answer(node):
        for event in node.listener.receive():
            if isinstance(event.message, Drain):
                draining.add(node)
            node.listener.send(event.sender, NodeReport(node in draining, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters()))

    for node in mocks._nodes:
        node.read = partial(answer, node)
    last, *others = (node.record.id for node in mocks._nodes if node.record.role == "decode")
    with running(mocks), started(chat_model, mocks, wait_for_nodes=7, admin_key="") as router:
        assert {router.post(f"/cluster/nodes/{name}/drain", b"")["state"] for name in others} == {"draining"}
        assert router.call(f"/cluster/nodes/{last}/role", {"role": "prefill"})[0] == 409


@pytest.mark.parametrize("path", ["/health", "/ready"])
def test_a_route_that_needs_no_key_reads_no_body(router, path):
    with closing(HTTPConnection("127.0.0.1", router.port, timeout=10)) as line:
        line.request("GET", path, headers={"Content-Length": "1000"})
        assert line.getresponse().status == 200


def test_it_says_that_it_is_ready_or_healthy_only_once_every_worker_has(router):
    with ThreadPoolExecutor(10) as threads:
        with frozen(router.workers[-1].pid):
            asked = [threads.submit(router.status, path) for path in ["/ready", "/health"] * 5]
            with pytest.raises(TimeoutError):
                asked[0].result(0.5)
            assert not any(each.done() for each in asked)
        assert {each.result() for each in asked} == {200}


def test_a_port_that_workers_share_is_busy_for_others(router):
    with pytest.raises(OperatorError, match="in use"):
        bind_shared("127.0.0.1", router.port, 2)


def test_sigterm_closes_the_port_and_drains_all_workers(chat_model, nodes):
    with started(chat_model, nodes) as router, full(router) as replies:
        router.part.process.terminate()
        eventually(lambda: all(router.status("/v1/models") is None for _ in range(MAX_REQUESTS)))
        nodes.step_soon()
        assert_whole(replies)
        assert (router.part.process.wait(), router.part.output()) == (0, "")


def test_a_worker_that_dies_takes_the_router_with_it(chat_model, nodes):
    with started(chat_model, nodes) as router:
        os.kill(router.workers[1].pid, signal.SIGKILL)
        assert router.part.process.wait() == 1
        assert "was killed by signal 9" in router.part.output()


@pytest.mark.long
def test_why_workers_cannot_start_is_said_once(chat_model):
    with Component("router", model=chat_model, port=0, workers=WORKERS, bootstrap="no such thing") as part:
        assert part.process.wait() == 1
        [line] = part.output().splitlines()
        assert "--bootstrap" in line
