"""Tools, and models whose markers are tokens, for the tests of chat."""

import json
import re

from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from chaos.live.models import VOCAB
from kvrelay.bench.shapes import write_tokenizer
from kvrelay.protocol.reply_formats import TOOL_CALL_FORMATS
from kvrelay.router.chat.output_events import ArgumentsDelta, ToolCallStart

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Of a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]

FORMAT_NAMES = {
    each: f"{name}-{at}" for name, formats in reversed(TOOL_CALL_FORMATS.items()) for at, each in enumerate(formats)
}
# The markup that is one token in the models' own vocabularies
CONTROL_TOKEN = re.compile(
    r"</?[|\uff5c](?!DSML)[^\s<>]+>|<[a-z_]+\|>|\[/?[A-Z_]+\]|\uff5cDSML\uff5c|</?arg_\w+>|\]<\]minimax\[>\["
)

# It shows all that it is given.
TEMPLATE = (
    "{# <tool_call> #}{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}: {{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ cue }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def write_marked_tokenizer(folder, special=()):
    """As in the real ones, Qwen's markers are added tokens and the others special. The last token is the EOS."""
    added = [AddedToken(text, special=False) for text in ("<tool_call>", "</tool_call>", "<think>", "</think>")]
    added += [AddedToken(text, special=True) for text in (*special, "[TOOL_CALLS]", "<|python_tag|>", "<pad>", "<eos>")]
    write_tokenizer(VOCAB - len(added), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer


def write_framing_tokenizer(folder):
    """Also puts a special token before a text, and others between and after the two texts of a pair."""
    tokenizer = write_marked_tokenizer(folder)
    tokenizer.post_processor = TemplateProcessing(
        single="<pad> $A",
        pair="<pad> $A [TOOL_CALLS] $B <eos>",
        special_tokens=[(name, tokenizer.token_to_id(name)) for name in ("<pad>", "[TOOL_CALLS]", "<eos>")],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return AutoTokenizer.from_pretrained(folder)


def _tool(name, **types):
    properties = {key: {"type": kind, "description": "A value"} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


VARIED_TOOLS = [
    _tool("write_file", path="string", text="string"),
    _tool("set_values", count="integer", ratio="number", on="boolean", off="boolean", nothing="null"),
    _tool("make_plan", steps="array", options="object"),
    _tool("get_time"),
]
_CODE = '  def f(a):\n\treturn "b" + \'c\' + "\\n"  # <b>é</b> & {x: [1]}\n\n'
_OPTIONS = {"deep": {"list": [1, -2.5, True, None, "3"], "empty": {}}, "text": 'a "b"\nc'}
_MARKERS = (
    "<tool_call> a </tool_call> <think> b </think> </parameter> c </function> </arg_value> d </invoke> <tool_call|> "
    "<|end|> <|tool_call_end|> [TOOL_CALLS] </\uff5cDSML\uff5cparameter> e ``` <|channel|>"
)
# Each entry has the calls of one reply.
VARIED_CALLS = [
    [("write_file", {"path": "a.py", "text": _CODE})],
    [("write_file", {"path": "123", "text": "true"})],
    [("write_file", {"path": "", "text": '{"a": null}'})],
    [("set_values", {"count": -3, "ratio": 0.25, "on": True, "off": False, "nothing": None})],
    [("make_plan", {"steps": ["a, b", {"n": 1}, []], "options": _OPTIONS})],
    [("write_file", {"path": "日本/\N{ROCKET}", "text": _MARKERS})],
    [("make_plan", {"steps": [_MARKERS], "options": {"é": "007"}})],
    [("get_time", {})],
    [("write_file", {"path": "a b", "text": "\nx"}), ("get_time", {})],
]


def spelled(tokenizer, text):
    """The text as tokens of single characters, so that none is a marker."""
    return [token for letter in text for token in tokenizer.encode(letter, 9)]


def as_generated(tokenizer, reply):
    """The tokens of a reply with `VARIED_CALLS`. Its markup is tokens, but markers within a string are spelled out."""
    parts = re.split(r"(<tool_call> a .*?\|channel\|>)", reply)  # `_MARKERS`, however a template has escaped it
    encoded = (spelled(tokenizer, part) if at % 2 else tokenizer.encode(part, 9999) for at, part in enumerate(parts))
    return [token for part in encoded for token in part]


def calls_in(events, decode=json.loads):
    """The name and the arguments of each call in a reply's output events."""
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append((event.name, []))
        elif isinstance(event, ArgumentsDelta):
            calls[event.index][1].append(event.text)
    return [(name, decode("".join(pieces))) for name, pieces in calls]
