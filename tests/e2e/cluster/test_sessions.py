"""Sessions and aborts through two routers, on two decode nodes."""

import os
import signal
import time
from contextlib import ExitStack

import pytest

from tests.support.bootstrap import Replica
from tests.support.cluster import Client, Component, cluster, events, eventually, free_port, frozen, generate_body
from tests.support.models import fresh_prompt, greedy

SECRET = "shared by the routers of this test"


@pytest.fixture(scope="module")
def routers(tiny):
    with cluster(tiny, decode=2, cluster_secret=SECRET) as first:
        second, bootstrap = Client(free_port()), first.call("/cluster")[1]["bootstrap"]["url"]
        with Component(
            "router", model=tiny, port=second.port, bootstrap=bootstrap, cluster_secret=SECRET, wait_for_nodes=3
        ):
            eventually(lambda: second.status("/ready") == 200, 200)
            yield first, second
            first.assert_clean()


def turn(router, session, prompt, parent=None, **params):
    return router.post(
        "/generate", generate_body(prompt, 4, **params) | {"session_params": {"id": session, "rid": parent}}
    )


def holders_of(router, session):
    listed = router.call("/list_sessions")[1].get("sessions", [])
    return [node for each in listed if each["session_id"] == session for node in each["nodes"]]


def test_turns_branch_through_either_router(routers, reference):
    first, second = routers
    session, opening = first.post("/open_session", {"capacity_of_str_len": 1000}), fresh_prompt(20)
    *_, root = second.stream("/generate", generate_body(opening, 4) | {"session_params": {"id": session}})
    for router, prompt in [(first, fresh_prompt(5)), (second, fresh_prompt(7))]:
        history = opening + root["output_ids"] + prompt
        _, sample = turn(router, session, prompt, root["meta_info"]["id"], n=2)
        assert sample["output_ids"] == greedy(reference, history, 4)
        leaf = turn(first, session, [5], sample["meta_info"]["id"])
        assert leaf["output_ids"] == greedy(reference, [*history, *sample["output_ids"], 5], 4)
    second.post("/close_session", {"session_id": session})
    assert first.call("/generate", {"input_ids": [1], "session_params": {"id": session}})[0] == 400


@pytest.mark.parametrize("order", [{"rid": "long"}, {"abort_all": True}])
def test_one_router_aborts_the_requests_of_another(routers, reference, order):
    first, second = routers
    prompts = [fresh_prompt(10), fresh_prompt(10)]
    with first.open("/generate", generate_body(prompts, 2000) | {"rid": "long", "stream": True}) as reply:
        start = reply.readline() + reply.readline()
        second.post("/abort_request", order)
        last = {event["index"]: event for event in events(start + reply.read())}
    for index, prompt in enumerate(prompts):
        assert last[index]["meta_info"]["finish_reason"]["type"] == "abort"
        tokens = last[index]["output_ids"][:4]
        assert tokens == greedy(reference, prompt, 4)[: len(tokens)]
    first.assert_clean()


def test_the_probe_and_the_loads(routers):
    router, before = routers[1], routers[1].total("tokens_generated")
    assert (router.status("/health_generate"), router.total("tokens_generated")) == (200, before + 1)
    loads = router.call("/v1/loads")[1]["loads"]
    assert [(load["node"], load["max_total_num_tokens"]) for load in loads] == [("decode-0", 4096), ("decode-1", 4096)]


def test_a_session_outlives_a_nodes_death_and_is_found_after_another_has_joined(routers, reference):
    first, second = routers
    first.post("/open_session", {"session_id": "mine"})
    root = turn(first, "mine", opening := fresh_prompt(20))
    expected = greedy(reference, [*opening, *root["output_ids"], 5], 4)
    os.kill(first.pids["decode-0"][0], signal.SIGKILL)
    assert turn(second, "mine", [5], root["meta_info"]["id"])["output_ids"] == expected
    first.await_successor("decode-0")
    assert turn(first, "mine", [5], root["meta_info"]["id"])["output_ids"] == expected


@pytest.mark.long
@pytest.mark.parametrize("restarts", [[], ["bootstrap"]])
def test_frozen_holders_do_not_bring_a_closed_session_back(tiny, restarts):
    with cluster(tiny, prefill=0, decode=3) as router:
        router.post("/open_session", {"session_id": "reused"})
        said = turn(router, "reused", fresh_prompt(20))["meta_info"]["id"]
        holders = router.call("/list_sessions")[1]["sessions"][0]["nodes"]
        (third,) = router.decodes().keys() - holders
        with frozen(router.pids[holders[0]][0]), frozen(router.pids[holders[1]][0]):
            router.post("/close_session", {"session_id": "reused"})
            for part in restarts:
                os.kill(router.call("/cluster")[1][part]["pid"], signal.SIGKILL)
        os.kill(router.pids[third][0], signal.SIGKILL)
        body = {"input_ids": [5], "session_params": {"id": "reused", "rid": said}}
        assert eventually(lambda: (status := router.call("/generate", body)[0]) != 503 and status) == 400
        eventually(lambda: router.call("/open_session", {"session_id": "reused"})[0] == 200)
        assert "is not a finished turn" in router.call("/generate", body)[1]["message"]


