"""The Messages API, with Anthropic's client and a stand-in node that says what it is told to."""

import json
import logging

import anthropic
import pydantic
import pytest

from chaos.live.models import EOS
from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from tests.support.anthropic_api import (
    COUNT_TOKENS,
    MESSAGES,
    checked_error,
    checked_events,
    checked_message,
    read_event,
)
from tests.support.chat import CITY, TEMPLATE
from tests.support.router_harness import WORD, reply_on, request_head, scrape
from tests.support.scripted_router import HELLO, ScriptedRouter, marked_tokenizer, written

BODY = {"model": "tiny", "max_tokens": 1000, "messages": HELLO}
WEATHER, TIME = {"name": "weather", "input_schema": CITY}, {"name": "time", "input_schema": {"type": "object"}}
ADAPTIVE = {"type": "adaptive"}
CALLS = written("qwen25", ("weather", {"city": "Oslo"}), ("time", {}))
# It shows the reasoning of earlier replies, and the effort.
THINKER = "{{ reasoning_effort }}" + TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")


def text(words):
    return {"type": "text", "text": words}


def turn(role, *content, **fields):
    return {"role": role, "content": [text(each) if isinstance(each, str) else each for each in content], **fields}


def use(call_id, name="time"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


class MessagesRouter(ScriptedRouter):
    def __init__(self, tokenizer, **flags):
        super().__init__(tokenizer, tool_call_parser="qwen25", **flags)

    def client(self, **options):
        http = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, max_retries=0, http_client=http, **{"api_key": "none"} | options)

    def prompt(self, messages=HELLO, **fields):
        self.post(MESSAGES, BODY | {"messages": messages} | fields)
        return self.tokenizer.decode(self.node.submits[-1].prompt)

    def refusal(self, **fields):
        status, reply = self.call(MESSAGES, BODY | fields)
        assert (status, checked_error(reply)["type"]) == (400, "invalid_request_error")
        return reply["error"]["message"]

    def reply(self, line, **fields):
        """The whole message. The stream must be well-formed, and the SDK must put the same message together from it."""
        self.line, body = line, BODY | fields
        whole = checked_message(self.post(MESSAGES, body))
        with self.open(MESSAGES, body | {"stream": True}) as stream:
            checked_events(stream)
        with self.client() as client, client.messages.stream(**body) as stream:
            streamed = stream.get_final_message().model_dump(exclude_none=True)
        for name in ("stop_reason", "stop_sequence", "usage"):
            assert streamed.get(name) == whole[name]
        assert [each | {"id": 0} for each in streamed["content"]] == [each | {"id": 0} for each in whole["content"]]
        return whole

    def step(self, tokens, finish=None, cached=0):
        self.node.tell(SequenceUpdates([SequenceUpdate(self.node.submits[-1].room, tokens, cached, finish)]))


@pytest.fixture(scope="module")
def tokenizer_with(chat_model, tmp_path_factory):
    made = {}

    def tokenizer(template):
        if template not in made:
            made[template] = marked_tokenizer(chat_model, tmp_path_factory.mktemp("marked"), template)
        return made[template]

    return tokenizer


@pytest.fixture
def stage(start_router, tokenizer_with):
    return lambda template=THINKER, **flags: start_router(MessagesRouter(tokenizer_with(template), **flags))


@pytest.fixture
def router(stage):
    return stage()


@pytest.fixture
def held(router):
    """A router whose node says nothing by itself."""
    del router.node.send
    return router


@pytest.mark.parametrize(
    ("line", "fields", "content", "stop"),
    [
        ('Hi "é語"\n\n!', {}, [text('Hi "é語"\n\n!')], ("end_turn", None)),
        ("", {}, [], ("end_turn", None)),
        ("one two three", {"stop_sequences": ["x", " two"]}, [text("one")], ("stop_sequence", " two")),
    ],
)
def test_text_and_why_it_ends(router, line, fields, content, stop):
    message = router.reply(line, **fields)
    assert (message["content"], (message["stop_reason"], message["stop_sequence"])) == (content, stop)


