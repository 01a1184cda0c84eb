"""The Responses API, with OpenAI's client and a stand-in node that says what it is told to."""

import json
import re
from typing import Literal

import openai
import pytest
from openai.types.responses import InputTokenCountResponse, ResponseItemList
from pydantic import BaseModel

from chaos.live.models import EOS
from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.router.http import bodies, sse
from tests.support.chat import CITY, TEMPLATE
from tests.support.responses_api import RESPONSES, checked_events, checked_response, read_event, streamed, text_of
from tests.support.router_harness import WORD, RouterHarness, logprob_rows
from tests.support.scripted_router import ScriptedRouter, marked_tokenizer, written

WEATHER = {"type": "function", "name": "weather", "description": "Of a city", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}
FILES = {"type": "namespace", "name": "mcp__files", "description": "Local files", "tools": [WEATHER, PATCH]}
OSLO, ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
REASONING_TEMPLATE = TEMPLATE.replace("{{ m.content }}", "({{ m.reasoning_content }}){{ m.content }}")


@pytest.fixture(scope="module")
def marked(chat_model, tmp_path_factory):
    return marked_tokenizer(chat_model, tmp_path_factory.mktemp("marked"), REASONING_TEMPLATE)


@pytest.fixture
def actor(start_router, marked):
    return start_router(ScriptedRouter(marked, tool_call_parser="qwen25"))


def client_of(router):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0).responses


def replies(actor, line, **fields):
    """The response, whole and from a stream."""
    actor.line, body = line, {"input": "hi"} | fields
    return checked_response(actor.post(RESPONSES, body)), streamed(actor, body)[-1]["response"]


