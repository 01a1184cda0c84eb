import gzip
import json
import socket
import time
from contextlib import ExitStack

import pytest

from kvrelay.net import http
from kvrelay.net import http as connections
from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.stats import SpecStats
from kvrelay.router.http import bodies
from tests.support.cluster import events, eventually
from tests.support.router_harness import WORD, reply_on, request_head

STEPS = 5000  # sent one by one, their cumulative events would take 90 MB
STREAM = {"text": "a", "sampling_params": {"max_new_tokens": None}, "stream": True}


@pytest.fixture
def allocation(start_router, chat_tokenizer, monkeypatch):
    """Starts a router for long answers, whose tokens the test sends."""
    monkeypatch.setattr(chat_tokenizer, "context_length", 2**20)

    def start():
        router = start_router(max_tokens=2**20)
        router.node.mode = "hold"
        return router

    return start


def step(room, tokens=1, finish=None):
    return SequenceUpdates([SequenceUpdate(room, [WORD] * tokens, 0, finish, spec_stats=SpecStats(steps=1))])


def run_steps(router, room):
    """Each in its own turn of the router's event loop."""
    left = [step(room)] * STEPS

    def turn():
        router.node.tell(left.pop())
        if left:
            router.node.loop.call_soon(turn)

    router.node.loop.call_soon_threadsafe(turn)
    eventually(lambda: not left)


def test_a_reader_that_keeps_up_sees_every_step_even_of_a_burst(allocation):
    router = allocation()
    with router.sent("/generate", STREAM) as connection:
        [room] = router.node.rooms(1)
        router.node.tell(*[step(room)] * 49, step(room, finish="length"))
        assert [len(event["output_ids"]) for event in events(connection.getresponse().read())] == [*range(1, 51)]


@pytest.mark.parametrize("fails", [False, True])
def test_a_backlog_is_merged_and_loses_nothing(allocation, chat_tokenizer, fails):
    router = allocation()
    with router.sent("/generate", STREAM) as connection:
        [room] = router.node.rooms(1)
        run_steps(router, room)
        router.node.tell(Refused(room, "broken", 400) if fails else step(room, finish="length"))
        seen = events(connection.getresponse().read())
    if fails:
        assert seen.pop()["message"] == "broken"
    tokens = [WORD] * (STEPS if fails else STEPS + 1)
    assert (seen[-1]["output_ids"], seen[-1]["text"]) == (tokens, chat_tokenizer.decode(tokens))
    assert len(seen) < STEPS / 2
    assert fails or seen[-1]["meta_info"]["spec_verify_ct"] == STEPS + 1


def test_a_stream_that_nobody_reads_is_cut_off_and_aborted(allocation, monkeypatch):
    monkeypatch.setattr(http, "STALL_SECONDS", 0.5)
    router = allocation()
    with router.sent("/generate", STREAM):
        [room] = router.node.rooms(1)
        run_steps(router, room)
        eventually(lambda: router.node.aborted == [room])
        router.assert_idle()


@pytest.mark.parametrize("patience", [0.5, 60])
def test_a_whole_reply_counts_until_it_is_read_or_cut_off(allocation, chat_tokenizer, monkeypatch, patience):
    monkeypatch.setattr(http, "STALL_SECONDS", patience)
    monkeypatch.setattr(chat_tokenizer, "token_texts", {})
    monkeypatch.setattr(chat_tokenizer, "decode", lambda ids: "a" * 2**20 * len(ids))
    router = allocation()
    with router.sent("/generate", STREAM | {"stream": False}) as connection:
        router.node.tell(step(*router.node.rooms(1), 32, "length"))
        reply = connection.getresponse()
        if patience == 60:
            assert (router.status("/health"), router.admission.requests) == (200, 1)
            assert len(json.loads(reply.read())["text"]) == 2**25
        router.assert_idle()