def test_a_limit_of_zero_only_has_the_prompt_computed(held):
    held.node.mode = "answer"
    message = held.reply("", max_tokens=0)
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert held.node.submits[-1].sampling.max_new_tokens == 1


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_text_and_calls_come_out_and_go_back_in(router, display):
    fields = {"tools": [WEATHER, TIME], "thinking": ADAPTIVE | {"display": display}}
    message = router.reply(f"<think>Hm, é.</think>Wait.\n{CALLS}", **fields)
    thought, said, weather, time = message["content"]
    assert (thought["thinking"], said) == ("Hm, é." * (display == "summarized"), text("Wait."))
    assert [(each["name"], each["input"]) for each in (weather, time)] == [
        ("weather", {"city": "Oslo"}),
        ("time", {}),
    ]
    assert message["stop_reason"] == "tool_use"
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] == len(router.tokenizer.encode("Hm, é.", 99))

    foreign = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "", "signature": "Eé"}]
    results = result(time["id"], [text("noon")]), result(weather["id"], "no such city", is_error=True)
    prompt = router.prompt(
        [*HELLO, turn("assistant", *foreign, *message["content"]), turn("user", "Go on", *results)], **fields
    )
    assert "assistant: Hm, é.Wait.[{" in prompt
    assert '"arguments": {"city": "Oslo"}' in prompt
    assert prompt.endswith(f"tool{weather['id']}: Error:\nno such city;tool{time['id']}: noon;user: Go on;assistant:")


def test_arguments_that_are_cut_short_are_still_an_object(router):
    router.line = CALLS.partition("lo")[0]
    [call] = checked_message(router.post(MESSAGES, BODY | {"tools": [WEATHER]}))["content"]
    assert call["input"] == {"INVALID_JSON": '{"city": "Os'}


def test_the_sdks_tool_runner_and_parser(router):
    class City(pydantic.BaseModel):
        city: str

    @anthropic.beta_tool
    def weather(city: str) -> str:
        router.line = '{"city": "Oslo"}'
        return f"Rain in {city}"

    with router.client() as client:
        for stream in (False, True):
            router.line = written("qwen25", ("weather", {"city": "Oslo"}))
            last = client.beta.messages.tool_runner(tools=[weather], stream=stream, **BODY).until_done()
            assert last.stop_reason == "end_turn"
            assert "Rain in Oslo" in router.tokenizer.decode(router.node.submits[-1].prompt)
        for messages in (client.messages, client.beta.messages):
            assert messages.parse(output_format=City, **BODY).parsed_output == City(city="Oslo")


def test_tool_choice_and_the_output_format_are_enforced(router):
    weather, time, answer = (
        written("qwen25", ("weather", {"city": "Oslo"})),
        written("qwen25", ("time", {})),
        '{"city": "Oslo"}',
    )
    lines, tools = [weather, time, CALLS, answer, "Hi"], [WEATHER, TIME]
    for choice, allowed in [
        ({"type": "any"}, [weather, time, CALLS]),
        ({"type": "any", "disable_parallel_tool_use": True}, [weather, time]),
        ({"type": "tool", "name": "time"}, [time]),
    ]:
        assert router.allowed(lines, tools=tools, tool_choice=choice) == allowed
    as_city = {"type": "json_schema", "schema": CITY}
    assert router.allowed(lines, output_config={"format": as_city}) == [answer]
    assert router.allowed(lines, output_format=as_city) == [answer]
    assert router.allowed([weather, weather.replace("Oslo", "Rome")], tools=[WEATHER | {"strict": True}]) == [weather]
    assert router.reply(time, tools=tools, tool_choice={"type": "none"})["stop_reason"] == "end_turn"


