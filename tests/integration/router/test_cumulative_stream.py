"""The size of a cumulative `/generate` stream, for a reader that keeps up."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import msgspec
import pytest

from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.router.generation.output_processor import Generation
from kvrelay.router.http.sse import BYTES_PER_TOKEN, FREE_BYTES
from tests.support.router_harness import WORD, logprob_rows

TOP = {"return_logprob": True, "top_logprobs_num": 128}


class Event(msgspec.Struct):
    output_ids: list[int] = []
    index: int = 0
    message: str = ""  # of an error


@pytest.fixture
def stream(start_router, chat_tokenizer, monkeypatch):
    """Streams so many tokens for each choice, and gives the events' JSON. Only the pacer merges steps."""
    monkeypatch.setattr(chat_tokenizer, "context_length", 2**20)
    monkeypatch.setattr(Generation, "_add_to_backlog", lambda self, *news: self._queue.append(news))

    def run(tokens, prompts=1, n=1, prompt_tokens=4, fails=False, interval=1, **fields):
        router = start_router(max_tokens=2**20)
        router.node.mode = "hold"
        params = {"max_new_tokens": tokens + fails, "n": n, "stream_interval": interval}
        body = {"input_ids": [[1] * prompt_tokens] * prompts, "sampling_params": params, "stream": True} | fields
        with router.sent("/generate", body) as connection, ThreadPoolExecutor(1) as reader:
            reply = reader.submit(lambda: connection.getresponse().read())
            router.node.rooms(prompts)
            rooms = [room for each in router.node.submits for room in (each.room, *(s.room for s in each.siblings))]
            wanted = (options := router.node.submits[0].options) and options.outputs
            row = wanted and logprob_rows(wanted, [1])
            for index in range(tokens):
                scored = (
                    logprob_rows(wanted, range(1, prompt_tokens))
                    if wanted and wanted.prompt_from and not index
                    else b""
                )
                finish = "length" if index == tokens - 1 and not fails else None
                updates = [
                    SequenceUpdate(room, [WORD], 0, finish, None, wanted and AuxOutputs(row, scored)) for room in rooms
                ]
                router.node.tell(SequenceUpdates(updates))
            router.node.tell(*[Refused(rooms[0], "broken", 400)] * fails)
            return [event.removeprefix(b"data: ") for event in reply.result().split(b"\n\n")[:-2]]

    return run


def lengths(events, index=0):
    decoded = (msgspec.json.decode(event, type=Event) for event in events)
    return [len(event.output_ids) for event in decoded if event.index == index]


@pytest.mark.parametrize(
    ("tokens", "choices", "options"),
    [
        (1000, 1, TOP),
        (8000, 1, {}),
        (1000, 8, {"prompts": 2, "n": 4}),
        (100, 4, TOP | {"n": 4}),
        (300, 1, TOP | {"prompt_tokens": 300, "logprob_start_len": 0}),
        (2000, 1, {"prompt_tokens": 50_000, "return_prompt_token_ids": True}),
    ],
)
def test_a_long_stream_is_a_small_multiple_of_its_answers(stream, tokens, choices, options):
    events = stream(tokens, **options)
    answers = sum(map(len, events[-choices:]))
    assert sum(map(len, events)) < FREE_BYTES + choices * tokens * BYTES_PER_TOKEN + 16 * answers
    for index in range(choices):
        shown = lengths(events, index)
        assert (shown[0], shown[-1]) == (1, tokens)
        assert all(before < after <= 2 * before for before, after in pairwise(shown))
    if "return_logprob" in options:
        assert len(json.loads(events[-1])["meta_info"]["output_top_logprobs"]) == tokens


@pytest.mark.parametrize(("tokens", "options"), [(400, {}), (100, {"n": 32}), (24, TOP)])
def test_a_short_stream_shows_every_step(stream, tokens, options):
    assert lengths(stream(tokens, **options)) == [*range(1, tokens + 1)]


def test_merged_tokens_are_shown_before_an_error(stream):
    *events, error = stream(7, fails=True, interval=4)
    assert (lengths(events), json.loads(error)["message"]) == ([1, 5, 7], "broken")
