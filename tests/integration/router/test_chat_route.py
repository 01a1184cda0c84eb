"""The chat route, with OpenAI's client and a stand-in node that says what it is told to."""

import json
import re
import shutil
import threading
from types import SimpleNamespace

import pytest

from kvrelay.protocol.errors import OperatorError
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.chat.tool_call_parser import ToolCallParser
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.json_schema import time_limit
from kvrelay.router.tokenizer import Tokenizer
from tests.support.chat import CITY, STRICT_TOOLS, TOOLS
from tests.support.scripted_router import HELLO, PATH, ScriptedRouter, marked_tokenizer, written

AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
PARSERS = ["qwen25", "llama3", "mistral"]


@pytest.fixture(scope="module")
def marked(chat_model, tmp_path_factory):
    return marked_tokenizer(chat_model, tmp_path_factory.mktemp("marked"))


@pytest.fixture
def stage(start_router, marked):
    return lambda tokenizer=marked, **flags: start_router(ScriptedRouter(tokenizer, **flags))


OSLO, ROME, TIME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}), ("time", {})


@pytest.mark.parametrize("parser", PARSERS)
def test_calls_reach_the_client_whole_and_streamed_and_can_be_sent_back(stage, parser):
    actor = stage(tool_call_parser=parser)
    for choice in actor.replies(f"<think>Hm.</think>Wait.<pad>\n{written(parser, OSLO, TIME)}", tools=STRICT_TOOLS):
        message, ids = choice.message, [call.id for call in choice.message.tool_calls]
        assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Hm.", "Wait.")
        assert [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls] == [
            OSLO,
            TIME,
        ]
        assert len(set(ids)) == 2
        assert all(re.fullmatch("[a-zA-Z0-9]{9}" if parser == "mistral" else r"call_\w+", each) for each in ids)
        result = {"role": "tool", "tool_call_id": ids[0], "content": [{"type": "text", "text": "cold"}]}
        prompt = actor.prompt([*HELLO, message.model_dump() | {"content": None}, result], tools=TOOLS)
        assert prompt.startswith(json.dumps(TOOLS, ensure_ascii=False))
        assert '"arguments": {"city": "Oslo"}' in prompt
        assert prompt.endswith(f"tool{ids[0]}: cold;assistant:")
    assert [choice.message.content for choice in actor.replies(written(parser, TIME), tools=STRICT_TOOLS)] == [None] * 2


@pytest.mark.parametrize("parser", PARSERS)
def test_grammars_enforce_the_choice_of_tools(stage, parser):
    actor = stage(tool_call_parser=parser, reasoning_parser="none")
    oslo, rome, time, both = (written(parser, *calls) for calls in ([OSLO], [ROME], [TIME], [OSLO, TIME]))
    extra, other = written(parser, ("time", {"a": 1})), written(parser, ("other", {}))
    city, spelled = '{"city": "Oslo"}', f"a{rome[:3]}~{rome[3:]}"
    lines = [oslo, time, both, f"So {oslo}", "text", "", rome, spelled, extra, other, f"{oslo}; {rome}", city]
    named = {"type": "function", "function": {"name": "time"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert actor.allowed(lines, tools=TOOLS, tool_choice="required") == [oslo, time, both]
    assert actor.allowed(lines, tools=TOOLS, tool_choice="required", parallel_tool_calls=False) == [oslo, time]
    assert actor.allowed(lines, tools=TOOLS, tool_choice=named) == [time]
    assert actor.allowed(lines, tools=TOOLS, tool_choice=subset) == [time]
    assert actor.allowed(lines[:-1], tools=STRICT_TOOLS) == lines[:6]
    assert actor.allowed([both, rome, "text"], tools=TOOLS, parallel_tool_calls=False) == [rome, "text"]
    assert actor.allowed(lines, tools=STRICT_TOOLS, response_format=AS_CITY) == [oslo, time, both, city]


def test_a_structural_tag_can_use_markers(stage):
    tag = {"structures": [{"begin": "<tool_call>\n", "schema": {"const": 1}, "end": "\n</tool_call>"}]}
    good = ["a<tool_call>\n1\n</tool_call>b", "<tool~_call>\n1\n</tool_call>"]
    lines = [*good, "<tool_call>\n2\n</tool_call>", "<tool~_call>a"]
    assert stage().allowed(lines, structural_tag=tag | {"triggers": ["<tool_call>"]}) == good


def test_a_grammar_applies_after_the_reasoning(stage):
    actor, lines = stage(), ["12", "<think>a</think>\n\n12", "a</th~ink>12", "<think>a</think>b", "<think>a"]
    assert actor.allowed(lines, regex=r"\d+") == lines[:2]
    assert actor.allowed(lines, regex=r"\d+", chat_template_kwargs={"cue": "<think>\n"}) == lines[1:3]
    assert actor.allowed(lines, regex=r"\d+", reasoning_effort="none") == lines[:1]
    call = f"<think>a</think>\n\n{written('qwen25', OSLO)}"
    assert actor.allowed([call, *lines], tools=TOOLS, tool_choice="required") == [call]


@pytest.mark.parametrize("cue", ["", "<think>\n"])
def test_a_reply_may_end_within_its_reasoning_unless_a_call_or_a_format_is_demanded(stage, cue):
    actor, fields = stage(), {"tools": STRICT_TOOLS, "chat_template_kwargs": {"cue": cue}}
    unclosed, unknown = "<think>Hm.", written("qwen25", ("unknown", {}))
    lines = [unclosed, f"<think>Hm.</think>{unknown}", f"<think>Hm.</th~ink>{unknown.replace('_', '~_')}"]
    assert actor.allowed(lines, **fields) == [unclosed]
    assert actor.allowed(lines, **fields, tool_choice="required") == []
    assert actor.allowed(lines, **fields, response_format={"type": "json_object"}) == []


def test_a_call_counts_after_reasoning_that_is_never_closed_unless_a_grammar_should_have_held_it(stage):
    actor, line = stage(), f"<think>Hm.\n{written('qwen25', ROME)}"
    for fields, expected in (({"tools": TOOLS}, ("Hm.", 1)), ({"tools": STRICT_TOOLS}, (line[len("<think>") :], 0))):
        actor.line = line
        message = actor.post(PATH, {"messages": HELLO, **fields})["choices"][0]["message"]
        assert (message["reasoning_content"], len(message.get("tool_calls") or ())) == expected


@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS])
def test_a_draft_of_a_call_stays_text_in_reasoning_that_is_not_separated(stage, tools):
    thought = f"\n<think> {written('qwen25', ROME)}\n</think>"
    line, fields = f"{thought}\n\n{written('qwen25', OSLO)}", {"separate_reasoning": False, "stream_reasoning": False}
    for choice in stage().replies(line, tools=tools, extra_body=fields):
        assert choice.message.content == thought
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [OSLO[1]]


