"""Every tool-call format through the chat route: its calls are parsed, and all that its grammar allows is valid."""

import json
import random
import re

import jsonschema
import pydantic
import pytest

from chaos.live.models import EOS
from kvrelay.protocol.reply_formats import ALL_TOOL_CALL_FORMATS, REASONING_FORMATS, TOOL_CALL_FORMATS
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings
from tests.support.chat import (
    CONTROL_TOKEN,
    FORMAT_NAMES,
    STRICT_TOOLS,
    TOOLS,
    VARIED_CALLS,
    VARIED_TOOLS,
    as_generated,
    spelled,
)
from tests.support.scripted_router import HELLO, PATH, ScriptedRouter, marked_tokenizer, written

CONTEXT = 4096
ONE_OF_A_KIND = (
    *("qwen3_coder-0", "gemma4-0", "glm45-1", "deepseek_v4-0", "kimi_k2-0", "minimax_m3-0"),
    *("openai-0", "mistral-1", "lfm2-0", "minicpm5-0"),
)
WITH_HEADERS = {TOOL_CALL_FORMATS[name][0]: name for name in ("gpt-oss", "muse", "inkling")}


def closed(required, **properties):
    return {"type": "object", "properties": properties, "required": required.split(), "additionalProperties": False}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "write": closed("text", path=STRING | {"minLength": 1, "maxLength": 4}, text=STRING, mode={"enum": ["1", "a b"]}),
    "no_null": closed("a", a=STRING | {"enum": ["None", None]}),
    "nullable": closed(
        "a b c",
        a={"type": ["string", "null"]},
        b={"anyOf": [{"enum": ["x", "true"]}, {"type": "null"}]},
        c={"type": ["string", "null"], "minLength": 2},
    ),
    "mixed": closed("", a={"type": ["string", "integer"]}, b={}, c={"type": "boolean"}, d={"enum": [1, "1", None]}),
    "nested": closed(
        "a", a={"type": "array", "items": {"$ref": "#/$defs/a"}}, b=closed("c", c=STRING, d={"type": "number"})
    )
    | {"$defs": {"a": closed("s", n=INTEGER, s=STRING)}},
    "shaped": closed("a", a=STRING | {"pattern": "^[0-9]{2}$"}, b={"type": "array", "items": STRING}),
    "either": {"anyOf": [closed("a", a=STRING), closed("b", b=INTEGER)]},
    "bare": closed(""),
}
SCRAPS = [*"\"'\\\n ,:=<>(){}[]", "null", "None", "true", "12", "é", "\\u", '"a"', "<![CDATA[", "]]>", "<think>"]


@pytest.fixture(scope="module")
def tokenizer(chat_model, tmp_path_factory):
    markup = " ".join(each.markup for each in (*ALL_TOOL_CALL_FORMATS, *REASONING_FORMATS.values()))
    special = sorted(set(CONTROL_TOKEN.findall(f"{markup} <|call|>")) - {"[TOOL_CALLS]", "<|python_tag|>"})
    folder = marked_tokenizer(chat_model, tmp_path_factory.mktemp("formats"), special=special).folder
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return Tokenizer(folder)


@pytest.fixture(
    params=[
        pytest.param(each, id=name, marks=() if name in ONE_OF_A_KIND else pytest.mark.long)
        for each, name in FORMAT_NAMES.items()
    ]
)
def call_format(request):
    return request.param


@pytest.fixture
def actor(start_router, tokenizer, call_format, monkeypatch):
    """A router with exactly this format, which may be a later one of its name."""
    monkeypatch.setitem(TOOL_CALL_FORMATS, "hermes", (call_format,))
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": WITH_HEADERS.get(call_format, "none")}
    return start_router(ScriptedRouter(tokenizer, capacity=CONTEXT, max_tokens=CONTEXT, **parsers))


def reply_to(actor, line, **fields):
    actor.line = line
    message = actor.post(PATH, {"messages": HELLO, **fields})["choices"][0]["message"]
    return message["content"], [tuple(call["function"].values()) for call in message.get("tool_calls") or ()]


def test_the_format_is_detected_from_a_template_that_writes_it(tokenizer, call_format, tmp_path):
    call = call_format.render([("{{ call.function.name }}", {"a": "{{ call.function.arguments.a }}"})])
    (tmp_path / "own.jinja").write_text(
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        + call
        + "{% endfor %};{% endfor %}"
    )
    capabilities = ChatCapabilities(Tokenizer(tokenizer.folder, str(tmp_path / "own.jinja")), RouterSettings())
    assert capabilities.call_format.render(VARIED_CALLS[0]) == call_format.render(VARIED_CALLS[0])


