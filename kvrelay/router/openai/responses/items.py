"""The items of the Responses API, in which a conversation is written, and their translation to chat messages."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.chat.capabilities import ReasoningEffort
from kvrelay.router.chat.request import CalledFunction, ChatMessage, MessageToolCall, ReasoningDetail
from kvrelay.router.http import bodies
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.shared_fields import UNSUPPORTED_IN_OTHER_MESSAGES
from kvrelay.router.media.inputs import ContentPart, MediaSource, TranslatedMediaPart

_T = TypeVar("_T")

CUSTOM_INPUT = "input"  # A custom tool is a function to the model, and this is its one parameter.
TOOL_SEARCH = "tool_search"  # the function that stands for the tool of this type
DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the tools that are in no other
MAX_NAME_CHARACTERS = 120  # of a tool or a namespace

_REASONING_MARK = "kvrelay:"  # starts our own `encrypted_content`

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARACTERS)]
_CalledName = Annotated[str, Meta(max_length=256)]  # each output of the call repeats it


class Typed(Struct, tag_field="type", omit_defaults=True, kw_only=True):
    """An object whose `type` says which fields it has."""


def parse_typed(fields: Json, kinds: Mapping[str, type[_T]], place: str, default: str | None = None) -> _T:
    """Validates an object against the struct for its `type`. Any other type is refused by name. A null is unset."""
    name = fields.get("type") or default
    if not (isinstance(name, str) and name in kinds):
        raise RequestError(f"`{place}.type` is {str(name)[:100]!r}, which is not supported; use {', '.join(kinds)}")
    given = {key: value for key, value in fields.items() if value is not None}
    return bodies.convert(given | {"type": name}, kinds[name], place)


def by_type(*kinds: type[_T]) -> dict[str, type[_T]]:
    return {kind.__struct_config__.tag: kind for kind in kinds}  # type: ignore[attr-defined]


def function_name(namespace: str | None, name: str) -> str:
    """The name under which the model knows a tool. Some call formats give a dot a meaning, so none is used."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != DEFAULT_NAMESPACE else name


