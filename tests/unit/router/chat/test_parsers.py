"""The parsers of tool calls and reasoning."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.reply_formats import ALL_TOOL_CALL_FORMATS, LLAMA, MISTRAL, QWEN, THINK, TOOL_CALL_FORMATS
from kvrelay.router.chat.capabilities import described_call_format
from kvrelay.router.chat.reasoning_parser import ReasoningParser
from kvrelay.router.chat.tool_arguments import Signature, signature
from kvrelay.router.chat.tool_call_parser import ToolCallParser, parse_whole_reply
from kvrelay.router.chat.tool_choice import FunctionDefinition, Tool
from kvrelay.router.grammar.json_schema import time_limit
from tests.support.chat import FORMAT_NAMES, VARIED_CALLS

ARGUMENTS = json.dumps({"a": ['}"\\', {"b": "</tool_call>é"}], "c": -1.5}, ensure_ascii=False)
F, G, UNDECLARED = (f'{{"name": "{name}", "arguments": {ARGUMENTS}}}' for name in "fgh")
BOTH = [("f", ARGUMENTS), ("g", ARGUMENTS)]


def block(call_format, calls):
    """The text for calls that are given as JSON."""
    return call_format.render([tuple(json.loads(call).values()) for call in calls])


def parse(call_format, pieces, **options):
    parser, text, calls = ToolCallParser(call_format, dict.fromkeys("fg", Signature()), **options), "", []
    for at, piece in enumerate(pieces, 1):
        for part in parser.feed(piece, at == len(pieces)):
            if isinstance(part, str):
                text += part
                continue
            calls += [(part.name, "")] if part.name else []
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return text, calls


def separate(start, pieces, tags=THINK, **options):
    parser = ReasoningParser(tags, start, **options)
    parts = [part for at, piece in enumerate(pieces, 1) for part in parser.feed(piece, at == len(pieces))]
    return tuple("".join(text for is_reasoning, text in parts if is_reasoning == kind) for kind in (True, False))


def cuts(text, rng):
    points = sorted(rng.choices(range(len(text) + 1), k=len(text) // 4))
    return [[text], [*text, ""], [text[start:end] for start, end in pairwise([0, *points, len(text)])]]


@pytest.mark.parametrize(
    ("call_format", "reply", "text", "calls"),
    [
        (QWEN, f"I'll look.\n{block(QWEN, [F, G])}\n", "I'll look.", BOTH),
        (QWEN, f"<tool_call>{F}</tool_call>\nDone", "Done", BOTH[:1]),
        (QWEN, block(QWEN, [UNDECLARED, G]), block(QWEN, [UNDECLARED]), BOTH[1:]),
        (QWEN, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [("f", '{"a": 1}')]),
        (QWEN, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        (QWEN, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>b', "b", [("f", '{"a": 1')]),
        (LLAMA, f"So: <|python_tag|>{F}; {G}", "So:", BOTH),
        (LLAMA, f'\n{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}\n{G}', "", BOTH),
        (MISTRAL, f"Well [TOOL_CALLS] [{F}, {G}]", "Well", BOTH),
        (MISTRAL, f'[TOOL_CALLS][{F[:-1]}, "id": "abcdefghi"}}]\n\nok', "ok", BOTH[:1]),
    ],
)
def test_calls_are_the_same_by_character_by_chunk_and_whole(call_format, reply, text, calls):
    assert [parse(call_format, pieces) for pieces in cuts(reply, random.Random(0))] == [(text, calls)] * 3


@pytest.mark.parametrize("call_format", [QWEN, LLAMA, MISTRAL])
def test_what_is_no_call_stays_text_to_the_character(call_format):
    cut = block(call_format, [F])[: len(call_format.opener) + 12]
    for reply in [
        " a <tool [TOOL <|py\n",
        '{"city": 1} ',
        f"a {F}",
        block(call_format, [UNDECLARED]),
        call_format.opener,
        cut,
    ]:
        assert [parse(call_format, pieces) for pieces in cuts(reply, random.Random(0))] == [(reply, [])] * 3
    broken = block(call_format, [F]).replace("-1.5", "oops")
    assert parse(call_format, [broken], only_whole=True) == (broken, [])


@pytest.mark.parametrize("call_format", [QWEN, LLAMA, MISTRAL])
def test_a_damaged_reply_parses_alike_however_it_is_cut_and_loses_no_word(call_format):
    rng, scraps = (
        random.Random(1),
        [*'{}[]",;:\\< \n', call_format.opener, call_format.closer or "]", '"name"', '"arguments"', "W"],
    )
    for _ in range(300):
        reply = (
            "W " * rng.randrange(2) + block(call_format, rng.choices([F, G, UNDECLARED], k=2)).replace("é", "W") + " W"
        )
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(reply))
            reply = reply[:at] + rng.choice(scraps) + reply[at + rng.choice([0, 1, 5, 1000]) :]
        whole, *others = (parse(call_format, pieces) for pieces in cuts(reply, rng))
        assert others == [whole] * 2, reply
        assert Counter(whole[0] + "".join(arguments for _, arguments in whole[1]))["W"] == reply.count("W"), reply


@pytest.mark.parametrize("call_format", FORMAT_NAMES, ids=FORMAT_NAMES.values())
def test_in_every_format_the_result_does_not_depend_on_the_chunks(call_format):
    rng = random.Random(2)
    scraps = [*"{}[]\"',\\< \n", *call_format.markup.split()]
    for _ in range(12):
        reply = call_format.render([("f", arguments) for _, arguments in rng.choice(VARIED_CALLS)])
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(reply))
            reply = reply[:at] + rng.choice(scraps) + reply[at + rng.choice([0, 1, 5, 1000]) :]
        whole, *others = (parse(call_format, pieces) for pieces in cuts(reply, rng))
        assert others == [whole] * 2, reply


@pytest.mark.parametrize("call_format", FORMAT_NAMES, ids=FORMAT_NAMES.values())
def test_a_string_argument_is_passed_on_as_it_arrives(call_format):
    parser = ToolCallParser(call_format, {"f": Signature()})
    parser.feed(call_format.render([("f", {"a": "some text"})]).partition("text")[0], False)
    assert [[part.arguments for part in parser.feed(piece, False)] for piece in ("b", "<i>c")] == [["b"], ["<i>c"]]


STRING = {"type": "string"}
TREE = {"type": "object", "properties": {"s": STRING, "next": {"$ref": "#"}}}


@pytest.mark.parametrize(
    ("parser", "schema", "arguments"),
    [
        ("qwen3_coder", {"additionalProperties": {"type": ["string", "integer"]}}, {"a": "3.10", "b": -3, "c": "1e3"}),
        ("qwen3_coder", {"additionalProperties": {"type": ["string", "number"]}}, {"a": 3.5, "b": 3}),
        ("glm47", {"properties": {"a": {"type": "integer"}}, "additionalProperties": STRING}, {"a": 1, "b": "1"}),
        ("minimax_m3", {"properties": {"env": {"additionalProperties": STRING}}}, {"env": {"PORT": "80", "A": "true"}}),
        ("minimax_m3", TREE, {"next": {"next": {"next": {"s": "1"}}}}),
    ],
)
def test_a_value_without_quotes_gets_the_type_that_its_schema_allows(parser, schema, arguments):
    call_format = TOOL_CALL_FORMATS[parser][0]
    [call] = parse_whole_reply(call_format.render([("f", arguments)]), call_format, [tool_with(schema)])
    assert call.arguments == json.dumps(arguments)


def tool_with(schema):
    return Tool(FunctionDefinition("f", parameters=schema))


def test_the_work_on_a_tool_s_types_is_limited(monkeypatch):
    monkeypatch.setattr(time_limit, "MAX_CPU_SECONDS", 0.01)
    properties = {str(at): {"$ref": "#/$defs/a"} for at in range(20_000)}
    schema = {"properties": properties, "$defs": {"a": {"anyOf": [{"enum": [*range(64)]} for _ in range(60)]}}}
    with pytest.raises(RequestError, match=r"`tools`.*CPU time"):
        parse_whole_reply("", TOOL_CALL_FORMATS["glm47"][0], [tool_with(schema)])


def test_text_and_arguments_come_as_soon_as_they_are_certain():
    parser = ToolCallParser(QWEN, {"f": Signature()})
    assert parser.feed("a <b <tool", False) == ["a <b"]
    assert parser.feed('_call>{"name": "f", "arguments": {"a": "x', False)[-1].arguments == '{"a": "x'
    assert parser.feed("y", False)[0].arguments == "y"


@pytest.mark.parametrize(
    ("start", "reply", "expected"),
    [
        ("before", "\n<think>\na </b>\n</think>\n\nc </think> ", ("a </b>", "c </think> ")),
        ("before", " <thin a <think>b</think>", ("", " <thin a <think>b</think>")),
        ("before", "<think>cut </thi", ("cut </thi", "")),
        ("before", "</think>\nb", ("", "b")),
        ("inside", "a</think>b", ("a", "b")),
        ("inside", "<think>a</think>", ("a", "")),
    ],
)
@pytest.mark.parametrize("streams", [True, False])
def test_reasoning_is_the_same_however_it_is_cut(start, reply, expected, streams):
    assert [separate(start, pieces, streams=streams) for pieces in cuts(reply, random.Random(0))] == [expected] * 3


@pytest.mark.parametrize("streams", [True, False])
def test_calls_end_the_reasoning_only_if_it_is_never_closed(streams):
    call = block(QWEN, [F])
    for reply, expected in [
        (f"a\n{call}\n", ("a", f"{call}\n")),
        (f"a {call}</think>b", (f"a {call}", "b")),
        (f"a {call} or", (f"a {call} or", "")),
    ]:
        results = [separate("inside", pieces, streams=streams, calls=QWEN) for pieces in cuts(reply, random.Random(0))]
        assert results == [expected] * 3


def test_the_format_is_detected_from_the_template():
    templates = ["<tool_call>", "<|start_header_id|>ipython", "[TOOL_CALLS]", "<tool_call><function=f><parameter=", "a"]
    assert [*map(described_call_format, templates)] == [QWEN, LLAMA, MISTRAL, *TOOL_CALL_FORMATS["qwen3_coder"], None]


@pytest.mark.parametrize(
    "string",
    [
        {"$ref": "#name"},
        {"$ref": "name.json"},
        {"ref": "#/$defs/name"},
        {"any_of": [{"type": "STRING"}]},
    ],
)
def test_an_arguments_type_is_read_as_its_grammar_reads_it(string):
    names = {"name": {"$anchor": "name", "type": "string"}, "other": {"$id": "name.json", "type": "string"}}
    schema = {"properties": {"a": string, "b": {"type": "number", "x-nullable": True}}, "$defs": names}
    found = signature(schema, False, next(each.parameters for each in ALL_TOOL_CALL_FORMATS if each.parameters))
    assert (found.of("a").types, found.of("b").types) == ({"string"}, {"number", "integer", "null"})
