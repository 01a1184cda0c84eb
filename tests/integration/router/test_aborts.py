import json
import threading

import pytest

from kvrelay.protocol.messages import AbortByRid, SequenceUpdate, SequenceUpdates
from tests.support.cluster import events, eventually
from tests.support.router_harness import BODIES, WORD, reply_on, request_head


@pytest.fixture
def router(router):
    router.node.mode = "hold"
    return router


def test_text_that_was_held_back_comes_out(router, chat_tokenizer):
    word = chat_tokenizer.token_text(WORD)
    with router.sent("/generate", {"text": "a", "rid": "r", "sampling_params": {"stop": word + "!"}}) as connection:
        [room] = router.node.rooms(1)
        router.node.tell(SequenceUpdates([SequenceUpdate(room, [WORD], 0, None)]), AbortByRid("r"))
        result = json.load(connection.getresponse())
    assert (result["text"], result["meta_info"]["finish_reason"]["type"]) == (word, "abort")
    assert router.node.aborted == [room]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "rid"), [("/v1/completions", "cmpl-r"), ("/v1/chat/completions", "chatcmpl-r")])
def test_an_openai_request_is_named_by_its_replys_id(router, path, rid, stream):
    with router.sent(path, BODIES[path] | {"rid": "r", "stream": stream, "logprobs": True}) as connection:
        router.node.rooms(1)
        router.post("/abort_request", {"rid": rid})
        data = connection.getresponse().read()
    reply = events(data)[-1] if stream else json.loads(data)
    assert (reply["id"], reply["choices"][0]["finish_reason"]) == (rid, "abort")


def test_a_batch_is_aborted_by_prompt_or_whole_but_not_by_any_prefix(router):
    with router.sent("/generate", {"text": ["a", "b"], "rid": "batch", "sampling_params": {"n": 2}}) as connection:
        router.node.rooms(2)
        first, second = ([each.room, each.siblings[0].room] for each in router.node.submits)
        for rid, aborted in [
            ("b", []),
            ("batch_", []),
            ("chatbatch", []),
            ("batch_3", second),
            ("batch", second + first),
        ]:
            router.post("/abort_request", {"rid": rid})
            assert router.node.aborted == aborted
        results = json.load(connection.getresponse())
    assert [result["meta_info"]["finish_reason"]["type"] for result in results] == ["abort"] * 4


@pytest.mark.parametrize(
    ("path", "body"),
    [("/encode", {"text": "a"}), ("/generate", {"text": "a b", "return_logprob": True, "logprob_start_len": 0})],
)
def test_a_request_for_what_was_not_yet_computed_ends_in_an_error(router, path, body):
    with router.sent(path, body) as connection:
        router.node.rooms(1)
        router.post("/abort_request", {"abort_all": True})
        reply = connection.getresponse()
        assert (reply.status, reply.headers["x-should-retry"]) == (409, "false")


def test_an_embedding_is_aborted_by_its_own_name(router):
    with router.sent("/encode", {"text": ["a", "b"], "rid": ["first", "second"]}) as connection:
        router.node.rooms(2)
        router.post("/abort_request", {"rid": "second"})
        assert connection.getresponse().status == 409


def test_only_the_operator_aborts_everything(start_router):
    router = start_router(api_key="client", admin_key="operator")

    def statuses(key):
        router.headers = {"Authorization": f"Bearer {key}"}
        return [router.call("/abort_request", body)[0] for body in ({"rid": "unknown"}, {"abort_all": True}, {})]

    assert [*map(statuses, ["other", "client", "operator"])] == [[401] * 3, [200, 401, 400], [200, 200, 400]]


def finish_of(reply):
    return json.load(reply)["meta_info"]["finish_reason"]["type"]


@pytest.mark.parametrize("other", [{"rid": "r_0"}, {"rid": ["r_0"], "text": ["a"]}, {"rid": "r", "text": ["a"]}])
def test_an_id_that_two_requests_share_aborts_neither(router, other):
    with router.sent("/generate", {"text": "a", "rid": "r_0"}) as mine:
        [room] = router.node.rooms(1)
        with router.sent("/generate", {"text": "a"} | other):
            theirs = router.node.rooms(2)[1]
            router.node.tell(AbortByRid("r_0"))  # as from another router
            status, reply = router.call("/abort_request", {"rid": "r_0"})
            assert (status, "2 requests" in reply["message"], router.node.aborted) == (409, True, [])
        eventually(lambda: router.node.aborted == [theirs])
        router.post("/abort_request", {"rid": "r_0"})
        assert (finish_of(mine.getresponse()), router.node.aborted) == ("abort", [theirs, room])


@pytest.mark.parametrize("abort", [{"rid": "r"}, {"abort_all": True}])
def test_an_abort_reaches_a_request_whose_body_is_still_to_come_but_no_later_one(router, abort):
    body = json.dumps({"text": "a", "rid": "r"}).encode()
    with router.raw(request_head("/generate", len(body))) as line:
        eventually(lambda: router.metrics.in_flight)
        router.post("/abort_request", abort)
        line.sendall(body)
        assert (finish_of(reply_on(line)), router.node.submits) == ("abort", [])
    router.node.mode = "answer"
    router.post("/abort_request", abort)
    assert router.post("/generate", body)["meta_info"]["finish_reason"]["type"] == "length"


def test_an_abort_reaches_a_prompt_that_is_being_tokenized(router, chat_tokenizer, monkeypatch):
    go, encode = threading.Event(), chat_tokenizer.encode
    monkeypatch.setattr(chat_tokenizer, "encode", lambda *given, **how: go.wait(60) and encode(*given, **how))
    router.node.mode = "answer"
    with router.sent("/generate", {"text": ["a" * 1000, "b"], "rid": ["long", "short"]}) as connection:
        eventually(lambda: router.admission.requests)
        router.post("/abort_request", {"rid": "long"})
        go.set()
        results = json.load(connection.getresponse())
    assert [result["meta_info"]["finish_reason"]["type"] for result in results] == ["abort", "length"]
    assert len(router.node.submits) == 1
