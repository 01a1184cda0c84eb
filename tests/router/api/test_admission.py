import json
import threading

import pytest

from kvrelay.protocol.messages import Refused, Update, Updates
from kvrelay.router.api import uploads
from tests.router.api.door import BODIES, WORD, head, reply_on
from tests.support.cluster import eventually


def assert_told_to_retry(reply, path, cause):
    error = json.loads(reply.read())["error"]
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    assert cause in error["message"]
    assert error["retryable"] if path == "/generate" else error["type"] == "rate_limit_error"


@pytest.fixture
def slow_tokenizer(chat_tokenizer, monkeypatch):
    """Long prompts wait in the tokenizer until the event is set."""
    go, encode = threading.Event(), chat_tokenizer.encode
    monkeypatch.setattr(chat_tokenizer, "encode", lambda p, limit: (len(p) < 2**15 or go.wait(60)) and encode(p, limit))
    yield go
    go.set()


@pytest.mark.parametrize("path", BODIES)
def test_a_request_too_many_is_refused_before_its_body_comes(open_door, path):
    door = open_door(max_requests=2)
    door.node.mode = "hold"
    with door.sent(path, BODIES[path]), door.sent(path, BODIES[path]):
        door.node.rooms(2)
        with door.raw(head(path, 100)) as line:
            assert_told_to_retry(reply_on(line), path, "2 requests")
        assert door.status("/health") == door.status("/v1/models") == 200
    door.assert_idle()
    door.node.mode = "answer"
    door.post(path, BODIES[path])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_full_node_means_429(door, path, stream):
    door.node.mode = "full"
    with door.open(path, BODIES[path] | {"stream": stream}) as reply:
        assert_told_to_retry(reply, path, "full")


def test_a_streamed_batch_gets_429_if_a_sibling_is_refused_before_the_first_event(door):
    door.node.mode = "hold"
    with door.sent("/generate", {"text": ["a", "b"], "stream": True}) as connection:
        first, second = door.node.rooms(2)
        door.node.tell(Updates([Update(first, [WORD], 0, None)]), Refused(second, "the queue is full", 429))
        assert_told_to_retry(connection.getresponse(), "/generate", "full")
    assert door.node.aborted == [first]


def test_a_batch_that_can_never_fit_gets_400(open_door):
    door = open_door(capacity=3)
    assert len(door.post("/generate", {"text": ["a"] * 3})) == 3
    status, reply = door.call("/generate", {"text": ["a"] * 4})
    assert (status, "take 3" in reply["message"], len(door.node.submits)) == (400, True, 3)


def test_large_bodies_count_until_they_are_tokenized_and_small_ones_always_pass(door, slow_tokenizer, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 300_000)
    padded = {"text": "a", "padding": "a" * 200_000}
    with door.sent("/generate", {"text": "a" * 299_980}) as waiting:
        eventually(lambda: door.intake.uploads.held_bytes > 299_980)
        with door.open("/generate", padded) as reply:
            assert_told_to_retry(reply, "/generate", "bodies")
        door.post("/generate", {"text": "a" * 100})
        slow_tokenizer.set()
        assert waiting.getresponse().status == 400
    door.node.mode = "hold"
    with door.sent("/generate", padded):
        door.node.rooms(2)
        assert door.intake.uploads.held_bytes == 0


def test_long_prompts_leave_a_thread_for_short_ones(door, slow_tokenizer):
    body = json.dumps({"text": "a" * 40_000}).encode()
    lines = [door.raw(head("/generate", len(body)) + body) for _ in range(40)]
    eventually(lambda: door.intake.uploads.held_bytes == 40 * len(body))
    door.post("/generate", {"text": "a"})
    assert door.intake.uploads.held_bytes == 40 * len(body)
    for line in lines:
        line.close()


@pytest.mark.parametrize("path", BODIES)
def test_priority_reaches_the_node(door, path):
    for priority in (None, -(2**31), 2**31 - 1):
        door.post(path, BODIES[path] | {"priority": priority})
    assert [submit.priority for submit in door.node.submits] == [0, -(2**31), 2**31 - 1]
    for priority in (2**31, -(2**31) - 1, 1.5, "1", True):
        status, reply = door.call(path, BODIES[path] | {"priority": priority})
        assert (status, "priority" in str(reply["error"])) == (400, True)