def test_awkward_calls_are_allowed_by_the_grammar_and_parsed_back(actor, call_format):
    takes_several = call_format.separator is not None or call_format.block_separator is not None
    nests = call_format.parameters and call_format.parameters.item_key  # and so needs types for nested values
    for calls in VARIED_CALLS:
        if (len(calls) > 1 and not takes_several) or (nests and calls[0][0] == "make_plan"):
            continue
        line = call_format.render(calls)
        content, parsed = reply_to(actor, as_generated(actor.tokenizer, line), tools=VARIED_TOOLS)
        assert (content, [(name, json.loads(arguments)) for name, arguments in parsed]) == (None, calls), line
    plain = call_format.render([("write_file", {"path": "123", "text": 'a "<b>"\n'})])
    assert actor.allowed([plain, plain.replace("path", "road")], tools=VARIED_TOOLS, tool_choice="required") == [plain]


@pytest.mark.parametrize("strict", [True, False])
def test_nested_values_are_enforced_in_the_format_s_own_syntax(actor, call_format, strict):
    tools = [{"function": {"name": "nested", "parameters": SCHEMAS["nested"], "strict": strict}}]
    good = [{"a": [{"n": 1, "s": "2"}, {"s": ""}], "b": {"c": "true", "d": 0.5}}, {"a": []}]
    lines = [call_format.render([("nested", arguments)]) for arguments in (*good, {"a": [{"n": 1}]})]
    assert actor.allowed(lines, tools=tools, tool_choice="required") == lines[:2]
    assert [json.loads(reply_to(actor, line, tools=tools)[1][0][1]) for line in lines[:2]] == good


def test_a_nested_value_can_end_also_where_the_prefix_of_minimax_s_tags_is_no_token(start_router, chat_model, tmp_path):
    actor = start_router(ScriptedRouter(marked_tokenizer(chat_model, tmp_path), tool_call_parser="minimax_m3"))
    tools = [{"function": {"name": "f", "parameters": closed("", a={"type": "array", "items": INTEGER})}}]
    line = written("minimax_m3", ("f", {"a": [1, 2]}), ("f", {}))
    assert actor.allowed([line], tools=tools, tool_choice="required") == [line]


class Labels(pydantic.BaseModel):
    tags: set[str]


def test_a_pydantic_set_of_strings_works_unless_the_tool_is_strict(actor, call_format):
    function = {"name": "label", "parameters": Labels.model_json_schema()}
    line, fields = call_format.render([("label", {"tags": ["1", "b"]})]), {"tools": [{"function": function}]}
    assert actor.allowed([line, line.replace("tags", "bags")], tool_choice="required", **fields) == [line]
    assert Labels.model_validate_json(reply_to(actor, line, **fields)[1][0][1]).tags == {"1", "b"}
    refusal = actor.refusal(tools=[{"function": function | {"strict": True}}])
    assert "in the function 'label', `uniqueItems` at #/properties/tags " in refusal


class Trip(pydantic.BaseModel):
    start: "Trip | None" = None
    stops: list[str] = pydantic.Field(min_length=2, max_length=3)
    via: list[str] | None = None


@pytest.mark.parametrize("strict", [True, False])
def test_bounded_and_optional_lists_and_objects_keep_the_format_s_own_syntax(actor, call_format, strict):
    schema = Trip.model_json_schema()
    tools = [{"function": {"name": "go", "parameters": schema["$defs"]["Trip"] | {"$defs": schema["$defs"]}}}]
    tools[0]["function"]["strict"] = strict
    usual = {"stops": ["1", "b"]}
    good = [usual | {"via": None}, usual | {"via": []}, {"start": usual | {"via": ["2"]}, "stops": [*"abc"]}]
    lines = [call_format.render([("go", each)]) for each in (*good, {"stops": ["a"]}, {"stops": [*"abcd"]})]
    assert actor.allowed(lines, tools=tools, tool_choice="required") == lines[:3]
    assert [json.loads(reply_to(actor, line, tools=tools)[1][0][1]) for line in lines[:3]] == good


def test_a_call_that_a_json_answer_quotes_stays_in_the_answer(actor, call_format):
    call, tags = call_format.render([("time", {})]), REASONING_FORMATS.get(WITH_HEADERS.get(call_format))
    answer = json.dumps({"quote": call.replace("\n", " ")}, ensure_ascii=False)
    line = actor.tokenizer.encode(tags.text_opener if tags else "", 99) + spelled(actor.tokenizer, answer)
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert reply_to(actor, line, **fields) == (answer, [])
    assert reply_to(actor, call, **fields) == (None, [("time", "{}")])


