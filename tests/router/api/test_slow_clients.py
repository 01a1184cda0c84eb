import gzip
import json
import socket
import time
from contextlib import ExitStack

import pytest

from kvrelay.net import connections, http
from kvrelay.protocol.figures import Guesses
from kvrelay.protocol.messages import Refused, Update, Updates
from kvrelay.router.api import uploads
from tests.router.api.door import WORD, head, reply_on
from tests.support.cluster import events, eventually

STEPS = 5000  # sent one by one, their cumulative events would take 90 MB
STREAM = {"text": "a", "sampling_params": {"max_new_tokens": None}, "stream": True}


@pytest.fixture
def holding(open_door, chat_tokenizer, monkeypatch):
    """Opens a door for long answers, whose tokens the test sends."""
    monkeypatch.setattr(chat_tokenizer, "context_length", 2**20)

    def start():
        door = open_door(max_tokens=2**20)
        door.node.mode = "hold"
        return door

    return start


def step(room, tokens=1, finish=None):
    return Updates([Update(room, [WORD] * tokens, 0, finish, guesses=Guesses(steps=1))])


def run_steps(door, room):
    """Each in its own turn of the router's event loop."""
    left = [step(room)] * STEPS

    def turn():
        door.node.tell(left.pop())
        if left:
            door.node.loop.call_soon(turn)

    door.node.loop.call_soon_threadsafe(turn)
    eventually(lambda: not left)


def test_a_reader_that_keeps_up_sees_every_step_even_of_a_burst(holding):
    door = holding()
    with door.sent("/generate", STREAM) as connection:
        [room] = door.node.rooms(1)
        door.node.tell(*[step(room)] * 49, step(room, finish="length"))
        assert [len(event["output_ids"]) for event in events(connection.getresponse().read())] == [*range(1, 51)]


@pytest.mark.parametrize("fails", [False, True])
def test_a_backlog_is_merged_and_loses_nothing(holding, chat_tokenizer, fails):
    door = holding()
    with door.sent("/generate", STREAM) as connection:
        [room] = door.node.rooms(1)
        run_steps(door, room)
        door.node.tell(Refused(room, "broken", 400) if fails else step(room, finish="length"))
        seen = events(connection.getresponse().read())
    if fails:
        assert seen.pop()["message"] == "broken"
    tokens = [WORD] * (STEPS if fails else STEPS + 1)
    assert (seen[-1]["output_ids"], seen[-1]["text"]) == (tokens, chat_tokenizer.decode(tokens))
    assert len(seen) < STEPS / 2
    assert fails or seen[-1]["meta_info"]["spec_verify_ct"] == STEPS + 1


def test_a_stream_that_nobody_reads_is_cut_off_and_aborted(holding, monkeypatch):
    monkeypatch.setattr(http, "STALL_SECONDS", 0.5)
    door = holding()
    with door.sent("/generate", STREAM):
        [room] = door.node.rooms(1)
        run_steps(door, room)
        eventually(lambda: door.node.aborted == [room])
        door.assert_idle()


@pytest.mark.parametrize("patience", [0.5, 60])
def test_a_whole_reply_counts_until_it_is_read_or_cut_off(holding, chat_tokenizer, monkeypatch, patience):
    monkeypatch.setattr(http, "STALL_SECONDS", patience)
    monkeypatch.setattr(chat_tokenizer, "pieces", {})
    monkeypatch.setattr(chat_tokenizer, "decode", lambda ids: "a" * 2**20 * len(ids))
    door = holding()
    with door.sent("/generate", STREAM | {"stream": False}) as connection:
        door.node.tell(step(*door.node.rooms(1), 32, "length"))
        reply = connection.getresponse()
        if patience == 60:
            assert (door.status("/health"), door.intake.requests) == (200, 1)
            assert len(json.loads(reply.read())["text"]) == 2**25
        door.assert_idle()


