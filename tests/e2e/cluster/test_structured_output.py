"""Grammars through a whole cluster, in which every answer moves to another node."""

import json
import re
from contextlib import ExitStack

import jsonschema
import pytest

from tests.support import models
from tests.support.chat import CITY, write_marked_tokenizer
from tests.support.cluster import cluster, eventually

pytestmark = pytest.mark.long

HELLO = [{"role": "user", "content": "hi"}]
AMBIGUOUS = 'start: s\ns: s s | s s s | s s s s | /./ | ""'


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    """Only the tokenizer knows the token that ends a turn."""
    folder = models.save(reference, tmp_path_factory.mktemp("grammars"))
    write_marked_tokenizer(folder)
    models.change_config(folder, "tokenizer_config.json", eos_token="<eos>")
    for name in ("config.json", "generation_config.json"):
        models.change_config(folder, name, eos_token_id=models.EOS - 1)
    return folder


@pytest.fixture(scope="module")
def moving(folder):
    with cluster(folder, decode=2, faults="move_after=3", reasoning_parser="none") as client:
        yield client
        client.assert_clean()


def chat(client, messages=HELLO, **fields):
    [choice] = client.post("/v1/chat/completions", {"messages": messages, "seed": 1} | fields)["choices"]
    return choice


def test_the_tokenizers_end_token_ends_an_answer(moving):
    choice = chat(moving, json_schema={"type": "integer"}, logit_bias={models.EOS: 100}, max_tokens=20)
    assert choice["finish_reason"] == "stop" and re.fullmatch(r"-?\d", choice["message"]["content"])


@pytest.mark.long
def test_a_reasoning_budget_holds_when_the_sequence_moves(folder):
    fields = {"chat_template_kwargs": {"cue": "<think>"}, "max_tokens": 16, "logprobs": True}
    with cluster(folder, decode=2, faults="move_after=3") as client:
        for answer in ({}, {"regex": "[a-z]{40}"}):
            choice = chat(client, thinking_token_budget=7, **fields, **answer)
            assert [each["token"] for each in choice["logprobs"]["content"]].index("</think>") == 7
            assert choice["message"]["content"]
        assert client.call("/cluster")[1]["moves"] >= 2


def test_a_literal_may_spell_an_added_token(moving):
    pattern = r"<think>[a-z]{3}</think>(yes|no)<eos>\[TOOL_CALLS\]"
    assert re.fullmatch(pattern, chat(moving, regex=pattern)["message"]["content"])


def test_a_lax_tool_is_called_although_its_pattern_cannot_be_enforced(moving):
    code = {"type": "string", "pattern": "^(?!0)[0-9]{4}$", "maxLength": 4}
    parameters = CITY | {"properties": CITY["properties"] | {"code": code}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    [call] = chat(moving, tools=tools, tool_choice="required", parallel_tool_calls=False)["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


@pytest.mark.parametrize(
    "bodies",
    [
        [{"text": ["a"] * 64, "sampling_params": {"ebnf": AMBIGUOUS, "max_new_tokens": 500}}],
        [{"text": "a", "sampling_params": {"regex": "a?" * (100_000 + n)}} for n in range(64)],
    ],
    ids=["one request that is slow to follow", "many that are slow to compile"],
)
def test_another_client_is_answered_while_slow_grammars_wait(folder, bodies):
    with cluster(folder, prefill=0, max_sequences=128, kv_tokens=65536) as client:
        with ExitStack() as stack:
            for body in bodies:
                stack.enter_context(client.abandon("/generate", body))
            eventually(lambda: client.total("sequences") > 48)
            assert re.fullmatch("[a-x]+", chat(client, regex="[a-x]+", max_tokens=8)["message"]["content"])
            assert client.total("sequences") > 32
        client.assert_clean()
