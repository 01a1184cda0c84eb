"""Reply formats: how each family of models marks its reasoning and writes its tool calls, as data.

The parsers and the grammars in `router/chat/` are driven by these descriptions. The response parser of `transformers`
is not used, because it gives a call's arguments only once the call has ended, copies the whole reply for each token,
and works from regular expressions, from which no grammar can be built.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass, replace
from itertools import starmap
from typing import TYPE_CHECKING, Any, Literal, TypeVar

T = TypeVar("T")

to_json = json.JSONEncoder(ensure_ascii=False).encode  # `json.dumps` would make an encoder for each call

# Where a reply starts, relative to the reasoning. From "before", the model may skip its reasoning.
ReasoningStart = Literal["inside", "before", "after"]


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The tags around a model's reasoning.

    A format with a `header` divides the whole reply into messages, as Harmony does with its channels. The header of a
    message says whether it is reasoning (the group `reasoning`), a tool call (from the group `call` on), or text.
    """

    opener: str
    closer: str
    start: ReasoningStart = "before"  # unless the prompt ends in one of the tags
    header: str = ""  # a regular expression
    next_message: str = ""  # between a message's closer and the next one's opener
    text_opener: str = ""
    text_closer: str = ""
    text_ends_reply: bool = True  # a stop token follows the text at once, with no `text_closer`

    @property
    def markup(self) -> str:
        """All that the model writes around its reasoning and its text."""
        header = self.header.replace("\\", "")
        return " ".join((self.opener, self.closer, self.next_message, self.text_opener, self.text_closer, header))


THINK = ReasoningFormat("<think>", "</think>")
_ALWAYS_THINK = replace(THINK, start="inside")
_HARMONY_CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    header=r"(?:<\|start\|>assistant)?(?: ?(?P<call>to=functions\.)[^<]{0,300})?<\|channel\|>(?P<reasoning>analysis)?"
    r"[^<]{0,64}?(?:(?P<call>to=functions\.)[^<]{0,300})?(?:<\|constrain\|>[^<]{0,32})?<\|message\|>",
    next_message="<|start|>assistant",
    text_opener="<|channel|>final<|message|>",
    text_closer="<|end|>",
)
_MUSE_MESSAGES = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|>",
    header=r"(?:<\|start\|>assistant)?(?: ?to=(?:(?P<reasoning>self)|[^<]{1,300}))?<\|message\|>",
    next_message="<|start|>assistant",
    text_opener=" to=user<|message|>",
    text_closer="<|eom|>",
)
_INKLING_MESSAGES = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|>",
    header=r"(?:<\|message_model\|>)?(?:(?P<reasoning><\|content_thinking\|>)|<\|content_text\|>"
    r"|[^<\s]{0,256}(?=<\|content_invoke_tool_json\|>))",
    next_message="<|message_model|>",
    text_opener="<|content_text|>",
    text_closer="<|end_message|>",
    text_ends_reply=False,
)


def _command_sections(text: str) -> ReasoningFormat:
    return ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        header=rf"(?P<reasoning><\|START_THINKING\|>)|<\|START_{text}\|>",
        text_opener=f"<|START_{text}|>",
        text_closer=f"<|END_{text}|>",
        text_ends_reply=False,
    )


def _by_name(table: dict[str, T]) -> dict[str, T]:
    return {name: value for names, value in table.items() for name in names.split()}