def contents(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def prompt(actor, **fields):
    actor.post(RESPONSES, fields)
    return actor.tokenizer.decode(actor.node.submits[-1].prompt)


def step(router, tokens, finish=None, cached=0, aux_outputs=None):
    update = SequenceUpdate(router.node.submits[-1].room, tokens, cached, finish, None, aux_outputs)
    router.node.tell(SequenceUpdates([update]))


def test_reasoning_text_and_calls_become_items_that_can_be_sent_back(actor):
    line = f"<think>Hm, 100%.</think>\nWait é.\n{written('qwen25', OSLO, ROME)}"
    for response in replies(actor, line, tools=[WEATHER], instructions="Be kind."):
        assert contents(response) == [
            ("reasoning", "Hm, 100%."),
            ("message", "Wait é."),
            *(("function_call", json.dumps(arguments)) for _, arguments in (OSLO, ROME)),
        ]
        assert (response["status"], response["tools"], response["store"]) == ("completed", [WEATHER], True)
        ids = [item["call_id"] for item in response["output"][2:]]
        results = [{"type": "function_call_output", "call_id": each, "output": "cold"} for each in ids]
        hello, references = {"role": "user", "content": "hi"}, [{"id": item["id"]} for item in response["output"]]
        resent = prompt(actor, input=[hello, *response["output"], *results], tools=[WEATHER])
        assert resent.count("assistant:") == 2
        assert "user: ()hi;assistant: (Hm, 100%.)Wait é.[" in resent
        assert resent.endswith(f"tool{ids[0]}: ()cold;tool{ids[1]}: ()cold;assistant:")
        assert prompt(actor, input=[hello, *references, *results], tools=[WEATHER]) == resent
        assert prompt(actor, input=results, previous_response_id=response["id"], tools=[WEATHER]) == resent


def test_results_are_put_in_the_order_of_their_calls(actor):
    def turn(called, answered):
        calls = [{"type": "function_call", "call_id": each, "name": "weather", "arguments": "{}"} for each in called]
        return calls + [{"type": "function_call_output", "call_id": each, "output": "."} for each in answered]

    assert re.findall(r"tool(\w):", prompt(actor, input=turn("abc", "cab") + turn("ba", "ab"))) == [*"abcba"]


def test_a_null_in_an_item_or_a_tool_is_unset(actor):
    items = [{"role": "user", "content": "hi", "tool_calls": None}, {"type": "reasoning", "summary": None}]
    nulls = prompt(actor, input=items, tools=[FILES | {"description": None}])
    assert nulls == prompt(actor, input="hi", tools=[FILES | {"description": ""}])


def test_text_after_a_call_follows_it_even_within_one_step(start_router, marked):
    router = start_router(RouterHarness(marked, tool_call_parser="qwen25"))
    router.node.mode = "hold"
    tokens = marked.encode(f"{written('qwen25', OSLO)}Done", 2048)
    with router.sent(RESPONSES, {"input": "hi", "tools": [WEATHER], "stream": True}) as connection:
        router.node.rooms(1)
        step(router, tokens[:-12])
        reply = connection.getresponse()
        step(router, tokens[-12:])
        step(router, [EOS], "stop")
        response = checked_events(reply)[-1]["response"]
    assert contents(response) == [("function_call", '{"city": "Oslo"}'), ("message", "Done")]


@pytest.mark.parametrize("summary", [None, "auto"])
def test_reasoning_comes_back_from_whichever_field_a_client_keeps(actor, summary):
    fields = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": summary}}
    for response in replies(actor, "<think>Hm é.</think>Yes.", **fields):
        reasoning, message = response["output"]
        assert (bool(reasoning["summary"]), bool(reasoning["content"])) == (bool(summary), not summary)
        for kept in ("encrypted_content", "summary" if summary else "content"):
            assert "(Hm é.)Yes." in prompt(actor, input=[{"type": "reasoning", kept: reasoning[kept]}, message])
        assert "()Yes." in prompt(actor, input=[{"type": "reasoning", "encrypted_content": "gAAAA"}, message])
        assert (response["store"], actor.call(f"{RESPONSES}/{response['id']}")[0]) == (False, 404)


def test_custom_tools_and_namespaces_are_functions_to_the_model(actor):
    calls = ("patch", {"input": '*** "a"\n'}), ("mcp__files__weather", {"city": "Oslo"}), ("patch", {"other": 1})
    for response in replies(actor, written("qwen25", *calls), tools=[PATCH, FILES]):
        assert [(item["type"], item.get("namespace"), item["name"], text_of(item)) for item in response["output"]] == [
            ("custom_tool_call", None, "patch", '*** "a"\n'),
            ("function_call", "mcp__files", "weather", '{"city": "Oslo"}'),
            ("custom_tool_call", None, "patch", '{"other": 1}'),
        ]
    result = {"type": "custom_tool_call_output", "call_id": response["output"][0]["call_id"], "output": "applied"}
    declared = {"type": "additional_tools", "role": "developer", "tools": [FILES]}
    text = prompt(actor, input=[declared, result], previous_response_id=response["id"], tools=[PATCH])
    assert (text.count("start: A"), text.count("Local files"), text.count('"mcp__files__weather"')) == (2, 1, 2)
    assert json.dumps({"name": "patch", "arguments": calls[0][1]}) in text


def test_a_client_s_tool_search_loads_tools(actor):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    for response in replies(actor, written("qwen25", ("tool_search", {"city": "Oslo"})), tools=[search]):
        [call] = response["output"]
        assert (call["type"], call["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    tools = [FILES | {"tools": [WEATHER | {"defer_loading": True}]}]
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": tools}
    fields = {"previous_response_id": response["id"], "input": [found, found], "tools": [search]}
    for response in replies(actor, written("qwen25", ("mcp__files__weather", {"city": "Oslo"})), **fields):
        assert [(item["namespace"], item["name"]) for item in response["output"]] == [("mcp__files", "weather")]
    text = prompt(actor, **fields)
    assert (text.count("Local files"), text.count("Added to your tools: mcp__files")) == (1, 2)
    ResponseItemList.model_validate(actor.call(f"{RESPONSES}/{response['id']}/input_items")[1], strict=True)


def test_tool_choice_and_a_custom_tool_s_regex_are_enforced(actor):
    digits = {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d+|x"}}
    lines = [written("qwen25", call) for call in (OSLO, ("pin", {"input": "12"}), ("pin", {"input": "1x"}))] + ["No."]
    only_weather = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    for choice, allowed in (
        ("auto", [0, 1, 3]),
        ("required", [0, 1]),
        ({"type": "custom", "name": "pin"}, [1]),
        (only_weather, [0]),
    ):
        body = {"input": "hi", "tools": [WEATHER, digits], "tool_choice": choice}
        assert checked_response(actor.post(RESPONSES, body))["tool_choice"] == choice
        assert actor.allowed_by_last(lines) == [lines[at] for at in allowed]


def test_the_sdk_s_helpers_parse_structured_output_and_calls(actor):
    class Place(BaseModel):
        city: Literal["Oslo"]

    client, actor.line = client_of(actor), '{"city": "Oslo"}'
    assert client.parse(model="tiny", input="hi", text_format=Place).output_parsed == Place(city="Oslo")
    assert actor.allowed_by_last([actor.line, '{"city": "Rome"}']) == [actor.line]
    actor.line = "<think>Hm.</think>" + written("qwen25", ("Place", {"city": "Oslo"}))
    with client.stream(model="tiny", input="hi", tools=[openai.pydantic_function_tool(Place)]) as stream:
        assert stream.get_final_response().output[1].parsed_arguments == Place(city="Oslo")


def test_instructions_verbosity_and_developer_messages_reach_the_prompt(actor):
    said = [("system", "S"), ("user", "U"), ("assistant", "A"), ("developer", "D"), ("user", "V")]
    messages = [{"role": role, "content": [{"type": "input_text", "text": text}]} for role, text in said]
    assert prompt(actor, input=messages, instructions="I", text={"verbosity": "low"}) == (
        "system: ()I\n\nKeep your answers brief.\n\nS;user: ()U;assistant: ()A;system: ()D;user: ()V;assistant:"
    )


def test_a_later_developer_message_joins_the_user_s_turn_if_the_template_refuses_it(start_router, chat_model, tmp_path):
    check = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('not first') }}{% endfor %}"
    actor = start_router(ScriptedRouter(marked_tokenizer(chat_model, tmp_path, check + TEMPLATE)))
    said = [("developer", "S"), ("user", "U"), ("assistant", "A"), ("developer", "D"), ("user", "V")]
    messages = [{"role": role, "content": text} for role, text in said]
    assert prompt(actor, input=messages) == "system: S;user: U;assistant: A;user: D\nV;assistant:"


def test_the_reasoning_of_earlier_turns_can_be_left_out(actor):
    turn = [{"role": "user", "content": "U"}, {"type": "reasoning", "content": [{"type": "text", "text": "Hm"}]}]
    for context, count in (("all_turns", 2), ("current_turn", 1)):
        assert prompt(actor, input=turn * 2, reasoning={"context": context}).count("(Hm)") == count
    assert "(Hm\n\nHm)" in prompt(actor, input=[*turn, turn[1]])


def test_an_effort_is_applied_where_the_template_has_a_switch_and_is_otherwise_not_claimed(actor, router):
    actor.post(RESPONSES, {"input": "hi"})
    default = actor.node.submits[-1].prompt
    assert actor.post(RESPONSES, {"input": "hi", "reasoning": {"effort": "none"}})["reasoning"]["effort"] == "none"
    assert actor.node.submits[-1].prompt == default + actor.tokenizer.encode("<think></think>", 9)
    assert router.post(RESPONSES, {"input": "hi", "reasoning": {"effort": "high"}})["reasoning"]["effort"] is None


def test_an_effort_that_the_template_lacks_becomes_the_nearest_that_it_has(start_router, chat_model, tmp_path):
    check = "{{ raise_exception('no') if reasoning_effort | default('high') != 'high' }}{{ reasoning_effort }}"
    tokenizer = marked_tokenizer(chat_model, tmp_path, check + TEMPLATE.replace("enable_thinking is false", "false"))
    actor, lines = start_router(ScriptedRouter(tokenizer, reasoning_parser="qwen3")), ["Hi", "<think>a</think>Hi"]
    assert actor.post(RESPONSES, {"input": "hi", "reasoning": {"effort": "low"}})["reasoning"]["effort"] == "high"
    assert tokenizer.decode(actor.node.submits[-1].prompt).startswith("highuser")
    assert actor.post(RESPONSES, {"input": "hi", "reasoning": {"effort": "none"}})["reasoning"]["effort"] == "none"
    assert actor.allowed_by_last(lines) == lines[:1]


def test_a_configuration_update_changes_the_effort_for_later_responses_too(actor):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    first = actor.post(RESPONSES, {"input": [update, {"role": "user", "content": "hi"}]})
    assert prompt(actor, input="a", previous_response_id=first["id"]).endswith("<think></think>")
    ResponseItemList.model_validate(actor.call(f"{RESPONSES}/{first['id']}/input_items")[1], strict=True)


def test_the_shapes_that_only_codex_sends(actor):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Look."}]
    task = {"type": "agent_message", "id": "amsg_1", "author": "/root", "recipient": "/root/a", "content": parts}
    own = {"type": "namespace", "name": "functions", "description": "", "tools": [WEATHER]}
    fields = {"input": [{"type": "additional_tools", "role": "developer", "tools": [own]}, task], "store": False}
    fields |= {"client_metadata": {"turn_id": "a"}, "reasoning": {"effort": "xhigh", "context": "all_turns"}}
    for response in replies(actor, written("qwen25", OSLO), **fields):
        assert [(item["namespace"], item["name"]) for item in response["output"]] == [("functions", "weather")]
    assert prompt(actor, **fields).endswith("user: ()Task:\nLook.;assistant:")


def test_the_model_that_agents_ask_for_by_default_stands_for_the_served_one(router):
    assert router.post(RESPONSES, {"input": "hi", "model": "gpt-5.6-luna"})["model"] == "tiny"
    assert router.call(RESPONSES, {"input": "hi", "model": "gpt-oss-20b"})[0] == 404


def test_the_tokens_of_an_input_are_counted_with_its_history_and_even_beyond_the_context(actor):
    client = client_of(actor)
    fields = {"input": "b", "tools": [WEATHER], "previous_response_id": client.create(input="a").id}
    assert client.input_tokens.count(**fields).input_tokens == client.create(**fields).usage.input_tokens
    counted = actor.post(f"{RESPONSES}/input_tokens", {"input": "a b " * 3000})
    assert InputTokenCountResponse.model_validate(counted, strict=True).input_tokens > 2048
    cut = {"input": "a b " * 3000, "truncate_prompt_tokens": -1, "max_output_tokens": 48}
    assert actor.post(f"{RESPONSES}/input_tokens", cut)["input_tokens"] == 2000


def test_the_references_of_a_conversation_take_one_read(actor, monkeypatch):
    whole, references = [], []
    for turn in range(5):
        actor.line, asked = f"<think>Hm {turn}.</think>Yes {turn}.", {"role": "user", "content": str(turn)}
        output = actor.post(RESPONSES, {"input": [*references, asked]})["output"]
        whole += [asked, *output]
        references += [asked, *({"type": "item_reference", "id": item["id"]} for item in output)]
    [_, unrelated] = actor.post(RESPONSES, {"input": "hi"})["output"]
    monkeypatch.setattr("kvrelay.router.openai.responses.routes.MAX_REFERENCED_RESPONSES", 1)
    assert prompt(actor, input=references) == prompt(actor, input=whole)
    references.insert(0, {"id": unrelated["id"]})
    assert actor.call(RESPONSES, {"input": references})[0] == 400
    monkeypatch.undo()
    assert prompt(actor, input=references) == prompt(actor, input=[unrelated, *whole])


def test_a_chat_s_other_fields_apply(actor):
    for response in replies(actor, "one two three", stop=[" thr"], temperature=0.5, top_k=3, stream_interval=2):
        assert (contents(response), response["temperature"]) == ([("message", "one two")], 0.5)
        assert actor.node.submits[-1].sampling.top_k == 3
    assert [contents(each) for each in replies(actor, "")] == [[("message", "")]] * 2


@pytest.mark.parametrize(("name", "limit"), [("max_output_tokens", 0), ("max_output_tokens", 2), ("max_new_tokens", 1)])
def test_the_token_limit_makes_a_response_incomplete(router, name, limit):
    body = {"input": "hi", name: limit}
    last = streamed(router, body)[-1]
    assert last["type"] == "response.incomplete"
    for response in (checked_response(router.post(RESPONSES, body)), last["response"]):
        assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        assert [item["status"] for item in response["output"]] == ["incomplete"] * bool(limit)
        assert response["usage"]["output_tokens"] == response["max_output_tokens"] == limit


@pytest.mark.parametrize("stream", [False, True])
def test_usage_and_the_logprobs_of_only_the_message_s_tokens(start_router, marked, stream):
    router = start_router(RouterHarness(marked, tool_call_parser="qwen25"))
    router.node.mode = "hold"
    lines = "<think>think so</think>", "think é", written("qwen25", OSLO)
    reasoning, text, call = (marked.encode(line, 99) for line in lines)
    tokens, body = reasoning + text + call, {"input": "hi", "tools": [WEATHER], "top_logprobs": 2, "stream": stream}
    with router.sent(RESPONSES, body) as connection:
        router.node.rooms(1)
        submit = router.node.submits[-1]
        for at, token in enumerate(tokens):
            rows = AuxOutputs(logprob_rows(submit.options.outputs, [at]))
            step(router, [token], "stop" if at == len(tokens) - 1 else None, 3, rows)
        reply = connection.getresponse()
        response = checked_events(reply)[-1]["response"] if stream else checked_response(json.load(reply))
    logprobs = response["output"][1]["content"][0]["logprobs"]
    assert [-each["logprob"] for each in logprobs] == [*range(len(reasoning), len(reasoning + text))]
    assert {len(each["top_logprobs"]) for each in logprobs} == {2}
    usage = response["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(reasoning) - 2
    assert (usage["input_tokens"], usage["output_tokens"]) == (len(submit.prompt), len(tokens))
    assert (usage["total_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (len(submit.prompt + tokens), 3)


def test_a_stream_begins_with_a_ping_and_can_fail_later(router, monkeypatch):
    monkeypatch.setattr(sse, "PING_SECONDS", 0.01)
    router.node.mode = "hold"
    with router.sent(RESPONSES, {"input": "hi", "stream": True}) as connection:
        first = read_event(reply := connection.getresponse())
        step(router, [WORD])
        router.node.tell(Refused(router.node.rooms(1)[0], "`response_format` is broken", 400))
        error, failed = checked_events(reply, [first])[-2:]
    assert (error["message"], error["error"]["param"]) == ("`text.format` is broken", "text.format")
    assert (failed["response"]["status"], failed["response"]["output"][0]["status"]) == ("failed", "incomplete")
    assert (failed["response"]["store"], router.call(f"{RESPONSES}/{first['response']['id']}")[0]) == (False, 404)


def test_cancel_ends_a_stream_and_keeps_its_output(router):
    router.node.mode = "hold"
    with router.sent(RESPONSES, {"input": "hi", "stream": True}) as connection:
        router.node.rooms(1)
        step(router, [WORD])
        first = read_event(reply := connection.getresponse())
        cancelled = checked_response(router.post(f"{RESPONSES}/{first['response']['id']}/cancel", {}))
        assert checked_events(reply, [first])[-1]["response"] == cancelled
    assert (cancelled["status"], cancelled["usage"]["output_tokens"]) == ("cancelled", 1)
    assert router.node.aborted == router.node.rooms(1)


def test_a_stored_response_is_read_listed_and_deleted(actor):
    client, actor.headers["X-Request-Id"] = client_of(actor), "chosen"
    first, _ = replies(actor, f"<think>Hm.</think>So.{written('qwen25', OSLO)}", tools=[WEATHER], instructions="Old")
    parts = [{"type": "input_text", "text": "cold"}]
    result = {"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": parts}
    _, second = replies(actor, "Ok.", previous_response_id=first["id"], input=[result], metadata={"a": "b"})
    assert "chosen" not in first["id"]
    path = f"{RESPONSES}/{second['id']}"
    assert actor.call(path) == (200, second)
    assert client.cancel(second["id"]).status == "completed"

    listed = ResponseItemList.model_validate(actor.call(f"{path}/input_items?order=asc")[1], strict=True).data
    assert [item.type for item in listed] == ["message", "reasoning", "message", "function_call", result["type"]]
    assert [item.id for item in client.input_items.list(second["id"], limit=2)] == [item.id for item in listed[::-1]]
    assert [actor.call(f"{path}/input_items?{query}")[0] for query in ("limit=0", "after=a", "order=a")] == [400] * 3
    assert actor.call(f"{path}?stream=true")[0] == 400

    client.delete(first["id"])
    text = prompt(actor, input="More", previous_response_id=second["id"])
    assert text.startswith("user: ()hi;") and text.endswith("cold;assistant: ()Ok.;user: ()More;assistant:")
    for call in (client.retrieve, client.delete, client.input_items.list):
        with pytest.raises(openai.NotFoundError):
            call(first["id"])
    for param, fields in (
        ("previous_response_id", {"previous_response_id": first["id"], "input": "a"}),
        ("input[0].id", {"input": [{"type": "item_reference", "id": first["output"][0]["id"]}]}),
        ("input[0].id", {"input": [{"id": second["output"][0]["id"] + "1"}]}),
    ):
        status, reply = actor.call(RESPONSES, fields)
        assert (status, reply["error"]["param"]) == (404, param)


def test_only_routers_with_the_same_api_key_share_a_response(start_router, monkeypatch):
    owner, same, other, keyless = routers = [start_router(api_key=key) for key in ("a", "a", "b", None)]
    for router, key in zip(routers, "aaba", strict=True):
        router.headers["Authorization"] = f"Bearer {key}"
        if router is not owner:
            router.node.join(owner.node)
    monkeypatch.setattr("kvrelay.router.openai.responses.routes.CANCEL_SECONDS", 0.05)
    owner.node.mode = "hold"
    with owner.sent(RESPONSES, {"input": "hi", "stream": True}) as connection:
        owner.node.rooms(1)
        step(owner, [WORD])
        first = read_event(reply := connection.getresponse())
        path = f"{RESPONSES}/{first['response']['id']}"
        assert [router.call(f"{path}/cancel", {})[0] for router in (other, keyless)] == [404, 404]
        assert not owner.node.aborted
        same.call(f"{path}/cancel", {})
        response = checked_events(reply, [first])[-1]["response"]
    assert response["status"] == "cancelled"
    for router, status in ((other, 404), (keyless, 404), (same, 200)):
        assert [
            router.call(path)[0],
            router.call(f"{path}/input_items")[0],
            router.call(RESPONSES, {"input": "a", "previous_response_id": response["id"]})[0],
            router.call(RESPONSES, {"input": [{"id": response["output"][0]["id"]}]})[0],
            router.call(path, method="DELETE")[0],
        ] == [status] * 5


def test_an_operator_can_turn_storing_off(start_router):
    router = start_router(store_responses_seconds=0)
    events = streamed(router, {"input": "hi"})
    assert [events[at]["response"]["store"] for at in (0, -1)] == [False, False]
    assert router.call(f"{RESPONSES}/{events[0]['response']['id']}")[0] == 404


def test_stored_items_count_against_the_limits_of_a_body(router, monkeypatch):
    large = [{"type": "reasoning", "encrypted_content": "a" * 2**17}, {"role": "user", "content": "a"}]
    body = {"input": "a", "previous_response_id": router.post(RESPONSES, {"input": large})["id"]}
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 2**17)
    assert router.call(RESPONSES, body)[0] == 429
    monkeypatch.undo()
    monkeypatch.setattr("kvrelay.router.openai.responses.request.MAX_BODY_BYTES", 2**17)
    for fields in (body, {"input": [{"type": "reasoning"}] * 8193}, {"input": large[1:] * 4097}):
        status, reply = router.call(RESPONSES, fields)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "`input` makes" in reply["error"]["message"]


def test_references_to_small_items_add_up_in_the_budget_for_bodies(router, monkeypatch):
    small = [{"type": "reasoning", "id": "rs", "encrypted_content": "a" * 2**15}, {"role": "user", "content": "a"}]
    outputs = [{"id": router.post(RESPONSES, {"input": small})["output"][0]["id"]}]
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 2**17)
    for copies, status in (1, 200), (5, 429):
        body = {"input": [{"id": "rs"}] * copies + outputs}
        assert router.call(f"{RESPONSES}/input_tokens", body)[0] == status


def user_says(part):
    return {"input": [{"role": "user", "content": [part]}]}


REFUSED = [
    *(({"tools": [WEATHER, {"type": kind}]}, f"`tools[1].type` is '{kind}'") for kind in ("web_search", "mcp")),
    ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "`tools[0].function`"),
    ({"tools": [FILES | {"tools": [FILES]}]}, "`tools[0].tools[0].type`"),
    ({"tools": [{"type": "tool_search", "execution": "server"}]}, "execution"),
    ({"tools": [WEATHER | {"defer_loading": True}]}, "`tools[0].defer_loading`"),
    ({"tools": [WEATHER, WEATHER]}, "`tools[1].name`"),
    ({"tools": [WEATHER | {"name": f"f{at}"} for at in range(513)]}, "`tools[512]`"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "`tool_choice`"),
    ({"tool_choice": {"type": "file_search"}}, "`tool_choice.type`"),
    ({"background": True}, "`background`"),
    ({"conversation": "conv_1"}, "`conversation`"),
    ({"truncation": "auto"}, "`truncation`"),
    ({"moderation": {"model": "a"}}, "`moderation`"),
    ({"input": [{"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": {}}]}, "`tools`"),
    ({"n": 2}, "`n`"),
    ({"echo": True}, "`echo`"),
    ({"input": [{"type": "function_call", "call_id": "a", "name": "a" * 257, "arguments": ""}]}, "$.name"),
    ({"previous_input_messages": [{}]}, "`previous_input_messages`"),
    ({"reasoning": {"enabled": False}}, "`reasoning.enabled`"),
    ({"max_output_tokens": 1, "n_predict": 2}, "`n_predict` and `max_output_tokens`"),
    ({"tools": [{"type": "function", "name": "a", "input_schema": CITY}]}, "`tools[0].input_schema`"),
    ({"input": [{"role": "assistant", "content": "a", "tool_calls": [{}]}]}, "`input[0].tool_calls`"),
    ({"typical_p": 0.5}, "`typical_p`"),
    ({"temperature": -1}, "temperature"),
    ({"messages": []}, "`messages`"),
    ({"reasoning": {"mode": "pro"}}, "`reasoning.mode`"),
    ({"include": ["other"]}, "include[0]"),
    ({"max_output_tokens": -1}, "max_output_tokens"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format"),
    ({"text": {"format": {"type": "json_schema", "schema": {"const": 2**60}}}}, "`text.format`"),
    ({"input": []}, "`input`"),
    ({"input": [1]}, "input[0]"),
    ({"input": [{"type": "web_search_call"}]}, "`input[0].type`"),
    ({"input": [{"role": "tool", "content": "a"}]}, "`input[0]`"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": "b"}]}, "`input[0].call_id`"),
    (user_says({"type": "input_file", "file_data": "a"}), "input_file"),
    (user_says({"type": "input_image", "file_id": "a"}), "file_id"),
    (user_says({"type": "input_image", "image_url": "data:,"}), "`input[0].content[0].image_url`"),
]


def test_bad_input_is_refused_by_the_name_that_the_client_wrote(actor):
    for fields, name in REFUSED:
        status, reply = actor.call(RESPONSES, {"input": "hi"} | fields)
        assert status == 400 and name in reply["error"]["message"], (fields, reply)
    status, reply = actor.call(RESPONSES, {"input": "a b " * 3000})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    status, reply = actor.call(f"{RESPONSES}/compact", {"input": "hi"})
    assert status == 400 and "compact is not supported" in reply["error"]["message"]
    assert not actor.node.submits