def test_thinking_and_effort_reach_a_template_that_has_them_and_are_harmless_otherwise(stage):
    thinker, plain = stage(), stage(TEMPLATE.replace("<think></think>", ""))
    low, later = {"effort": "low"}, turn("system", output_config={"effort": "max"})
    for fields, prompt in [
        ({}, "noneuser: hi;assistant:<think></think>"),
        ({"thinking": {"type": "disabled"}, "output_config": low}, "noneuser: hi;assistant:<think></think>"),
        ({"thinking": ADAPTIVE}, "user: hi;assistant:"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "user: hi;assistant:"),
        ({"output_config": low}, "lowuser: hi;assistant:"),
        ({"output_config": low, "messages": [*HELLO, later]}, "maxuser: hi;assistant:"),
    ]:
        assert (thinker.prompt(**fields), plain.prompt(**fields)) == (prompt, "user: hi;assistant:")


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(stage):
    router = stage("{{ raise_exception('no') if reasoning_effort in ['medium', 'xhigh', 'max'] }}" + THINKER)
    prompts = [router.prompt(output_config={"effort": effort}) for effort in ("low", "medium", "max")]
    assert [prompt.partition("user")[0] for prompt in prompts] == ["low", "high", "high"]


def test_a_budget_limits_thinking_and_a_model_without_a_switch_can_still_be_turned_off(stage):
    router = stage(TEMPLATE.replace("enable_thinking is false", "false"), reasoning_parser="qwen3")
    lines = ["Hi", "<think>a</think>Hi", f"<think>{'é' * 20}</think>Hi"]
    assert router.allowed(lines, thinking={"type": "enabled", "budget_tokens": 8}) == lines[:2]
    assert router.allowed(lines, thinking={"type": "disabled"}) == lines[:1]
    assert [block["type"] for block in router.reply(lines[2])["content"]] == ["thinking", "text"]


def test_text_after_a_call_has_a_block_of_its_own(router):
    content = router.reply(f"Before.{CALLS}After.", tools=[WEATHER, TIME])["content"]
    assert [block.get("name") or block["text"].strip() for block in content] == ["Before.", "weather", "time", "After."]


def test_turns_documents_and_a_prefill_become_the_prompt(router):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "source": "S", "title": "U", "content": [text("F")]}
    messages = [turn("user", document), turn("user", found, "Q"), {"role": "assistant", "content": "It is"}]
    assert router.prompt(messages, system=[text("A"), text("B")], thinking=ADAPTIVE) == (
        "system: A\n\nB;user: <document>\nTitle: T\nD\n</document>\n"
        "<search_result>\nTitle: U\nSource: S\nF\n</search_result>\nQ;assistant: It is"
    )
    assert router.prompt([*HELLO, turn("assistant")]) == router.prompt()
    router.prompt([turn("user", "<eos>")], system="<eos>", tools=[TIME | {"description": "<eos>"}])
    assert EOS not in router.node.submits[-1].prompt


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "system: A;user: 1;system: B;assistant: 2;user: 3;system: D;assistant:"),
        (
            "{{ raise_exception('no') if messages[1:] | selectattr('role', 'eq', 'system') | list }}",
            "system: A;user: 1\n\nB;assistant: 2;user: 3\n\nD;assistant:",
        ),
        (
            "{% set messages = messages | selectattr('role', 'eq', 'system') | list"
            " + messages | rejectattr('role', 'eq', 'system') | list %}",
            "system: A;user: 1\n\nB;assistant: 2;user: 3\n\nD;assistant:",
        ),
    ],
)
def test_a_later_system_message_stays_in_its_place(stage, rule, expected):
    passing = {"clear_at": "next_user_message"}
    messages = [turn("user", "1"), turn("system", "B"), turn("system", "C", **passing), turn("assistant", "2")]
    messages += [turn("user", "3"), turn("system", "D", **passing)]
    assert stage(rule + TEMPLATE).prompt(messages, system="A", thinking=ADAPTIVE) == expected


