import json
import threading
from contextlib import ExitStack

import pytest

from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.router.grammar import lark
from kvrelay.router.http import bodies
from tests.support.cluster import eventually
from tests.support.router_harness import BODIES, WORD, reply_on, request_head


def assert_told_to_retry(reply, path, cause):
    error = json.loads(reply.read())["error"]
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    assert cause in error["message"]
    assert error["retryable"] if path == "/generate" else error["type"] == "rate_limit_error"


@pytest.fixture
def slow_tokenizer(chat_tokenizer, monkeypatch):
    """Long prompts wait in the tokenizer until the event is set."""
    go, encode = threading.Event(), chat_tokenizer.encode
    monkeypatch.setattr(
        chat_tokenizer, "encode", lambda p, limit, **how: (len(p) < 2**15 or go.wait(60)) and encode(p, limit, **how)
    )
    yield go
    go.set()


@pytest.mark.parametrize("path", BODIES)
def test_a_request_too_many_is_refused_before_its_body_comes(start_router, path):
    router = start_router(max_requests=2)
    router.node.mode = "hold"
    with router.sent(path, BODIES[path]), router.sent(path, BODIES[path]):
        router.node.rooms(2)
        with router.raw(request_head(path, 100)) as line:
            assert_told_to_retry(reply_on(line), path, "2 requests")
        assert router.status("/health") == router.status("/v1/models") == 200
    router.assert_idle()
    router.node.mode = "answer"
    router.post(path, BODIES[path])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_full_node_means_429(router, path, stream):
    router.node.mode = "full"
    with router.open(path, BODIES[path] | {"stream": stream}) as reply:
        assert_told_to_retry(reply, path, "full")


def test_a_streamed_batch_gets_429_if_a_sibling_is_refused_before_the_first_event(router):
    router.node.mode = "hold"
    with router.sent("/generate", {"text": ["a", "b"], "stream": True}) as connection:
        first, second = router.node.rooms(2)
        router.node.tell(
            SequenceUpdates([SequenceUpdate(first, [WORD], 0, None)]), Refused(second, "the queue is full", 429)
        )
        assert_told_to_retry(connection.getresponse(), "/generate", "full")
    assert router.node.aborted == [first]


def test_a_batch_that_can_never_fit_gets_400(start_router):
    router = start_router(capacity=3)
    assert len(router.post("/generate", {"text": ["a"] * 3})) == 3
    status, reply = router.call("/generate", {"text": ["a"] * 4})
    assert (status, "take 3" in reply["message"], len(router.node.submits)) == (400, True, 3)


def test_large_bodies_count_until_they_are_tokenized_and_small_ones_always_pass(router, slow_tokenizer, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 300_000)
    padded = {"text": "a", "padding": "a" * 200_000}
    with router.sent("/generate", {"text": "a" * 299_980}) as waiting:
        eventually(lambda: router.admission.body_reader.held_bytes > 299_980)
        with router.open("/generate", padded) as reply:
            assert_told_to_retry(reply, "/generate", "bodies")
        router.post("/generate", {"text": "a" * 100})
        slow_tokenizer.set()
        assert waiting.getresponse().status == 400
    router.node.mode = "hold"
    with router.sent("/generate", padded):
        router.node.rooms(2)
        assert router.admission.body_reader.held_bytes == 0


def test_long_prompts_leave_a_thread_for_short_ones(router, slow_tokenizer):
    body = json.dumps({"text": "a" * 40_000}).encode()
    lines = [router.raw(request_head("/generate", len(body)) + body) for _ in range(40)]
    eventually(lambda: router.admission.body_reader.held_bytes == 40 * len(body))
    router.post("/generate", {"text": "a"})
    assert router.admission.body_reader.held_bytes == 40 * len(body)
    for line in lines:
        line.close()


@pytest.mark.parametrize("path", BODIES)
def test_slow_schemas_leave_threads_for_prompts_and_for_other_schemas(router, path, monkeypatch):
    go, waiting, translate = threading.Event(), [], lark.json

    def held_if_slow(schema):
        if schema == {"title": "slow"}:
            waiting.append(schema)
            go.wait(60)
        return translate(schema)

    def body(title):
        fields = {"json_schema": {"title": title}}
        return BODIES[path] | ({"sampling_params": fields} if path == "/generate" else fields)

    monkeypatch.setattr(lark, "json", held_if_slow)
    with ExitStack() as stack:
        slow = [stack.enter_context(router.sent(path, body("slow"))) for _ in range(4)]
        stack.callback(go.set)
        eventually(lambda: len(waiting) == 4)
        router.post("/generate", {"text": "a " * 300})
        router.post(path, body("quick"))
        assert len(router.node.submits) == 2
        go.set()
        assert [each.getresponse().status for each in slow] == [200] * 4


@pytest.mark.parametrize("path", BODIES)
def test_priority_reaches_the_node(router, path):
    for priority in (None, -(2**31), 2**31 - 1):
        router.post(path, BODIES[path] | {"priority": priority})
    assert [submit.priority for submit in router.node.submits] == [0, -(2**31), 2**31 - 1]
    for priority in (2**31, -(2**31) - 1, 1.5, "1", True):
        status, reply = router.call(path, BODIES[path] | {"priority": priority})
        assert (status, "priority" in str(reply["error"])) == (400, True)