def test_reasoning_is_separated_as_asked(stage):
    actor = stage()

    def parts(line, **fields):
        messages = [choice.message for choice in actor.replies(line, extra_body=fields)]
        [result] = {(getattr(message, "reasoning_content", None), message.content) for message in messages}
        return result

    assert parts("a b</think>c", chat_template_kwargs={"cue": "<think>\n"}) == ("a b", "c")
    assert parts("<think>a</think>c", separate_reasoning=False) == (None, "<think>a</think>c")
    assert parts("c") == (None, "c")
    actor.line = "<think>a b c</think>d"
    for streams, pieces in ((True, ["a", " b", " c"]), (False, ["a b c"])):
        deltas = [
            each["choices"][0]["delta"] for each in actor.stream(PATH, {"messages": HELLO, "stream_reasoning": streams})
        ]
        assert [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta] == pieces


def test_a_template_without_tools_gets_them_in_plain_messages(stage, chat_tokenizer):
    actor = stage(chat_tokenizer)
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "cold"}]
    prompt = actor.prompt(history, tools=TOOLS)
    assert all(text in prompt for text in (json.dumps(TOOLS[1]["function"]), written("qwen25", OSLO), "cold"))
    assert actor.prompt(tools=TOOLS, tool_choice="none") == "user: hi\n"
    for choice in actor.replies(written("qwen25", TIME), tools=STRICT_TOOLS):
        assert choice.message.tool_calls[0].function.name == "time"


def test_a_long_whole_reply_is_parsed_off_the_event_loop(stage, monkeypatch):
    actor, feed, threads = stage(), ToolCallParser.feed, []
    monkeypatch.setattr(ToolCallParser, "feed", lambda *given: threads.append(threading.get_ident()) or feed(*given))
    monkeypatch.setattr("kvrelay.router.http.admission._QUICKLY_PARSED", 5)
    for line in ("short", "longer"):
        actor.line = line
        assert actor.post(PATH, {"messages": HELLO, "tools": TOOLS})["choices"][0]["message"]["content"] == line
    assert len(set(threads)) == 2


@pytest.fixture
def stage_with(stage, chat_model, tmp_path):
    def start(template):
        (tmp_path / "own.jinja").write_text(template)
        return stage(Tokenizer(chat_model, str(tmp_path / "own.jinja")))

    return start


def test_reasoning_is_switched_by_a_template_s_thinking_mode(stage_with):
    actor = stage_with(
        "{{ messages[0].content }}{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}[thinking_mode] }}"
    )
    assert [actor.prompt(enable_thinking=each) for each in (True, False)] == ["hi<mm:think>", "hi</mm:think>"]


