"""Structured output and tools across the hand-off, with OpenAI's client and a model that writes noise."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from tests.support import models
from tests.support.chat import CITY, TOOLS, write_marked_tokenizer
from tests.support.cluster import cluster

HELLO = [{"role": "user", "content": "hi"}]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=30)
    notes: list[pydantic.constr(max_length=5)] = pydantic.Field(max_length=2)


@pytest.fixture(scope="module")
def talker(reference, tmp_path_factory):
    folder = models.save(reference, tmp_path_factory.mktemp("talker"))
    words = write_marked_tokenizer(folder)
    with cluster(folder, reasoning_parser="none") as client:
        client.words = words
        client.chat = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0).chat.completions
        yield client
        client.assert_clean()
        client.assert_no_fallback()


def both_ways(talker, **fields):
    fields = {"model": "default", "messages": HELLO, "seed": 1, "max_completion_tokens": 200} | fields
    with talker.chat.stream(**fields) as stream:
        return talker.chat.parse(**fields).choices, stream.get_final_completion().choices


def test_a_schema_holds_from_the_first_token(talker):
    body = {"text": "hi", "sampling_params": {"json_schema": json.dumps(CITY)}}
    short, long = (
        talker.post("/generate", body | {"sampling_params": body["sampling_params"] | {"max_new_tokens": tokens}})
        for tokens in (1, 200)
    )
    assert (short["text"], short["meta_info"]["finish_reason"]["type"]) == ("{", "length")
    jsonschema.validate(json.loads(long["text"]), CITY)


def test_the_client_parses_each_choice_into_its_model(talker):
    whole, streamed = ([each.message.parsed for each in way] for way in both_ways(talker, response_format=Trip, n=3))
    assert whole == streamed
    assert len({trip.model_dump_json() for trip in whole}) == 3


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_a_forced_call_fits_its_schema(talker, choice):
    fields = {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": choice, "parallel_tool_calls": False}
    [whole], [streamed] = both_ways(talker, **fields)
    assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == ("tool_calls", "tool_calls", None)
    [first], [second] = whole.message.tool_calls, streamed.message.tool_calls
    assert isinstance(first.function.parsed_arguments, Trip)
    assert first.function.parsed_arguments == second.function.parsed_arguments


def test_what_a_node_cannot_enforce_is_a_400_that_names_the_field(talker):
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [*TOOLS, {"type": "function", "function": {"name": "f", "parameters": unique, "strict": True}}]
    for name, value in {"json_schema": unique, "regex": "(", "ebnf": "start: a", "tools": tools}.items():
        with pytest.raises(openai.BadRequestError, match=f"`{name}`"):
            extra = {name: value, "tool_choice": "required" if name == "tools" else None}
            talker.chat.create(model="default", messages=HELLO, extra_body=extra)


def test_logprobs_and_the_hidden_state_are_those_of_transformers(talker, reference):
    fields = {
        "logprobs": True,
        "top_logprobs": 2,
        "n": 2,
        "extra_body": {"regex": "[a-c]{4}", "return_hidden_states": True},
    }
    whole, streamed = both_ways(talker, **fields)
    prompt = talker.words.encode("user: hi;assistant:").ids
    for one, other in zip(whole, streamed, strict=True):
        tokens = [*map(talker.words.token_to_id, one.message.content), models.EOS]
        with torch.inference_mode():
            result = reference(torch.tensor([prompt + tokens[:-1]]), output_hidden_states=True)
        expected = result.logits[0, -5:].log_softmax(-1)[range(5), tokens].tolist()
        for choice in (one, other):
            assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected, abs=1e-3)
            assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
        for state in (one.hidden_states, other.message.hidden_states):
            assert state == pytest.approx(result.hidden_states[-1][0, -1].tolist(), abs=1e-3)


@pytest.mark.long
def test_the_default_model_whose_template_has_no_tools_calls_one_and_reads_its_result():
    with cluster(models.SMOLLM) as client:
        chat = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0).chat.completions
        asked = [{"role": "user", "content": "What is the weather in Oslo?"}]
        fields = {"model": "default", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
        [choice] = chat.create(messages=asked, tool_choice="required", **fields).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})
        result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}
        assert "snow" in chat.create(messages=[*asked, choice.message, result], **fields).choices[0].message.content
