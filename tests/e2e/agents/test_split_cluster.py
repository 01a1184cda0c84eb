"""Agents' client libraries against a split cluster."""

import os
import signal
from itertools import cycle, islice
from typing import Literal

import anthropic
import openai
import pytest

from tests.e2e.agents.bigram_model import ALPHABET, ANSWER, save_bigram_model
from tests.e2e.agents.frameworks import FRAMEWORKS, KEY, MODEL
from tests.support.cluster import cluster, eventually
from tests.support.responses_api import RESPONSES, checked_events, read_event

TOKENS = 2000


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    with cluster(save_bigram_model(tmp_path_factory.mktemp("bigram")), decode=2, workers=2) as client:
        yield client


@pytest.mark.parametrize("run_tool_loop", FRAMEWORKS)
def test_a_tool_loop_of_four_turns(split, run_tool_loop):
    polled = []

    def poll_job(job: Literal["backup"]) -> str:
        """The state of a job."""
        polled.append(job)
        return "done" if len(polled) == 3 else "running"

    assert run_tool_loop(split.url, "Be patient.", "Wait for the backup.", [poll_job]) == ANSWER
    assert polled == ["backup"] * 3
    split.assert_no_fallback()


def test_any_worker_cancels_continues_and_deletes_a_response(split):
    """Each call has a new connection, which either worker may accept."""
    previous = None
    for turn in range(4):
        with split.open(RESPONSES, {"input": str(turn), "previous_response_id": previous, "stream": True}) as reply:
            first = read_event(reply)
            previous = first["response"]["id"]
            cancelled = split.post(f"{RESPONSES}/{previous}/cancel", {})
            assert (cancelled["status"], checked_events(reply, [first])[-1]["response"]) == ("cancelled", cancelled)
    path = f"{RESPONSES}/{previous}"
    items = split.call(f"{path}/input_items?order=asc")[1]["data"]
    assert [item["content"][0]["text"] for item in items[::2]] == [*"0123"]
    assert [split.call(path, method="DELETE")[0], *(split.call(path)[0] for _ in range(4))] == [200, *[404] * 4]


def responses_stream(url):
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client,
        client.responses.create(model=MODEL, input="Recite.", max_output_tokens=TOKENS, stream=True) as stream,
    ):
        for event in stream:
            if event.type == "response.output_text.delta":
                yield event.delta
        assert (event.type, event.response.usage.output_tokens) == ("response.incomplete", TOKENS)
        assert client.responses.retrieve(event.response.id).output_text == event.response.output_text


def messages_stream(url):
    with (
        anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client,
        client.messages.stream(
            model=MODEL, max_tokens=TOKENS, messages=[{"role": "user", "content": "Recite."}]
        ) as stream,
    ):
        yield from stream.text_stream
        message = stream.get_final_message()
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", TOKENS)


@pytest.mark.parametrize("open_stream", [responses_stream, messages_stream])
def test_a_stream_survives_the_death_of_its_node(split, open_stream):
    moves, deltas = split.call("/cluster")[1]["moves"], open_stream(split.url)
    text = next(deltas)
    [name] = eventually(lambda: [name for name, node in split.decodes().items() if node["sequences"]])
    os.kill(split.pids[name][0], signal.SIGKILL)
    assert text + "".join(deltas) == "".join(islice(cycle(ALPHABET), TOKENS))
    assert split.call("/cluster")[1]["moves"] == moves + 1
    split.await_successor(name)
