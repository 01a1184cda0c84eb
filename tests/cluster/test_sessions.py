"""Sessions and aborts through two routers, on two decode nodes."""

import os
import signal
import time

import pytest

from tests.support.cluster import Client, Part, cluster, events, eventually, free_port, frozen, generate_body
from tests.support.models import fresh_prompt, greedy

SECRET = "shared by the routers of this test"


@pytest.fixture(scope="module")
def routers(tiny):
    with cluster(tiny, decode=2, cluster_secret=SECRET) as first:
        second, bootstrap = Client(free_port()), first.call("/cluster")[1]["bootstrap"]["url"]
        with Part("router", model=tiny, port=second.port, bootstrap=bootstrap, cluster_secret=SECRET, wait_for_nodes=3):
            eventually(lambda: second.status("/ready") == 200, 200)
            yield first, second
            first.assert_clean()


def turn(router, session, prompt, parent=None, **params):
    return router.post(
        "/generate", generate_body(prompt, 4, **params) | {"session_params": {"id": session, "rid": parent}}
    )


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
def test_a_node_that_was_cut_off_does_not_bring_an_old_history_back(routers, reference):
    first, second = routers

    def begin():
        first.post("/open_session", {"session_id": "reused"})
        body = generate_body(opening := fresh_prompt(20), 4) | {"rid": "a", "session_params": {"id": "reused"}}
        return opening + first.post("/generate", body)["output_ids"]

    begin()
    with frozen(first.pids["decode-0"][0]):
        eventually(lambda: first.call("/close_session", {"session_id": "none"})[0] == 200)  # it has left the directory
        first.post("/close_session", {"session_id": "reused"})
        history = begin()
    eventually(lambda: "decode-0" in first.nodes())
    time.sleep(2)  # for the routers to compare the copies, which a turn would also make them do
    os.kill(first.pids["decode-1"][0], signal.SIGKILL)
    assert turn(second, "reused", [5], "a")["output_ids"] == greedy(reference, [*history, 5], 4)
    first.await_successor("decode-1")


@pytest.mark.long
def test_an_idle_session_outlives_a_rolling_restart_but_not_the_loss_of_both_nodes(routers, reference):
    first, second = routers
    session = first.post("/open_session", {})
    root = turn(first, session, opening := fresh_prompt(20))
    for name in ("decode-0", "decode-1"):
        os.kill(first.pids[name][0], signal.SIGTERM)
        first.await_successor(name)
        time.sleep(2)  # as an operator would, for the routers to make the second copy
    leaf = turn(second, session, [5], root["meta_info"]["id"])
    assert leaf["output_ids"] == greedy(reference, [*opening, *root["output_ids"], 5], 4)
    for name in ("decode-0", "decode-1"):
        os.kill(first.pids[name][0], signal.SIGKILL)
    for name in ("decode-0", "decode-1"):
        first.await_successor(name)
    body = {"input_ids": [5], "session_params": {"id": session, "rid": root["meta_info"]["id"]}}
    eventually(lambda: first.call("/generate", body)[0] != 503)
    assert "lost with its nodes" in first.call("/generate", body)[1]["message"]