def test_a_conversation_loads_adds_and_removes_tools(router):
    def offered(*messages):
        prompt = router.prompt([*HELLO, *messages], tools=[TIME, WEATHER | {"defer_loading": True}], thinking=ADAPTIVE)
        return [tool["function"]["name"] for tool in json.loads(prompt.partition("\n")[0])]

    def change(kind, **tool):
        return turn("system", {"type": f"tool_{kind}", "tool": tool})

    found = result("a", [{"type": "tool_reference", "tool_name": "weather"}])
    added = change("addition", type="tool_definition", definition=TIME | {"name": "new"})
    assert offered() == ["time"]
    assert offered(turn("assistant", use("a")), turn("user", found)) == ["time", "weather"]
    assert offered(change("addition", type="tool_reference", name="weather")) == ["time", "weather"]
    assert offered(added, change("removal", type="tool_reference", name="time")) == ["new"]


def test_what_claude_code_sends_is_served_with_a_prompt_that_can_be_cached(router):
    def prompt(build):
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "model": "claude-opus-5-6",
            "max_tokens": 128_000,
            "system": [text(f"x-anthropic-billing-header: cc_version=2.1.{build};"), text("Be brief") | cached],
            "messages": [turn("user", "hi"), turn("system", text("Linux") | cached, output_config={"effort": "low"})],
            "metadata": {"user_id": build},
            "thinking": ADAPTIVE | {"display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        assert router.post(f"{MESSAGES}?beta=true", body)["model"] == "tiny"
        submit = router.node.submits[-1]
        assert len(submit.prompt) + submit.sampling.max_new_tokens == 2048
        assert router.post(f"{COUNT_TOKENS}?beta=true", body) == {"input_tokens": len(submit.prompt)}
        return router.tokenizer.decode(submit.prompt)

    assert prompt("a") == prompt("b") == "lowsystem: Be brief;user: hi;system: Linux;assistant:"


def test_a_prompt_that_is_too_long_is_counted_and_refused_in_anthropics_words(router):
    messages = [turn("user", "é" * 1100)]
    tokens = router.post(COUNT_TOKENS, {"messages": messages})["input_tokens"]
    assert router.refusal(messages=messages) == f"prompt is too long: {tokens + 1} tokens > 2048 maximum"
    results = [*HELLO, turn("assistant", use("a")), turn("user", *[result("a", "")] * 4096)]
    for messages in [turn("user", "é" * 10**5)], HELLO * 4097, results:
        assert router.refusal(messages=messages).startswith("prompt is too long: ")


@pytest.mark.parametrize(("limit", "reason"), [(2, "max_tokens"), (10**6, "model_context_window_exceeded")])
def test_usage_leaves_cached_tokens_out_of_the_input(held, limit, reason):
    with held.sent(MESSAGES, BODY | {"max_tokens": limit}) as connection:
        held.node.rooms(1)
        prompt, new = len(held.node.submits[0].prompt), held.node.submits[0].sampling.max_new_tokens
        held.step([WORD] * new, "length", cached=4)
        message = checked_message(json.load(connection.getresponse()))
    assert message["stop_reason"] == reason
    counts = {"input_tokens": prompt - 4, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 0}
    assert message["usage"] == counts | {"output_tokens": new, "output_tokens_details": {"thinking_tokens": 0}}


def test_a_stream_is_pinged_before_its_first_token_and_between_tokens(held, monkeypatch):
    monkeypatch.setattr("kvrelay.router.http.sse.PING_SECONDS", 0.005)
    with held.sent(MESSAGES, BODY | {"stream": True}) as connection:
        stream = connection.getresponse()

        def after_pings():
            return next(event for event in iter(lambda: read_event(stream), None) if event["type"] != "ping")

        assert [read_event(stream)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
        held.step([WORD], cached=4)
        assert [after_pings()["type"] for _ in range(2)] == ["content_block_start", "content_block_delta"]
        assert read_event(stream)["type"] == "ping"
        held.step([EOS], "stop", cached=4)
        _, delta, stop = (after_pings() for _ in range(3))
        assert (delta["usage"]["cache_read_input_tokens"], stop["type"], stream.read()) == (4, "message_stop", b"")


def test_a_stream_is_aborted_by_its_messages_id(held):
    with held.sent(MESSAGES, BODY | {"stream": True}) as connection:
        held.node.rooms(1)
        held.step([WORD])
        stream = connection.getresponse()
        held.post("/abort_request", {"rid": read_event(stream)["message"]["id"]})
        *_, delta, _ = iter(lambda: read_event(stream), None)
    assert delta["delta"]["stop_reason"] == "max_tokens"


def test_a_failure_gets_its_status_or_else_an_error_event(held):
    with held.sent(MESSAGES, BODY | {"stream": True}) as connection:
        [room] = held.node.rooms(1)
        held.step([WORD])
        stream = connection.getresponse()
        held.node.tell(Refused(room, "the grammar is at a dead end", 400))
        *_, last = iter(lambda: read_event(stream), None)
        assert last["error"]["type"] == "invalid_request_error"
    held.node.mode = "full"
    status, reply = held.call(MESSAGES, BODY | {"stream": True})
    assert (status, checked_error(reply)["type"]) == (429, "rate_limit_error")
    held.node.mode = "hold"
    held.node.submits.clear()
    with held.sent(MESSAGES, BODY | {"stream": True}) as connection:
        held.node.rooms(1)
        held.node.loop.call_soon_threadsafe(held.dispatcher.refuse_all, "the router is stopping")
        reply = connection.getresponse()
        assert (reply.status, checked_error(json.load(reply))["type"]) == (503, "overloaded_error")


def test_what_cannot_be_served_is_refused_by_the_name_that_the_client_wrote(router):
    def block(**fields):
        return {"messages": [turn("user", "a", fields)]}

    plain, place = {"type": "text", "data": "a"}, "messages[0].content[1]"
    for fields, named in [
        ({"max_tokens": None}, "`max_tokens`"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": [turn("tool", "a")]}, "messages[0].role"),
        ({"messages": [turn("assistant")]}, "`messages`"),
        ({"messages": [*HELLO, turn("assistant", use("a"))]}, "`tool_result`"),
        ({"tools": [TIME, {"type": "web_search_20250305", "name": "a"}]}, "`tools[1].type` 'web_search_20250305'"),
        ({"tools": [{"name": "a"}]}, "`input_schema`"),
        ({"tools": [TIME, TIME]}, "same name"),
        ({"tools": [TIME | {"allowed_callers": ["code_execution_20250825"]}]}, "`tools[0].allowed_callers`"),
        ({"tools": [{"name": "a", "input_schema": {"type": "string"}, "strict": True}]}, "`input_schema`"),
        ({"tools": [TIME], "tool_choice": {"type": "tool"}}, "`tool_choice`"),
        ({"tools": [TIME], "tool_choice": {"type": "tool", "name": "b"}}, "`tool_choice`"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"extends": {}}}}}, "`output_config.format`"),
        ({"output_config": {"task_budget": {"total": 1}}}, "task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management.edits[0]`"),
        ({"mcp_servers": [{}]}, "`mcp_servers`"),
        ({"container": "a"}, "`container`"),
        ({"resumption": {"type": "enabled"}}, "`resumption`"),
        ({"n": 2}, "`n`"),
        ({"stop": ["a"]}, "`stop`"),
        ({"echo": True}, "`echo`"),
        ({"messages": [turn("assistant", use("a", "a" * 257)), *HELLO]}, "messages[0].content[0].name"),
        ({"thinking": ADAPTIVE | {"effort": "low"}}, "`thinking.effort`"),
        ({"messages": [*HELLO, turn("assistant", "a", tool_calls=[{}]), *HELLO]}, "`messages[1].tool_calls`"),
        (block(type="server_tool_use"), "server_tool_use"),
        (block(**result("a", "")), f"`{place}.tool_use_id`"),
        (block(type="image", source={"type": "file", "file_id": "a"}), f"{place}.source.type"),
        (block(type="image", source={"type": "base64", "data": "a"}), f"process image: `{place}.source`"),
        (block(type="document", source={"type": "base64", "data": "a"}), f"process PDF: `{place}.source`"),
        (block(type="document", source=plain, citations={"enabled": True}), f"`{place}.citations`"),
    ]:
        assert named in router.refusal(**fields)
    assert not router.node.submits
    neutral = {"n": 1, "service_tier": "auto", "unknown": 1, "mcp_servers": [], "resumption": {"type": "disabled"}}
    router.prompt(temperature=0.5, top_k=3, seed=7, **neutral)
    sampling = router.node.submits[-1].sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0.5, 3, 7)


