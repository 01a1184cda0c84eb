"""The tools of the Responses API, and their translation to the functions that a chat template takes."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.chat import tool_choice
from kvrelay.router.chat.tool_choice import MAX_TOOLS, AllowedTools, FunctionDefinition, NamedToolChoice, ToolChoice
from kvrelay.router.http import bodies
from kvrelay.router.http.bodies import Json
from kvrelay.router.openai.responses.items import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    Name,
    Typed,
    by_type,
    function_name,
    parse_typed,
)

_UNSUPPORTED: bodies.Unsupported = {
    **dict.fromkeys(["function", "custom"], ()),  # as a chat has them
    **dict.fromkeys(["input_schema", "input_examples", "arguments"], ({}, [])),  # as other APIs have them
    "async": (False,),
    "allowed_callers": (["direct"],),
}
_UNSUPPORTED_IN_TOOLS: bodies.Unsupported = {**_UNSUPPORTED, "defer_loading": (False,)}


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


class ToolSearch(Typed, tag="tool_search"):
    """A search that the client runs, and whose result adds tools. A search on the server would be a hosted tool."""

    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None

    name: ClassVar[str] = TOOL_SEARCH

    def definition(self, name: str) -> FunctionDefinition:
        return FunctionDefinition(name, self.description, self.parameters)


_MEMBER_TYPES: dict[str, type[Any]] = by_type(FunctionTool, CustomTool)
_TOOL_TYPES: dict[str, type[Any]] = _MEMBER_TYPES | by_type(Namespace, ToolSearch)


class CalledTool(Struct, frozen=True):
    """How a call of a function is given to the client."""

    name: str
    namespace: str | None
    kind: type[FunctionTool | CustomTool | ToolSearch]


class ToolSet:
    """A request's tools, as the functions of a chat. Hosted tools, such as `web_search`, are refused by name."""

    def __init__(self, declared: list[Json]) -> None:
        self.functions: dict[str, FunctionDefinition] = {}  # these two by the name that the model calls
        self.called: dict[str, CalledTool] = {}
        self._first_tools: dict[str, str] = {}  # of each namespace
        self._is_loading = False
        self.declared = self._add_all(declared, "tools", None)  # as the response repeats them

    def load(self, tools: list[Json], place: str) -> None:
        """Adds the tools of an item. One that the conversation already has is replaced."""
        self._is_loading = True
        self._add_all(tools, place, None)

    def _add_all(self, tools: list[Json], place: str, namespace: Namespace | None) -> list[object]:
        return [self._add(fields, f"{place}[{at}]", namespace) for at, fields in enumerate(tools)]

    def _add(self, fields: Json, place: str, namespace: Namespace | None) -> object:
        bodies.reject_unsupported(fields, _UNSUPPORTED if self._is_loading else _UNSUPPORTED_IN_TOOLS, f"{place}.")
        if fields.get("type") == "web_search":
            hint = 'in Codex, set web_search = "disabled"'  # which it sends by default
            raise RequestError(f"`{place}.type` is 'web_search', a hosted tool, which is not supported; {hint}")
        tool = parse_typed(fields, _MEMBER_TYPES if namespace else _TOOL_TYPES, place)
        if isinstance(tool, Namespace):
            members = self._add_all(tool.tools, f"{place}.tools", tool)
            return {"type": "namespace", "name": tool.name, "description": tool.description, "tools": members}
        called = CalledTool(tool.name, namespace.name if namespace else None, type(tool))
        name = function_name(called.namespace, called.name)
        if name in self.called and not (self._is_loading and self.called[name] == called):
            raise RequestError(f"`{place}.name` is the name of an earlier tool, {name!r}")
        self.called[name], self.functions[name] = called, tool.definition(name)
        if len(self.functions) > MAX_TOOLS:
            raise RequestError(f"`{place}` is beyond the limit of {MAX_TOOLS} tools")
        # A namespace's description may be long, so only its first tool has it.
        if namespace and namespace.description and self._first_tools.setdefault(namespace.name, name) == name:
            about = f"About the tools named {function_name(namespace.name, '*')}: {namespace.description}"
            self.functions[name].description = "\n\n".join(filter(None, [tool.description, about]))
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
