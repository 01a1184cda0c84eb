"""A request's `tools` and `tool_choice`, and the grammar that holds the model to them."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS
from kvrelay.router.chat.tool_call_parser import ToolCallFormat
from kvrelay.router.grammar import lark

MAX_TOOLS = 512

_TEXT_THAT_IS_NO_OBJECT = r"TEXT: /\s*([^{\s](?s:.*))?/"
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_ARGUMENTS = lark.json({"type": "object"})
_OTHER_RULES_CHARACTERS = 2048  # an upper bound on the rules around the calls, those for reasoning included


class FunctionDefinition(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: FunctionDefinition
    type: Literal["function"] | None = None


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Tools


class NamedToolChoice(Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: FunctionDefinition | None = None
    allowed_tools: AllowedTools | None = None


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


@dataclass(frozen=True, slots=True)
class ToolSelection:
    """The functions that the model may call in this reply, as `tool_choice` and `parallel_tool_calls` decide."""

    functions: list[FunctionDefinition]
    is_required: bool  # the reply must have a call
    is_single: bool  # the reply may have at most one

    @property
    def needs_grammar(self) -> bool:
        return self.is_required or self.is_single or any(function.strict for function in self.functions)


def select_tools(tools: list[Tool], choice: ToolChoice, parallel: bool) -> ToolSelection | None:
    """Validates `tool_choice` against `tools`. None if no tool may be called."""
    declared = {tool.function.name: tool.function for tool in tools}
    if len(declared) < len(tools):
        raise RequestError("two of `tools` have the same name")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if isinstance(choice, str):
        names, mode = list(declared), choice
    elif choice.allowed_tools:
        names, mode = [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
    else:
        names, mode, parallel = [choice.function.name] if choice.function else [], "required", False
    if not names:
        raise RequestError("`tool_choice` leaves no function of `tools` to call")
    if unknown := set(names) - declared.keys():
        raise RequestError(f"`tool_choice` names {min(unknown)!r}, which is not in `tools`")
    return ToolSelection([declared[name] for name in dict.fromkeys(names)], mode == "required", not parallel)


def tool_call_grammar(
    selection: ToolSelection, call_format: ToolCallFormat, answer: str | None, markers: lark.Markers
) -> str:
    """The Lark grammar that enforces `tool_choice`. `answer` constrains a reply without calls, if given.

    A required call must come first: a model that may write text before it, but may not stop, runs to its token limit.
    """
    opener = lark.literal(call_format.opener, markers)
    closing = lark.literal(call_format.trail + call_format.closer, markers)
    # Some of Mistral's tokenizers put a space before the bracket.
    lead = '" "? "["' if call_format.lead == "[" else lark.literal(call_format.lead, markers)
    room = MAX_GRAMMAR_CHARACTERS - _OTHER_RULES_CHARACTERS - len(answer or "")
    more = f"({lark.quoted(call_format.separator)} call)*" if call_format.separator and not selection.is_single else ""
    has_more_blocks = not (call_format.separator or selection.is_single)
    rules = [
        f"block: {lead} call {more} {closing}",
        f"blocks: {opener} block " + (rf'("\n" {opener} block)*' if has_more_blocks else ""),
        f"call: {_any_call_rule(selection, call_format, room)}",
    ]
    bare = " | block" if call_format.opener_is_optional else ""
    if selection.is_required:
        return "\n".join([f"start: blocks{bare}", *rules])
    if answer:
        return "\n".join(["start: blocks | answer", *rules, lark.nested("answer", answer)])
    start = "(text block)* TEXT" if call_format.closer and not selection.is_single else f"TEXT | text block{bare}"
    text = _TEXT_THAT_IS_NO_OBJECT if call_format.opener_is_optional else lark.TEXT
    return "\n".join([f"start: {start}", *rules, lark.text_until("text", call_format.opener, markers), text])


def _any_call_rule(selection: ToolSelection, call_format: ToolCallFormat, room: int) -> str:
    """The rule for one call. A required call follows even a non-strict tool's schema, if that fits in `room`."""
    lark.within_limit(lark.quoted([each.parameters for each in selection.functions if each.strict]))
    calls = [
        _call_rule(each, call_format, lark.json(_arguments_schema(each)) if each.strict else _ANY_ARGUMENTS)
        for each in selection.functions
    ]
    room -= len(" | ".join(calls))
    for at, function in enumerate(selection.functions):
        if selection.is_required and not function.strict:
            with suppress(ValueError, RecursionError):
                schema = lark.quoted(_arguments_schema(function))
                if len(schema) > room:
                    continue
                room -= len(schema)  # also if it fails, so that the work is bounded
                call = _call_rule(function, call_format, lark.json(schema, is_strict=False))
                if (growth := len(call) - len(calls[at]) - len(schema)) <= room:
                    calls[at], room = call, room - growth
    return " | ".join(calls)


def _call_rule(function: FunctionDefinition, call_format: ToolCallFormat, arguments: str) -> str:
    head = f'{{"name": {lark.quoted(function.name)}, "{call_format.arguments_key}": '
    return f'{lark.quoted(head)} {arguments} "}}"'


def _arguments_schema(function: FunctionDefinition) -> dict[str, Any]:
    """The JSON schema of a function's arguments, which are always an object, even if its own would allow null."""
    schema = {key: value for key, value in (function.parameters or {}).items() if not key.endswith("nullable")}
    if function.strict and "object" not in str(schema.get("type", "object")).lower():
        raise ValueError(f"the `parameters` of {function.name!r} are not of the type object")
    is_empty = not any(value for key, value in schema.items() if key not in ("type", "title", "description"))
    return _NO_ARGUMENTS if is_empty and schema.get("additionalProperties") != {} else schema | {"type": "object"}