class Part(Struct, omit_defaults=True):
    """One part of a message, of a tool's output, or of reasoning."""

    type: Literal["input_text", "output_text", "text", "refusal", "input_image", "reasoning_text", "summary_text"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None
    file_id: None = None  # There is no Files API.

    def __post_init__(self) -> None:
        needed = {"input_image": "image_url", "refusal": "refusal"}.get(self.type, "text")
        if [name for name in ("text", "refusal", "image_url") if getattr(self, name) is not None] != [needed]:
            raise ValueError(f"a part of type `{self.type}` needs `{needed}`, and no other content")

    def for_chat(self, place: str) -> ContentPart:
        if self.type != "input_image":
            return ContentPart("text", self.text or self.refusal or "")
        source = MediaSource(self.image_url, "high" if self.detail == "original" else self.detail)
        return TranslatedMediaPart(type="image_url", image_url=source, field=f"{place}.image_url")


class Message(Typed, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]
    id: str | None = None
    phase: Literal["commentary", "final_answer"] | None = None  # Chat templates tell the two apart by the calls.


class _AgentText(Typed, tag="input_text"):
    text: str


class _AgentPayload(Typed, tag="encrypted_content"):
    """An argument of the sender's tool call. OpenAI's server would have encrypted it, but here it is plain text."""

    text: str = msgspec.field(name="encrypted_content")


class _AgentMessage(Typed, tag="agent_message"):
    """A message between Codex's agents, whose text names the sender. It is taken as a user's message."""

    content: list[_AgentText | _AgentPayload]
    id: str | None = None


class Reasoning(Typed, tag="reasoning"):
    summary: list[Part] = []
    content: list[Part] | None = None
    encrypted_content: str | None = None
    id: str | None = None

    @property
    def text(self) -> str:
        """The fullest form that the client has sent back. Another server's `encrypted_content` cannot be read."""
        if not self.content and (self.encrypted_content or "").startswith(_REASONING_MARK):
            with suppress(ValueError):
                return b64decode((self.encrypted_content or "").removeprefix(_REASONING_MARK)).decode()
        return "\n\n".join(part.text or "" for part in self.content or self.summary)


def encode_reasoning(text: str) -> str:
    """The `encrypted_content` of a reasoning item. It is only encoded, as the item shows the same text."""
    return _REASONING_MARK + b64encode(text.encode()).decode()


class FunctionCall(Typed, tag="function_call"):
    call_id: str
    name: _CalledName
    arguments: str
    namespace: _CalledName | None = None
    id: str | None = None


class CustomToolCall(Typed, tag="custom_tool_call"):
    call_id: str
    name: _CalledName
    input: str
    namespace: _CalledName | None = None
    id: str | None = None

    @property
    def arguments(self) -> str:
        return msgspec.json.encode({CUSTOM_INPUT: self.input}).decode()


class FunctionCallOutput(Typed, tag="function_call_output"):
    output: str | list[Part]
    call_id: str | None = None
    id: str | None = None


class CustomToolCallOutput(FunctionCallOutput, tag="custom_tool_call_output"):
    pass


class ToolSearchCall(Typed, tag="tool_search_call"):
    """A call of the client's own search for tools."""

    call_id: str
    execution: Literal["client"]
    arguments: str | Json
    id: str | None = None

    name: ClassVar[str] = TOOL_SEARCH
    namespace: ClassVar[None] = None


class ToolSearchOutput(Typed, tag="tool_search_output"):
    """The tools that a search has found. They join the request's `tools`."""

    call_id: str
    tools: list[Json]
    id: str | None = None

    @property
    def output(self) -> str:
        names = ", ".join(str(tool.get("name"))[:MAX_NAME_CHARACTERS] for tool in self.tools)
        return f"Added to your tools: {names}" if names else "No tool was found."


class AdditionalTools(Typed, tag="additional_tools"):
    """Tools that are declared within the conversation. They join the request's `tools`."""

    tools: list[Json]
    id: str | None = None


class _ReasoningUpdate(Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None


class ConfigurationUpdate(Typed, tag="configuration_update", forbid_unknown_fields=True):
    """Replaces `reasoning.effort` for the rest of the conversation."""

    reasoning: _ReasoningUpdate
    id: str | None = None


class ItemReference(Typed, tag="item_reference"):
    """Stands for an output item of a stored response."""

    id: str


_Call = FunctionCall | CustomToolCall | ToolSearchCall
_CallOutput = FunctionCallOutput | CustomToolCallOutput | ToolSearchOutput
Item = Message | Reasoning | _Call | _CallOutput | AdditionalTools | ConfigurationUpdate

_ITEM_TYPES: dict[str, type[Any]] = by_type(*Item.__args__, ItemReference, _AgentMessage)


def parse_item(fields: Json, place: str) -> Item | ItemReference:
    """A message and a reference may leave out their `type`."""
    default = "item_reference" if fields.keys() <= {"id", "type"} else "message"
    item: Item | ItemReference | _AgentMessage = parse_typed(fields, _ITEM_TYPES, place, default)
    if isinstance(item, Message):
        bodies.reject_unsupported(fields, UNSUPPORTED_IN_OTHER_MESSAGES, f"{place}.")
    elif isinstance(item, _AgentMessage):
        return Message(role="user", content=[Part("input_text", part.text) for part in item.content], id=item.id)
    return item


def chat_messages(items: Iterable[tuple[str, Item]]) -> list[ChatMessage]:
    """Translates items, each with its place in the request. The items of one reply become one assistant message."""
    messages: list[ChatMessage] = []
    called: dict[str | None, str | None] = {None: None}  # the function of each call id
    for place, item in items:
        match item:
            case Message(role="assistant"):
                if isinstance(item.content, list) and any(part.type == "input_image" for part in item.content):
                    raise RequestError(f"`{place}.content` has an image, which an assistant's message cannot have")
                _append_content(_reply_to_extend(messages), _chat_content(item.content, place))
            case Message():
                messages.append(ChatMessage(item.role, _chat_content(item.content, f"{place}.content")))
            case Reasoning() if text := item.text:
                reply = _reply_to_extend(messages)
                details = reply.reasoning_details = reply.reasoning_details or []
                details.append(ReasoningDetail(f"\n\n{text}" if details else text))
            case FunctionCall() | CustomToolCall() | ToolSearchCall():
                reply = _reply_to_extend(messages, with_call=True)
                name = called[item.call_id] = function_name(item.namespace, item.name)
                reply.tool_calls = reply.tool_calls or []
                reply.tool_calls.append(MessageToolCall(CalledFunction(name, item.arguments), item.call_id))
            case FunctionCallOutput() | ToolSearchOutput():
                if item.call_id not in called:
                    raise RequestError(f"`{place}.call_id` is not that of an earlier tool call")
                content = _chat_content(item.output, f"{place}.output")
                messages.append(ChatMessage("tool", content, name=called[item.call_id], tool_call_id=item.call_id))
    return _with_results_in_call_order(messages)


def _with_results_in_call_order(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Many templates render no ids, so the model pairs a reply's calls with their results by position."""
    ordered: list[ChatMessage] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results and ordered:
            positions = {call.id: at for at, call in enumerate(ordered[-1].tool_calls or ())}
            ordered += sorted(run, key=lambda result: positions.get(result.tool_call_id, len(positions)))
        else:
            ordered += run
    return ordered


def with_later_instructions_as_user(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Makes each system or developer message after the start a part of the user's turn at its place."""
    start = len([*takewhile(lambda message: message.role in ("system", "developer"), messages)])
    rewritten = messages[:start]
    for is_reply, group in groupby(messages[start:], lambda message: message.role in ("assistant", "tool")):
        run = [*group]
        if is_reply or all(message.role == "user" for message in run):
            rewritten += run
            continue
        rewritten.append(ChatMessage("user"))
        for message in run:
            _append_content(rewritten[-1], message.content or "")
    return rewritten


def _append_content(message: ChatMessage, content: str | list[ContentPart]) -> None:
    if not isinstance(message.content, list):
        message.content = []
    message.content += [ContentPart("text", content)] if isinstance(content, str) else content


def _reply_to_extend(messages: list[ChatMessage], with_call: bool = False) -> ChatMessage:
    """The assistant message that the next item belongs to. Its text ends a reply, unless the reply has tool calls."""
    last = messages[-1] if messages else None
    if not (last and last.role == "assistant" and (with_call or last.tool_calls or last.content is None)):
        messages.append(ChatMessage("assistant"))
    return messages[-1]


def _chat_content(content: str | list[Part], place: str) -> str | list[ContentPart]:
    return content if isinstance(content, str) else [part.for_chat(f"{place}[{at}]") for at, part in enumerate(content)]


def listed_item(item: Item) -> Json:
    """An item as `input_items` lists it: with the fields that are optional only in a request."""
    fields: Json = {"status": "completed"} | msgspec.to_builtins(item)
    match item:
        case Message():
            parts = [Part("input_text", item.content)] if isinstance(item.content, str) else item.content
            fields["content"] = [_listed_part(part, is_output=item.role == "assistant") for part in parts]
        case FunctionCallOutput(output=list(parts)):
            fields["output"] = [_listed_part(part, is_output=False) for part in parts]
        case Reasoning():
            fields.setdefault("summary", [])
        case ToolSearchOutput():
            fields["execution"] = "client"
        case AdditionalTools():
            fields["role"] = "developer"
            del fields["status"]
        case ConfigurationUpdate():
            del fields["status"]
    return fields


def _listed_part(part: Part, is_output: bool) -> Json:
    if part.type == "input_image":
        return {"type": "input_image", "image_url": part.image_url, "detail": part.detail or "auto"}
    kind: Json = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
    return kind | {"text": part.text or part.refusal or ""}
