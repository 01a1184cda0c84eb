"""A request's `tools` and `tool_choice`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError

MAX_TOOLS = 512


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