def test_waiting_for_tokens_is_neither_idle_nor_stalled(allocation, monkeypatch):
    for module, name in [(http, "STALL_SECONDS"), (http, "IDLE_SECONDS"), (bodies, "BODY_SECONDS")]:
        monkeypatch.setattr(module, name, 1)
    router = allocation()
    with router.sent("/generate", STREAM) as connection:
        [room] = router.node.rooms(1)
        router.node.tell(step(room))
        time.sleep(1.5)
        router.node.tell(step(room, finish="length"))
        assert len(events(connection.getresponse().read())) == 2


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_an_event_of_2_mb_is_delivered_whole(allocation, chat_tokenizer, monkeypatch, path):
    monkeypatch.setattr(chat_tokenizer, "token_texts", {})
    monkeypatch.setattr(chat_tokenizer, "decode", lambda ids: "é\n" * 500 * len(ids))
    router = allocation()
    with router.sent(path, STREAM | {"prompt": "a", "max_tokens": 2000}) as connection:
        router.node.tell(step(*router.node.rooms(1), 2000, "length"))
        [event] = events(connection.getresponse().read())
    assert event.get("choices", [event])[0]["text"] == "é\n" * 10**6


def trickle(line):
    """Sends a byte at a time, until the router answers or hangs up. Returns its first byte."""
    line.settimeout(0.05)
    for _ in range(1000):
        try:
            line.sendall(b" ")
            return line.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            pass
        except ConnectionError:
            return b""
    pytest.fail("the router waits for ever")


@pytest.mark.parametrize("path", ["/generate", "/generate_from_file"])
def test_a_body_that_trickles_gets_408(router, monkeypatch, path):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.3)
    as_form = b"Content-Type: multipart/form-data; boundary=b\r\nHost"
    with router.raw(request_head(path, 10**6).replace(b"Host", as_form)) as line:
        trickle(line)
        line.settimeout(60)
        assert reply_on(line).status == 408


def test_a_head_that_trickles_and_an_idle_connection_are_closed(start_router, monkeypatch):
    monkeypatch.setattr(http, "IDLE_SECONDS", 1)
    router = start_router()
    with router.raw(b"") as unused, router.raw(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n") as used:
        assert reply_on(used).status == 200
        with router.raw(b"GET /health HTTP/1.1\r\nHost: a") as trickling:
            assert trickle(trickling) == unused.recv(1) == used.recv(1) == b""


@pytest.mark.parametrize("begun", [b"", b'{"text": '])
def test_bodies_that_do_not_come_take_nobodys_place(start_router, begun):
    router, body = start_router(max_requests=1), b'{"text": "a"}'
    with ExitStack() as stack:
        lines = [stack.enter_context(router.raw(request_head("/generate", len(body)) + begun)) for _ in range(20)]
        eventually(lambda: router.metrics.in_flight == 20)
        router.post("/generate", body)
        router.node.mode = "hold"
        lines[0].sendall(body.removeprefix(begun))
        router.node.rooms(2)
        lines[1].sendall(body.removeprefix(begun))
        assert (reply_on(lines[1]).status, router.admission.requests) == (429, 1)


@pytest.mark.parametrize("kind", ["large", "small", "compressed"])
def test_stalled_bodies_give_up_their_memory_even_if_they_trickle(router, monkeypatch, kind):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 2**20)
    count = 16 if kind == "small" else 4
    start, data = request_head("/generate", 2**24), b" " * (2**20 // count - 1000)
    if kind == "compressed":
        start, data = start.replace(b"Host", b"Content-Encoding: gzip\r\nHost"), gzip.compress(data)[:-8]
    with ExitStack() as stack:
        lines = []
        for _ in range(count):
            lines.append(stack.enter_context(router.raw(start + data)))
            eventually(
                lambda: (
                    router.admission.body_reader.held_bytes > (len(lines) - 0.5) * 2**20 // count - 1000 * len(lines)
                )
            )
        lines[0].sendall(b" " * (kind != "compressed"))
        router.post("/generate", {"text": "a", "padding": "a" * 2**19})
        assert reply_on(lines[0]).status == 429
        assert 0 < router.admission.body_reader.held_bytes <= 2**19


@pytest.mark.parametrize(
    "sent", [b"", b"POST /gen", request_head("/generate", 9), b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"]
)
def test_beyond_the_limit_idle_connections_are_closed_and_streams_are_not(allocation, monkeypatch, sent):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    router = allocation()
    with router.sent("/generate", STREAM) as streaming, ExitStack() as stack:
        [room] = router.node.rooms(1)
        lines = []
        for _ in range(20):
            lines.append(stack.enter_context(router.raw(sent)))
            assert router.status("/health") == 200
        for line in lines[:12]:
            while line.recv(2**16):  # until the router's close
                pass
        router.node.tell(step(room, finish="length"))
        assert len(events(streaming.getresponse().read())) == 1