def random_reply(matcher, scraps, rng):
    """The tokens of a reply that the grammar allows, made of these scraps where it can be. None if it gets long."""
    tokens = []
    while len(tokens) < 400:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert allowed and not matcher.is_error(), matcher.get_error()
        if EOS in allowed and (len(allowed) == 1 or rng.random() < 0.5):
            return tokens
        fitting = (each for each in rng.sample(scraps, len(scraps)) if each[0] in allowed)
        whole = next((each for each in fitting if matcher.validate_tokens(each) == len(each)), None)
        chosen = whole if whole and rng.random() < 0.9 else [rng.choice([each for each in allowed if each != EOS])]
        assert matcher.consume_tokens(chosen), matcher.get_error()
        tokens += chosen
    return None


@pytest.mark.parametrize("replies", [3, pytest.param(60, marks=pytest.mark.long)])
@pytest.mark.parametrize(("strict", "choice"), [(True, "required"), (False, "required"), (True, "auto")])
def test_whatever_the_grammar_allows_is_a_valid_call(actor, tokenizer, call_format, strict, choice, replies):
    """The replies are random, and rich in the format's own markup, both as tokens and spelled out."""
    tools = [{"function": {"name": name, "parameters": each, "strict": strict}} for name, each in SCHEMAS.items()]
    fields, rng = {"tools": tools, "tool_choice": choice}, random.Random(replies)
    sample = call_format.render([("write", {"text": "X", "mode": "X"})] * 2)
    markup = [*filter(None, [*re.split("X|write|text|mode", sample), *re.findall(r"<[^<>]+>", sample)])]
    texts = [*SCRAPS, *SCHEMAS, *markup, call_format.opener]
    scraps = [tokenizer.encode(each, 999) for each in texts]
    scraps += [spelled(tokenizer, each) for each in markup]
    actor.prompt(**fields)
    start, finished = actor.last_matcher(), 0
    while finished < replies:
        if tokens := random_reply(start.deep_copy(), scraps, rng):
            finished += 1
            content, calls = reply_to(actor, tokens, **fields)
            shown = f"{tokenizer.decode(tokens)!r} is read as {content!r} and {calls}"
            assert choice == "auto" or (content is None and calls), shown
            for name, arguments in calls:
                try:
                    jsonschema.validate(json.loads(arguments), SCHEMAS[name] if strict else {"type": "object"})
                except (ValueError, jsonschema.ValidationError) as error:
                    raise AssertionError(f"{str(error)[:80]!r}: {shown}") from None


@pytest.mark.parametrize(
    ("parser", "line"),
    [
        ("gpt-oss", ' to=functions.f<|channel|>commentary json<|message|>{"n": 1, "s": "2"}'),
        ("gpt-oss", '<|channel|>analysis to=functions.f code<|message|>{"n": 1, "s": "2"}'),
        ("qwen3_coder", "<function=f><parameter=n> 1 </parameter><parameter=s>2</parameter></function>"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter><parameter=s>2</parameter></tool_call>",
        ),
        (
            "glm47",
            "<tool_call>f\n<arg_key>n</arg_key> <arg_value>1</arg_value>"
            "<arg_key>s</arg_key><arg_value>2</arg_value></tool_call>",
        ),
        ("gemma4", '<|tool_call>call:f{n: <|"|>1<|"|>, s: 2}<tool_call|>'),
        ("pythonic", "[f(n='1', s=2,)]"),
    ],
)
def test_what_models_write_in_place_of_their_format_is_understood(start_router, tokenizer, parser, line):
    reasoning = parser if parser == "gpt-oss" else "none"
    actor = start_router(ScriptedRouter(tokenizer, tool_call_parser=parser, reasoning_parser=reasoning))
    tools = [{"function": {"name": "f", "parameters": closed("", n=INTEGER, s=STRING)}}]
    assert reply_to(actor, line, tools=tools) == (None, [("f", '{"n": 1, "s": "2"}')])


def test_harmony_s_channels_become_reasoning_text_and_a_call_that_ends_the_reply(start_router, tokenizer):
    actor = start_router(ScriptedRouter(tokenizer, tool_call_parser="openai", reasoning_parser="openai_gptoss"))
    messages = "analysis<|message|>Hm.", "commentary<|message|>Wait.", "commentary to=functions.time<|message|>{}"
    line = "<|end|><|start|>assistant".join(f"<|channel|>{each}" for each in messages)
    for choice in actor.replies(line, tools=TOOLS):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [("time", "{}")]
    assert tokenizer.template.markers["<|call|>"] in actor.node.submits[-1].sampling.stop_ids
    quote = 'to=functions.weather<|message|>{"city": "Rome"}'  # the grammar holds only a call to its schema
    line = tokenizer.encode("<|channel|>final<|message|>", 99) + spelled(tokenizer, f"Not {quote}")
    assert reply_to(actor, line, tools=STRICT_TOOLS) == (f"Not {quote}", [])