# By the names that vLLM and SGLang give to their parsers. `auto` tries the formats in this order.
REASONING_FORMATS = _by_name(
    {
        "gpt-oss openai_gptoss": _HARMONY_CHANNELS,
        "muse muse_glimmer": _MUSE_MESSAGES,
        "inkling": _INKLING_MESSAGES,
        "cohere_command3": _command_sections("RESPONSE"),
        "cohere_command4": _command_sections("TEXT"),
        "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
        "minimax_m3 minimax-m3": ReasoningFormat("<mm:think>", "</mm:think>"),
        "qwen3 deepseek-v3 deepseek_v3 deepseek-v4 deepseek_v4 deepseek-v41 deepseek_v41 glm45 glm47 "
        "kimi_k2 mimo nemotron_3 nemotron_v3 poolside_v1 interns1 nanbeige": THINK,
        "deepseek-r1 deepseek_r1 qwen3-thinking minimax minimax_m2 olmo3 step3 step3p5": _ALWAYS_THINK,
        "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    }
)


@dataclass(frozen=True, slots=True)
class ParameterFormat:
    """How a format writes arguments one by one, in place of a JSON object.

    With an `end`, a string is written as it is, and only the tool's schema tells it from other values. Without one,
    values are literals, as in Python.
    """

    key: str  # all before the value, with `{key}`, and perhaps `{is_string}` for true or false
    end: str = ""
    separator: str = ""
    quote: str = ""  # the token around a literal string, which then has no escapes
    takes_cdata: bool = False  # a string may be wrapped in an XML CDATA section
    closing_tag: str = ""  # after `end`, with `{key}`
    item_key: str = ""  # if given, objects and arrays are nested parameters, and each item of an array has this key

    def render(self, key: str, value: object) -> str:
        before = self.key.replace("{is_string}", json.dumps(isinstance(value, str))).replace("{key}", key)
        if self.item_key and isinstance(value, dict | list):
            pairs = value.items() if isinstance(value, dict) else ((self.item_key, item) for item in value)
            value = "".join(starmap(self.render, pairs))
        written = value if self.end and isinstance(value, str) else self._literal(value)
        return before + written + self.end + self.closing_tag.replace("{key}", key)

    def _literal(self, value: object) -> str:
        if self.quote and isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if self.quote and isinstance(value, list):
            return f"[{','.join(map(self._literal, value))}]"
        if self.quote and isinstance(value, dict):
            return "{" + ",".join(self.render(key, item) for key, item in value.items()) + "}"
        return to_json(value)


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The tool call format of a family of models, spelled as they write it. The parser also takes other whitespace.

    A block of calls is `header`, `opener`, `lead`, the calls, `trail` and `closer`. A call is `head`, its arguments and
    `tail`. In `head` and `header`, `{name}` is the function's name, and `{index}` and `{id}` identify the call.
    """

    opener: str
    head: str = '{"name": "{name}", "arguments": '
    tail: str = "}"
    parameters: ParameterFormat | None = None  # None if the arguments are a JSON object
    lead: str = ""
    separator: str | None = None  # between the calls of a block; None if each call has a block of its own
    trail: str = ""
    closer: str = ""
    block_separator: str | None = "\n"  # None if a reply has only one block
    header: str = ""  # of a message that holds the block; the reasoning parser removes it
    head_pattern: str = ""  # a regular expression with `{name}`, if models write the head in several ways
    opener_is_optional: bool = False  # at the start of a reply, the opener may be missing
    lone_head: str = ""  # the start of a head, if models sometimes leave out the opener before it
    stop_token: str = ""  # ends a reply with calls, although a checkpoint may not list it
    ids: Literal["any", "short", "numbered"] = "any"  # as the template needs them in earlier messages

    @property
    def arguments_key(self) -> str:
        """The key of the arguments, if a call is one JSON object that also has the function's name."""
        return found[1] if (found := re.fullmatch(r'\{.*"\{name\}", ?"(\w+)": ?', self.head)) else ""

    @property
    def markup(self) -> str:
        """All that the model writes around the names and values in its calls."""
        inner = (self.parameters.key, self.parameters.end, self.parameters.quote) if self.parameters else ()
        around = (self.header, self.opener, self.lead, self.trail, self.closer, self.block_separator or "")
        return " ".join((*around, self.head, self.tail, *inner))

    def render(self, calls: list[tuple[str, Any]]) -> str:
        """The text that a model writes for these calls, each a function's name and its arguments."""
        written = [self._render_call(at, name, arguments) for at, (name, arguments) in enumerate(calls)]
        blocks = written if self.separator is None else [self.separator.join(written)]
        return (self.block_separator or "").join(
            f"{self.header.replace('{name}', name)}{self.opener}{self.lead}{block}{self.trail}{self.closer}"
            for (name, _), block in zip(calls, blocks, strict=False)
        )

    def new_id(self) -> str:
        return self.accepted_id(f"call_{secrets.token_hex(12)}")

    def accepted_id(self, call_id: str) -> str:
        """The id in a form that the template accepts: a conversation may have begun with another model."""
        return short_id(call_id) if self.ids == "short" else call_id

    def spelled_name(self, name: str) -> str:
        return to_json(name)[1:-1] if self.arguments_key else name

    def _render_call(self, index: int, name: str, arguments: Any) -> str:
        head = self.head.replace("{index}", str(index))
        if "{id}" in head:
            head = head.replace("{id}", short_id(str(index)))
        if (parameters := self.parameters) and isinstance(arguments, dict):
            written = parameters.separator.join(parameters.render(key, value) for key, value in arguments.items())
        else:
            written = to_json(arguments)
        return head.replace("{name}", self.spelled_name(name)) + written + self.tail


def short_id(call_id: str) -> str:
    """An id of nine letters and digits, as Mistral's templates demand."""
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _json_list(opener: str, closer: str = "") -> ToolCallFormat:
    return ToolCallFormat(opener, lead="[", separator=", ", trail="]", closer=closer, block_separator=None)


def _python_list(opener: str, closer: str = "") -> ToolCallFormat:
    return replace(_json_list(opener, closer), head="{name}(", tail=")", parameters=_KEYWORD_ARGUMENTS)


def _invocations(block: str, prefix: str = "", attribute: str = "") -> ToolCallFormat:
    """A block of `invoke` elements, which hold `parameter` elements."""
    return ToolCallFormat(
        f"<{block}>",
        f'<{prefix}invoke name="{{name}}">\n',
        f"</{prefix}invoke>",
        ParameterFormat(f'<{prefix}parameter name="{{key}}"{attribute}>', f"</{prefix}parameter>\n"),
        lead="\n",
        separator="\n",
        trail="\n",
        closer=f"</{block}>",
        block_separator=None,
    )


def _bars(text: str) -> str:
    """DeepSeek's tokens have full-width bars, and U+2581 for a space."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


def _dsml(block: str, space: str = "") -> ToolCallFormat:
    prefix = _bars("|DSML|") + space
    return _invocations(prefix + block, prefix, ' string="{is_string}"')


def _glm(gap: str) -> ToolCallFormat:
    parameters = ParameterFormat(f"<arg_key>{{key}}</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return ToolCallFormat(
        "<tool_call>", "{name}" + gap, "</tool_call>", parameters, block_separator=gap, stop_token="<|observation|>"
    )


_KEYWORD_ARGUMENTS = ParameterFormat("{key}=", separator=", ")
_WITH_PARAMETERS = '{"name": "{name}", "parameters": '

QWEN = ToolCallFormat("<tool_call>", lead="\n", trail="\n", closer="</tool_call>")
LLAMA = ToolCallFormat(
    "<|python_tag|>", _WITH_PARAMETERS, separator="; ", block_separator=None, opener_is_optional=True
)
MISTRAL = replace(_json_list("[TOOL_CALLS]"), ids="short")
_MISTRAL_ARGS = ToolCallFormat("[TOOL_CALLS]", "{name}[ARGS]", "", block_separator="", ids="short")
_QWEN_CODER = replace(
    QWEN,
    head="<function={name}>\n",
    tail="</function>",
    parameters=ParameterFormat("<parameter={key}>\n", "\n</parameter>\n"),
    lone_head="<function=",
)
_SEED = replace(
    _QWEN_CODER,
    opener="<seed:tool_call>",
    closer="</seed:tool_call>",
    parameters=ParameterFormat("<parameter={key}>", "</parameter>\n"),
)
_DEEPSEEK_V31 = ToolCallFormat(
    _bars("<|tool~calls~begin|>"),
    _bars("<|tool~call~begin|>{name}<|tool~sep|>"),
    _bars("<|tool~call~end|>"),
    separator="",
    closer=_bars("<|tool~calls~end|>"),
    block_separator=None,
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    head=_bars("<|tool~call~begin|>function<|tool~sep|>{name}\n```json\n"),
    tail=_bars("\n```<|tool~call~end|>"),
    separator="\n",
)
_KIMI = ToolCallFormat(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    separator="",
    closer="<|tool_calls_section_end|>",
    block_separator=None,
    ids="numbered",
)
_MINIMAX_PREFIX = "]<]minimax[>["
_MINIMAX_M3 = ToolCallFormat(
    f"{_MINIMAX_PREFIX}<tool_call>",
    _MINIMAX_PREFIX + '<invoke name="{name}">',
    f"{_MINIMAX_PREFIX}</invoke>",
    ParameterFormat(_MINIMAX_PREFIX + "<{key}>", _MINIMAX_PREFIX, closing_tag="</{key}>", item_key="item"),
    lead="\n",
    separator="\n",
    trail="\n",
    closer=f"{_MINIMAX_PREFIX}</tool_call>",
    block_separator=None,
)
_GEMMA = ToolCallFormat(
    "<|tool_call>",
    "call:{name}{",
    "}",
    ParameterFormat("{key}:", separator=",", quote='<|"|>'),
    closer="<tool_call|>",
    block_separator="",
    stop_token="<|tool_response>",
)
_HARMONY = ToolCallFormat(
    "to=functions",
    ".{name} <|constrain|>json<|message|>",
    "",
    block_separator=None,
    header="<|channel|>commentary ",
    head_pattern=r"\.{name}(?:\s[^<]{0,32})?(?:<\|channel\|>[^<]{0,32})?(?:<\|constrain\|>[^<]{0,32})?<\|message\|>",
    stop_token="<|call|>",
)
_MUSE = replace(
    _invocations("atem:function_calls", "atem:"),
    separator=None,
    block_separator="<|eom|><|start|>assistant",
    header=" to={name}<|message|>",
)
_INKLING = ToolCallFormat(
    "<|content_invoke_tool_json|>",
    '{"name":"{name}","args":',
    trail="<|end_message|>",
    block_separator="<|message_model|>",
    header="{name}",
)
_COMMAND = replace(
    _json_list("<|START_ACTION|>", "<|END_ACTION|>"),
    head='{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',
    lead="[\n    ",
    separator=",\n    ",
    trail="\n]",
)
_COMMAND_R = replace(
    _COMMAND, opener="Action:", head='{"tool_name": "{name}", "parameters": ', lead="\n```json\n[\n    ", closer="```"
)
_MINICPM = ToolCallFormat(
    "<function", ' name="{name}">', "</function>", ParameterFormat('<param name="{key}">', "</param>", takes_cdata=True)
)
_OLMO = replace(_python_list("<function_calls>", "</function_calls>"), lead="", separator="\n", trail="")
_GIGACHAT = ToolCallFormat("<|function_call|>", block_separator=None)

# By the names that vLLM and SGLang give to their parsers. Of a name's formats, the chat template picks one.
TOOL_CALL_FORMATS: dict[str, tuple[ToolCallFormat, ...]] = _by_name(
    {
        "qwen25 qwen hermes granite4": (QWEN,),
        "llama3 llama3_json llama4_json": (LLAMA,),
        "mistral": (MISTRAL, _MISTRAL_ARGS, replace(_MISTRAL_ARGS, head="{name}[CALL_ID]{id}[ARGS]")),
        "qwen3_coder qwen3_xml mimo step3p5 nanbeige": (_QWEN_CODER,),
        "seed_oss": (_SEED,),
        "glm45 glm": (_glm("\n"), _glm("")),
        "glm47 poolside_v1": (_glm(""), _glm("\n")),
        "deepseek_v3 deepseekv3": (_DEEPSEEK_V3,),
        "deepseek_v31 deepseekv31": (_DEEPSEEK_V31,),
        "deepseek_v32 deepseekv32": (_dsml("function_calls"),),
        "deepseek_v4 deepseekv4": (_dsml("tool_calls"), _dsml("calls", " ")),
        "deepseek_v41 deepseekv41": (_dsml("calls", " "),),
        "kimi_k2": (_KIMI,),
        "minimax_m2 minimax-m2": (_invocations("minimax:tool_call"),),
        "minimax_m3 minimax-m3": (_MINIMAX_M3,),
        "gemma4": (_GEMMA,),
        "openai gpt-oss": (_HARMONY,),
        "muse muse_glimmer": (_MUSE,),
        "inkling": (_INKLING,),
        "cohere_command3 cohere_command4": (_COMMAND, _COMMAND_R),
        "granite": (_json_list("<|tool_call|>"),),
        "nemotron_json": (_json_list("<TOOLCALL>", "</TOOLCALL>"),),
        "phi4_mini_json": (replace(_json_list("functools["), lead=""),),
        "longcat": (replace(QWEN, opener="<longcat_tool_call>", closer="</longcat_tool_call>"),),
        "minimax": (
            replace(QWEN, opener="<tool_calls>", separator="\n", closer="</tool_calls>", block_separator=None),
        ),
        "jamba hunyuan_a13b": (_json_list("<tool_calls>", "</tool_calls>"),),
        "apertus apertus2509": (replace(_json_list("<|tools_prefix|>", "<|tools_suffix|>"), head='{"{name}": '),),
        "gigachat3": (_GIGACHAT, replace(_GIGACHAT, opener="function call<|role_sep|>", lead="\n")),
        "functionary": (ToolCallFormat("<function=", "{name}>", "</function>", block_separator=""),),
        "minicpm5": (_MINICPM,),
        "lfm2": (_python_list("<|tool_call_start|>", "<|tool_call_end|>"),),
        "olmo3": (_OLMO,),
        "pythonic llama4_pythonic": tuple(
            replace(_python_list(*tags), opener_is_optional=True)
            for tags in (("<|python_start|>", "<|python_end|>"), ("<|python_tag|>", ""))
        ),
    }
)
ALL_TOOL_CALL_FORMATS = tuple(dict.fromkeys(each for formats in TOOL_CALL_FORMATS.values() for each in formats))

if TYPE_CHECKING:
    ReasoningParserName = str
    ToolCallParserName = str
else:
    ReasoningParserName = Literal[tuple(REASONING_FORMATS)]
    ToolCallParserName = Literal[tuple(TOOL_CALL_FORMATS)]