def test_a_schema_on_which_the_template_raises_is_simplified(stage_with):
    actor = stage_with(
        "{% for tool in tools or [] %}{{ tool.function.name }}"
        "{% for key, value in tool.function.parameters.properties.items() %}"
        " {{ key }}: {{ value.type + value.get('default', '') }}{{ '?' if value.nullable }}{% endfor %}{% endfor %}"
        "{% for m in messages %};{{ m.content }}{% endfor %}"
    )
    properties = {"a": {"type": ["string", "null"]}, "b": {"type": "integer", "enum": [1], "default": 1}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    assert actor.prompt(tools=tools, tool_choice="required") == "f a: string? b: integer1;hi"


def test_a_template_that_needs_additional_properties_gets_them_in_the_prompt_but_not_in_the_grammar(stage_with):
    actor = stage_with(
        "{% for tool in tools or [] %}{{ tool.function.name }}"
        "{% for key, value in tool.function.parameters.properties.items() %} {{ key }}: "
        "{{ (value.additionalProperties.type or 'any') if value.type == 'object' }}{% endfor %}"
        "{% endfor %}{% for m in messages %};{{ m.content }}{% endfor %}"
    )
    inner = {"type": "object", "properties": {"b": {"type": "integer"}}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": inner}}}}]
    assert actor.prompt(tools=tools, tool_choice="required") == "f a: any;hi"
    lines = [written("qwen25", ("f", {"a": {key: 1}})) for key in "bc"]
    assert actor.allowed_by_last(lines) == lines[:1]


def called(*names):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "content": "so", "tool_calls": calls}


def test_several_calls_can_be_sent_back_to_a_template_that_takes_one_at_a_time(stage_with):
    actor = stage_with(
        "{{ tools or '' }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{{ raise_exception('one') if loop.index > 1 }}({{ call.function.name }}){% endfor %};{% endfor %}"
    )
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    assert actor.prompt([*HELLO, called("f", "g"), *results, *HELLO]) == "hi;so(f);F;(g);G;hi;"
    unnamed = [result | {"tool_call_id": None} for result in results]
    assert actor.prompt([*HELLO, called("g", "f"), *unnamed]) == "hi;so(g);G;(f);F;"


def test_a_template_with_no_tools_and_no_system_message_still_gets_the_calls(stage_with):
    actor = stage_with(
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
        "{{ m.tool_calls if m.content is none else m.content }};{% endfor %}"
    )
    prompt = actor.prompt([*HELLO, called("time"), {"role": "tool", "content": "noon"}], tools=TOOLS)
    assert re.fullmatch(rf"(?s).*weather.*\n\nhi;so\n{re.escape(written('qwen25', TIME))};.*noon.*", prompt)


def test_reasoning_that_is_continued_stays_as_it_is_written(stage_with):
    actor = stage_with(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}"
        "{{ '<think>\n' if add_generation_prompt }}"
    )
    for begun, shown in [("<think>a</think>b", "<think>a</think>b"), ("a</think>", "<think>\na</think>")]:
        messages = [*HELLO, {"role": "assistant", "content": begun}]
        assert actor.prompt(messages, continue_final_message=True) == f"hi;{shown}"


def test_only_a_strict_function_is_refused_for_a_keyword_that_cannot_be_enforced(stage):
    actor, ids = stage(), {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    function = {"name": "f", "parameters": {"properties": {"ids": ids}}}
    good, bad = (written("qwen25", ("f", {"ids": [value]})) for value in (1, "a"))
    assert actor.allowed([good, bad], tools=[{"function": function}], tool_choice="required") == [good]
    with pytest.raises(AssertionError, match="uniqueItems"):
        actor.allowed([], tools=[{"function": function | {"strict": True}}], tool_choice="required")


def test_the_prompts_of_a_batch_share_the_time_limit_and_the_translation_of_an_equal_schema(stage, monkeypatch):
    actor, clock, translate = stage(), [0.0], lark.json

    def translate_slowly(schema):
        clock[0] += 0.4 * time_limit.MAX_CPU_SECONDS
        return translate(schema)

    def batch(*values):
        return {"text": ["a"] * len(values), "sampling_params": [{"json_schema": {"const": each}} for each in values]}

    monkeypatch.setattr(time_limit, "time", SimpleNamespace(thread_time=lambda: clock[0], sleep=lambda seconds: None))
    monkeypatch.setattr(lark, "json", translate_slowly)
    actor.post("/generate", batch(7, 8, 8, 7))
    assert [re.search("[78]", each.options.grammar.text)[0] for each in actor.node.submits] == [*"7887"]
    assert "CPU time" in actor.refusal("/generate", **batch(6, 7, 8, 9))


def test_without_a_parser_only_a_forced_call_is_possible(stage):
    actor = stage(tool_call_parser="none")
    status, reply = actor.call(PATH, {"messages": HELLO, "tools": TOOLS})
    assert (status, "--tool-call-parser" in reply["error"]["message"]) == (400, True)
    for choice in actor.replies(written("qwen25", TIME), tools=STRICT_TOOLS, tool_choice="required"):
        assert choice.finish_reason == "tool_calls"


def test_messages_and_template_arguments_shape_the_prompt(stage):
    actor, parts = stage(), [{"type": "text", "text": text} for text in "ab"]
    assert actor.prompt([{"role": "developer", "content": parts, "name": None}]) == "system: a\nb;assistant:"
    both = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, *HELLO]
    assert actor.prompt(both) == "system: a\n\nb;user: hi;assistant:"
    assert actor.prompt(add_generation_prompt=False, tools=None, tool_choice=None, logprobs=None) == "user: hi;"
    assert actor.prompt(chat_template_kwargs={"cue": " so"}) == "user: hi;assistant: so"
    begun = [*HELLO, {"role": "assistant", "content": "One,"}]
    assert actor.prompt(begun, continue_final_message=True) == "user: hi;assistant: One,"