def test_waiting_for_tokens_is_neither_idle_nor_stalled(holding, monkeypatch):
    for module, name in [(http, "STALL_SECONDS"), (http, "IDLE_SECONDS"), (uploads, "BODY_SECONDS")]:
        monkeypatch.setattr(module, name, 1)
    door = holding()
    with door.sent("/generate", STREAM) as connection:
        [room] = door.node.rooms(1)
        door.node.tell(step(room))
        time.sleep(1.5)
        door.node.tell(step(room, finish="length"))
        assert len(events(connection.getresponse().read())) == 2


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_an_event_of_2_mb_is_delivered_whole(holding, chat_tokenizer, monkeypatch, path):
    monkeypatch.setattr(chat_tokenizer, "pieces", {})
    monkeypatch.setattr(chat_tokenizer, "decode", lambda ids: "é\n" * 500 * len(ids))
    door = holding()
    with door.sent(path, STREAM | {"prompt": "a", "max_tokens": 2000}) as connection:
        door.node.tell(step(*door.node.rooms(1), 2000, "length"))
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
def test_a_body_that_trickles_gets_408(door, monkeypatch, path):
    monkeypatch.setattr(uploads, "BODY_SECONDS", 0.3)
    as_form = b"Content-Type: multipart/form-data; boundary=b\r\nHost"
    with door.raw(head(path, 10**6).replace(b"Host", as_form)) as line:
        trickle(line)
        line.settimeout(60)
        assert reply_on(line).status == 408


def test_a_head_that_trickles_and_an_idle_connection_are_closed(open_door, monkeypatch):
    monkeypatch.setattr(http, "IDLE_SECONDS", 1)
    door = open_door()
    with door.raw(b"") as unused, door.raw(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n") as used:
        assert reply_on(used).status == 200
        with door.raw(b"GET /health HTTP/1.1\r\nHost: a") as trickling:
            assert trickle(trickling) == unused.recv(1) == used.recv(1) == b""


@pytest.mark.parametrize("begun", [b"", b'{"text": '])
def test_bodies_that_do_not_come_take_nobodys_place(open_door, begun):
    door, body = open_door(max_requests=1), b'{"text": "a"}'
    with ExitStack() as stack:
        lines = [stack.enter_context(door.raw(head("/generate", len(body)) + begun)) for _ in range(20)]
        eventually(lambda: door.metrics.in_flight == 20)
        door.post("/generate", body)
        door.node.mode = "hold"
        lines[0].sendall(body.removeprefix(begun))
        door.node.rooms(2)
        lines[1].sendall(body.removeprefix(begun))
        assert (reply_on(lines[1]).status, door.intake.requests) == (429, 1)


@pytest.mark.parametrize("kind", ["large", "small", "compressed"])
def test_stalled_bodies_give_up_their_memory_even_if_they_trickle(door, monkeypatch, kind):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 2**20)
    count = 16 if kind == "small" else 4
    start, data = head("/generate", 2**24), b" " * (2**20 // count - 1000)
    if kind == "compressed":
        start, data = start.replace(b"Host", b"Content-Encoding: gzip\r\nHost"), gzip.compress(data)[:-8]
    with ExitStack() as stack:
        lines = []
        for _ in range(count):
            lines.append(stack.enter_context(door.raw(start + data)))
            eventually(lambda: door.intake.uploads.held_bytes > (len(lines) - 0.5) * 2**20 // count - 1000 * len(lines))
        lines[0].sendall(b" " * (kind != "compressed"))
        door.post("/generate", {"text": "a", "padding": "a" * 2**19})
        assert reply_on(lines[0]).status == 429
        assert 0 < door.intake.uploads.held_bytes <= 2**19


@pytest.mark.parametrize("sent", [b"", b"POST /gen", head("/generate", 9), b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_beyond_the_limit_idle_connections_are_closed_and_streams_are_not(holding, monkeypatch, sent):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    door = holding()
    with door.sent("/generate", STREAM) as streaming, ExitStack() as stack:
        [room] = door.node.rooms(1)
        lines = []
        for _ in range(20):
            lines.append(stack.enter_context(door.raw(sent)))
            assert door.status("/health") == 200
        for line in lines[:12]:
            while line.recv(2**16):  # until the router's close
                pass
        door.node.tell(step(room, finish="length"))
        assert len(events(streaming.getresponse().read())) == 1
