"""The tools of the Responses API, and their translation to the functions that a chat template takes."""

from typing import Any, Literal

from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.chat import tool_choice
from kvrelay.router.chat.tool_choice import MAX_TOOLS, AllowedTools, FunctionDefinition, NamedToolChoice, ToolChoice
from kvrelay.router.http import bodies
from kvrelay.router.http.bodies import Json
from kvrelay.router.openai.responses.items import CUSTOM_INPUT, Name, Typed, by_type, function_name, parse_typed

_UNSUPPORTED: bodies.Unsupported = {
    "function": (),  # as a chat has it
    "defer_loading": (False,),
    "async": (False,),
    "allowed_callers": (["direct"],),
}


class FunctionTool(Typed, tag="function"):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def definition(self, name: str) -> FunctionDefinition:
        return FunctionDefinition(name, self.description, self.parameters, self.strict or None)


class _AnyText(Typed, tag="text"):
    pass


class _InputGrammar(Typed, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Typed, tag="custom"):
    """A tool whose input is free text. Models are trained on functions, so it becomes one with a single string."""

    name: Name
    description: str | None = None
    format: _AnyText | _InputGrammar | None = None

    def definition(self, name: str) -> FunctionDefinition:
        """A regex is enforced. A Lark grammar is only shown, as no schema can hold a JSON string to it."""
        text, strict = {"type": "string", "description": "The tool's whole input, as plain text."}, None
        match self.format:
            case _InputGrammar(syntax="regex", definition=regex):
                text["pattern"], strict = f"^(?:{regex.removeprefix('^')})$", True
            case _InputGrammar(definition=grammar):
                text["description"] += f" It must follow this Lark grammar:\n{grammar}"
        schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return FunctionDefinition(name, self.description, schema | {"additionalProperties": False}, strict)


class Namespace(Typed, tag="namespace"):
    name: Name
    tools: list[Json]
    description: str = ""


_MEMBER_TYPES: dict[str, type[Any]] = by_type(FunctionTool, CustomTool)
_TOOL_TYPES: dict[str, type[Any]] = _MEMBER_TYPES | by_type(Namespace)


class CalledTool(Struct, frozen=True):
    """How a call of a function is given to the client."""

    name: str
    namespace: str | None
    is_custom: bool


class ToolSet:
    """A request's tools, as the functions of a chat. Hosted tools, such as `web_search`, are refused by name."""

    def __init__(self) -> None:
        self.functions: list[tool_choice.Tool] = []
        self.by_function: dict[str, CalledTool] = {}

    def add(self, tools: list[Json], place: str) -> list[object]:
        """Returns the tools as the response repeats them."""
        return [self._add(fields, f"{place}[{at}]", None) for at, fields in enumerate(tools)]

    def _add(self, fields: Json, place: str, namespace: Namespace | None) -> object:
        bodies.reject_unsupported(fields, _UNSUPPORTED, f"{place}.")
        tool = parse_typed(fields, _MEMBER_TYPES if namespace else _TOOL_TYPES, place)
        if isinstance(tool, Namespace):
            first = len(self.functions)
            members = [self._add(each, f"{place}.tools[{at}]", tool) for at, each in enumerate(tool.tools)]
            if members and tool.description:  # only once, as it may be long
                function = self.functions[first].function
                about = f"About the tools named {function_name(tool.name, '*')}: {tool.description}"
                function.description = "\n\n".join(filter(None, [function.description, about]))
            return {"type": "namespace", "name": tool.name, "description": tool.description, "tools": members}
        called = CalledTool(tool.name, namespace.name if namespace else None, isinstance(tool, CustomTool))
        if (name := function_name(called.namespace, called.name)) in self.by_function:
            raise RequestError(f"`{place}.name` is the name of an earlier tool, {name!r}")
        if len(self.functions) >= MAX_TOOLS:
            raise RequestError(f"`{place}` is beyond the limit of {MAX_TOOLS} tools")
        self.by_function[name] = called
        self.functions.append(tool_choice.Tool(tool.definition(name)))
        return tool


class _ChosenFunction(Typed, tag="function"):
    name: Name
    namespace: Name | None = None


class _ChosenCustomTool(_ChosenFunction, tag="custom"):
    pass


class _ChosenTools(Typed, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_ChosenFunction | _ChosenCustomTool]


_CHOICE_TYPES: dict[str, type[Any]] = by_type(_ChosenFunction, _ChosenCustomTool, _ChosenTools)


def parse_tool_choice(given: Literal["none", "auto", "required"] | Json) -> tuple[ToolChoice, object]:
    """Returns the choice as a chat has it, and as the response repeats it."""
    if isinstance(given, str):
        return given, given

    def named(chosen: _ChosenFunction) -> FunctionDefinition:
        return FunctionDefinition(function_name(chosen.namespace, chosen.name))

    choice = parse_typed(given, _CHOICE_TYPES, "tool_choice")
    if isinstance(choice, _ChosenTools):
        allowed = AllowedTools(choice.mode, [tool_choice.Tool(named(each)) for each in choice.tools])
        return NamedToolChoice(allowed_tools=allowed), choice
    return NamedToolChoice(function=named(choice)), choice
