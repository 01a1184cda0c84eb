"""Steps that come one by one, and so are written without waking their request's task."""

import json
import logging
from contextlib import contextmanager

import pytest
from aiohttp.http_writer import StreamWriter

from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.router.openai import common
from tests.support.cluster import events, eventually
from tests.support.router_harness import BODIES, WORD, reply_on, request_head

CHAT = "/v1/chat/completions"


@contextmanager
def stream(router, path, version=b"1.1", **body):
    """Gives a function that sends one token, and returns the next event."""
    router.node.mode, earlier = "hold", len(router.node.submits)
    data = json.dumps(BODIES[path] | {"stream": True} | body).encode()
    with router.raw(request_head(path, len(data)).replace(b"1.1", version) + data) as line:
        room, replies = router.node.rooms(earlier + 1)[earlier], []

        def step(token, finish=None):
            router.node.tell(SequenceUpdates([SequenceUpdate(room, [token], 0, finish)]))
            replies[:] = replies or [reply_on(line)]
            event, blank = replies[0].readline(), replies[0].readline()
            assert (event[:6], blank) == (b"data: ", b"\n")
            return json.loads(event[6:])

        step.room, step.rest = room, lambda: replies[0].read()
        try:
            yield step
        finally:
            for reply in replies:
                reply.close()


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_chunks_differ_only_in_their_text_whatever_it_is(router, chat_tokenizer, path, version):
    tokens = chat_tokenizer.encode('a"\0\\\n\0 word', 100)
    with stream(router, path, version) as step:
        step(WORD)
        chunks, last = [step(token) for token in tokens], step(WORD, "length")
        assert step.rest() == b"data: [DONE]\n\n"
    for chunk, token in zip(chunks, tokens, strict=True):
        text = chat_tokenizer.decode([token])
        content = {"delta": {"content": text}} if path == CHAT else {"text": text}
        assert chunk.pop("choices") == [{"index": 0, **content, "logprobs": None, "finish_reason": None}]
        assert chunk == {name: last[name] for name in ("id", "object", "created", "model", "usage")}


def test_a_stream_without_chunks_ends_with_its_connection_though_the_client_would_keep_it(router):
    data = json.dumps(BODIES[CHAT] | {"stream": True}).encode()
    with router.raw(request_head(CHAT, len(data)).replace(b"1.1", b"1.0\r\nConnection: keep-alive") + data) as line:
        line.settimeout(10)
        assert reply_on(line).read().endswith(b"data: [DONE]\n\n")


def test_a_move_and_an_error_keep_their_place_among_tokens_of_the_same_moment(router):
    with stream(router, "/generate") as step:
        step(WORD), step(WORD)
        router.node.tell(
            SequenceUpdates([SequenceUpdate(step.room, [WORD], 0, None)]), Refused(step.room, "it has failed", 502)
        )
        moved = router.node.rooms(2)[1]
        router.node.tell(
            SequenceUpdates([SequenceUpdate(moved, [WORD], 0, None)]), Refused(moved, "it is hopeless", 400)
        )
        *steps, error = events(step.rest())
    assert ([len(each["output_ids"]) for each in steps], error["message"]) == ([3, 4], "it is hopeless")


def test_the_headers_leave_in_one_write_with_the_first_event(router, monkeypatch):
    """A write of their own would cost every stream a system call, and its client a wake-up."""
    sent_alone = []
    monkeypatch.setattr(StreamWriter, "send_headers", sent_alone.append)
    with stream(router, CHAT) as step:
        assert step(WORD)["choices"][0]["delta"]["role"] == "assistant"
    assert not sent_alone


def test_a_stop_string_ends_the_stream_and_its_sequence(router, chat_tokenizer):
    with stream(router, CHAT, stop="!") as step:
        step(WORD), step(WORD)
        assert step(*chat_tokenizer.encode("!", 1))["choices"][0]["finish_reason"] == "stop"
        assert (step.rest(), router.node.aborted) == (b"data: [DONE]\n\n", [step.room])


def test_a_stream_whose_event_cannot_be_made_fails_alone(router, monkeypatch, caplog):
    with stream(router, CHAT) as broken, stream(router, "/generate") as sound:
        broken(WORD), sound(WORD)
        monkeypatch.setattr(common, "_choice_json", None)
        router.node.tell(SequenceUpdates([SequenceUpdate(each.room, [WORD], 0, None) for each in (broken, sound)]))
        eventually(lambda: router.node.aborted == [broken.room])
        assert sound(WORD)["output_ids"] == [WORD] * 2
    eventually(lambda: sum(record.levelno == logging.ERROR for record in caplog.records) == 2)  # ours, and aiohttp's
    assert "a request broke" in caplog.text
    caplog.clear()