def test_bad_requests_are_refused_by_name(stage, chat_tokenizer):
    actor, long = stage(), {"function": {"name": "f", "arguments": " " * 2**21 + "{}"}}
    for name, fields in [
        ("chat_template", {"chat_template": "{{ 1 }}"}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("function_call", {"function_call": "auto"}),
        ("input_ids", {"input_ids": [1, 2]}),
        ("reasoning", {"reasoning": {"max_tokens": -9}}),
        ("moderation", {"moderation": {"model": "omni-moderation-latest", "policy": {"output": {"mode": "block"}}}}),
        ("return_prompt_text", {"return_prompt_text": True}),
        ("function_call", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
        ("content", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        ("content", {"messages": [{"role": "user", "content": [{"type": "text"}]}]}),
        ("content", {"messages": [{"role": "tool"}]}),
        ("arguments", {"messages": [{"role": "assistant", "tool_calls": [long]}]}),
        *(
            ("chat_template_kwargs", {"chat_template_kwargs": {key: 1}})
            for key in ("tokenize", "chat_template", "self")
        ),
        ("continue_final_message", {"continue_final_message": True}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("top_logprobs", {"top_logprobs": 129, "logprobs": True}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("tools", {"tools": TOOLS * 2}),
        ("tools", {"tools": [{"type": "custom"}]}),
        ("tools", {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": "string"}}}]}),
        ("regex", {"tools": TOOLS, "tool_choice": "required", "regex": "a"}),
    ]:
        status, reply = actor.call(PATH, {"messages": HELLO} | fields)
        assert (status, name in reply["error"]["message"]) == (400, True), reply
    status, reply = stage(chat_tokenizer).call(PATH, {"messages": HELLO, "reasoning_effort": "low"})
    assert (status, "reasoning_effort" in reply["error"]["message"]) == (400, True)


def test_a_template_from_a_file_replaces_the_models_and_its_errors_are_400s(stage, chat_model, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n{{ 6 // by }}\r\n")
    tokenizer = Tokenizer(chat_model, str(path))
    assert tokenizer.template.render(ChatPrompt(HELLO, variables={"by": 2})) == "hi\n3"
    status, reply = stage(tokenizer).call(PATH, {"messages": HELLO, "chat_template_kwargs": {"by": 0}})
    assert (status, "`chat_template_kwargs`" in reply["error"]["message"]) == (400, True)
    for content, cause in [(b"\n{% for m in messages %}", "line 2"), (b"", "never uses"), (b"\xff", "cannot read")]:
        path.write_bytes(content)
        with pytest.raises(OperatorError, match=cause):
            Tokenizer(chat_model, str(path))


def test_a_byte_order_mark_in_the_models_own_template_is_not_part_of_the_prompt(chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}", "utf-8-sig")
    assert Tokenizer(folder).template.render(ChatPrompt(HELLO)) == "hi"


def test_sglangs_parsing_routes(stage):
    actor, call = stage(), {"tool_index": 1, "name": "time", "parameters": "{}"}
    for parser in [*PARSERS, None]:
        body = {"text": f"So {written(parser or 'qwen25', TIME)}", "tools": TOOLS, "tool_call_parser": parser}
        assert actor.post("/parse_function_call", body) == {"normal_text": "So", "calls": [call]}
    body = {"text": "a</think>b", "reasoning_parser": "deepseek-r1"}
    assert actor.post("/separate_reasoning", body) == {"reasoning_text": "a", "text": "b"}
    status, reply = actor.call("/separate_reasoning", body | {"reasoning_parser": "other"})
    assert (status, "reasoning_parser" in reply["message"]) == (400, True)