def test_the_sdk_knows_each_refusal_and_its_request_id(stage):
    router = stage(api_key="sk-right")
    with router.client(api_key="sk-right") as client, router.client(api_key="sk-wrong") as stranger:
        for call, status, kind in [
            (lambda: stranger.messages.create(**BODY), 401, "authentication_error"),
            (stranger.models.list, 401, "authentication_error"),
            (lambda: client.messages.create(**BODY | {"model": "other"}), 404, "not_found_error"),
            (lambda: client.models.retrieve("other"), 404, "not_found_error"),
            (client.messages.batches.list, 404, "not_found_error"),
            (lambda: client.get(MESSAGES, cast_to=object), 405, "invalid_request_error"),
        ]:
            with pytest.raises(anthropic.APIStatusError) as raised:
                call()
            assert (raised.value.status_code, checked_error(raised.value.body)["type"]) == (status, kind)
            assert raised.value.request_id
        message = client.messages.create(**BODY)
        assert message.id == f"msg_{message._request_id}"
    with router.raw(request_head(MESSAGES, 2**25).replace(b"Host", b"x-api-key: sk-right\r\nHost")) as line:
        reply = reply_on(line)
        assert (reply.status, json.load(reply)["error"]["type"]) == (413, "request_too_large")


def test_the_key_is_taken_in_either_header_and_is_never_recorded(stage, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "kvrelay")
    flags = {"log_requests": True, "log_requests_level": 3, "dump_requests_folder": str(tmp_path)}
    router = stage(api_key="sk-a", admin_key="sk-b", **flags)
    for key, bearer, status in [("sk-a", "x", 200), ("x", "sk-a", 200), ("sk-b", "x", 401), ("", "x", 401)]:
        router.headers = {"x-api-key": key, "Authorization": f"Bearer {bearer}"}
        assert [router.call(path, BODY)[0] for path in (MESSAGES, COUNT_TOKENS)] == [status] * 2
    router.headers = {"x-api-key": "sk-b"}
    assert router.call("/cluster")[0] == 401
    router.settle()
    router.observers.close()
    logged = [record.fields for record in caplog.records if hasattr(record, "fields")]
    assert [each["route"] for each in logged] == [MESSAGES, COUNT_TOKENS] * 4
    [dump] = tmp_path.iterdir()
    assert "sk-" not in dump.read_text() + str(logged) + caplog.text
    metrics = scrape(router)
    assert (metrics["num_requests_total{200}"], metrics["e2e_request_latency_seconds_count"]) == (4, 2)


def test_models_are_listed_in_each_clients_own_shape(router):
    with router.client() as client:
        [model] = client.models.list()
        assert client.models.retrieve("tiny") == model
        anthropic.types.ModelInfo.model_validate_json(
            client.models.with_raw_response.retrieve("tiny").read(), strict=True
        )
    assert (model.id, model.max_input_tokens) == ("tiny", 2048)
    assert router.call("/v1/models")[1]["object"] == "list"