@pytest.mark.long
def test_sessions_outlive_frozen_holders_and_work_without_the_bootstrap_server(routers, reference):
    first, second = routers
    first.post("/open_session", {"session_id": "kept"})
    root = turn(first, "kept", opening := fresh_prompt(20))
    expected = greedy(reference, [*opening, *root["output_ids"], 5], 4)
    with frozen(first.pids["decode-0"][0]), frozen(first.pids["decode-1"][0]):
        eventually(lambda: not first.decodes())
    eventually(lambda: all([node["state"] for node in each.decodes().values()] == ["ready"] * 2 for each in routers))
    assert turn(second, "kept", [5], root["meta_info"]["id"])["output_ids"] == expected
    time.sleep(3)  # for a router to revalidate the replicas, which it does each second and only with the directory
    with frozen(first.call("/cluster")[1]["bootstrap"]["pid"]):
        first.post("/open_session", {"session_id": "meanwhile"})  # which waits until the nodes' leases have run out
        assert turn(second, "kept", [5], root["meta_info"]["id"])["output_ids"] == expected
        second.post("/close_session", {"session_id": "meanwhile"})
    assert turn(first, "kept", [5], root["meta_info"]["id"])["output_ids"] == expected


@pytest.mark.long
@pytest.mark.parametrize(("ending", "seconds"), [(signal.SIGTERM, 0), (signal.SIGKILL, 10)])
def test_a_session_outlives_a_node_that_goes_while_the_bootstrap_server_is_away(tiny, ending, seconds):
    router, port = Client(free_port()), free_port()
    flags = {"model": tiny, "bootstrap": f"127.0.0.1:{port}"}
    with ExitStack() as stack:
        server = stack.enter_context(Replica(port))
        nodes = [stack.enter_context(Component("decode", **flags, port=free_port(), threads=1)) for _ in range(2)]
        stack.enter_context(Component("router", **flags, port=router.port, wait_for_nodes=2))
        eventually(lambda: router.status("/ready") == 200, 200)
        router.post("/open_session", {"session_id": "kept"})
        said = turn(router, "kept", fresh_prompt(20))["meta_info"]["id"]
        server.process.send_signal(ending)
        time.sleep(seconds)  # for the nodes' leases to run out
        nodes[0].process.send_signal(ending)
        time.sleep(15 - seconds)
        eventually(stack.enter_context(Replica(port)).wait().complete)
        eventually(lambda: len(router.decodes()) == 1)
        assert turn(router, "kept", [5], said)["meta_info"]["prompt_tokens"] == 25


@pytest.mark.long
def test_a_node_that_drains_waits_until_its_sessions_are_copied(tiny):
    with cluster(tiny, prefill=0, decode=3) as router:
        session = router.post("/open_session", {})
        said = turn(router, session, fresh_prompt(20))["meta_info"]["id"]
        holders = holders_of(router, session)
        time.sleep(2)  # for the router to tell the nodes that it is there, which it does each second
        for name in holders:
            os.kill(router.pids[name][0], signal.SIGTERM)
        for name in holders:
            router.await_successor(name)
        assert turn(router, session, [5], said)["meta_info"]["prompt_tokens"] == 25


@pytest.mark.long
def test_an_idle_session_outlives_a_rolling_restart_but_not_the_loss_of_both_nodes(routers, reference):
    first, second = routers
    session = first.post("/open_session", {})
    root = turn(first, session, opening := fresh_prompt(20))
    for name in ("decode-0", "decode-1"):
        os.kill(first.pids[name][0], signal.SIGTERM)
        first.await_successor(name)
        eventually(lambda: len(holders_of(first, session)) == 2)
    leaf = turn(second, session, [5], root["meta_info"]["id"])
    assert leaf["output_ids"] == greedy(reference, [*opening, *root["output_ids"], 5], 4)
    for name in ("decode-0", "decode-1"):
        os.kill(first.pids[name][0], signal.SIGKILL)
    for name in ("decode-0", "decode-1"):
        first.await_successor(name)
    body = {"input_ids": [5], "session_params": {"id": session, "rid": root["meta_info"]["id"]}}
    eventually(lambda: first.call("/generate", body)[0] != 503)
    assert "lost with its nodes" in first.call("/generate", body)[1]["message"]
