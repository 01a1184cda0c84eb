"""The body of `/v1/messages` and `/v1/messages/count_tokens`, and the fields in it that are refused."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Priority
from kvrelay.protocol.sampling_params import Count, Penalty
from kvrelay.router.chat import request as chat
from kvrelay.router.chat.tool_choice import MAX_TOOLS
from kvrelay.router.generation import options
from kvrelay.router.http import bodies, shared_fields
from kvrelay.router.http.bodies import Json

Effort = Literal["low", "medium", "high", "xhigh", "max"]
_ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
_StopSequence = Annotated[str, Meta(max_length=options.MAX_STOP_CHARACTERS)]


class TextBlock(Struct, tag="text"):
    text: str


class Base64Source(Struct, tag="base64"):
    data: str  # whose own bytes say what its media type is


class UrlSource(Struct, tag="url"):
    url: str


class ImageTransformations(Struct):
    oversized_image: Literal["downsize"] | None = None


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource
    transformations: ImageTransformations | None = None


class PlainTextSource(Struct, tag="text"):
    data: str


class ContentSource(Struct, tag="content"):
    content: str | list[TextBlock | ImageBlock]


class Citations(Struct):
    enabled: bool | None = None


class DocumentBlock(Struct, tag="document"):
    source: PlainTextSource | ContentSource | Base64Source | UrlSource  # the last two are PDFs, which are refused
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: Citations | None = None


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """A result of the client's own tool search. It loads a tool that has `defer_loading`."""

    tool_name: _ToolName


InputBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[InputBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: _ToolName  # each result of the call repeats it
    input: Json


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Encrypted reasoning, which only the model that wrote it can use."""


class ToolDefinition(Struct):
    name: _ToolName | None = None  # only a toolset has none
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class ToolByName(Struct, tag="tool_reference"):
    name: _ToolName


class ToolByDefinition(Struct, tag="tool_definition"):
    definition: ToolDefinition


class ToolAdditionBlock(Struct, tag="tool_addition"):
    tool: ToolByName | ToolByDefinition


class ToolRemovalBlock(Struct, tag="tool_removal"):
    tool: ToolByName


class TurnConfig(Struct):
    effort: Effort | None = None


class UserTurn(Struct, tag="user", tag_field="role"):
    content: str | list[InputBlock | ToolResultBlock]


class AssistantTurn(Struct, tag="assistant", tag_field="role"):
    content: str | list[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock]


class SystemTurn(Struct, tag="system", tag_field="role"):
    content: str | list[TextBlock | ToolAdditionBlock | ToolRemovalBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ToolChoiceConfig(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: _ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: None = None


class ContextEdit(Struct):
    type: str
    keep: Any = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class ChatOptions(Struct, kw_only=True):
    """The fields that go into `ChatRequest` as they are. Those after `top_k` are not Anthropic's."""

    model: str | None = None
    temperature: options.Temperature | None = None
    top_p: options.TopP | None = None
    top_k: options.TopK | None = None
    min_p: options.MinP | None = None
    seed: int | None = None
    repetition_penalty: options.RepetitionPenalty | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    ignore_eos: bool = False
    chat_template_kwargs: Json = {}
    lora_path: shared_fields.LoraPath = ""
    priority: Priority = 0
    cache_salt: shared_fields.CacheSalt = ""


class CountTokensRequest(ChatOptions, kw_only=True):
    messages: Annotated[list[UserTurn | AssistantTurn | SystemTurn], Meta(min_length=1, max_length=chat.MAX_MESSAGES)]
    system: str | list[TextBlock] = ""
    tools: Annotated[list[ToolDefinition], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceConfig | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    context_management: ContextManagement | None = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]
    stop_sequences: Annotated[list[_StopSequence], Meta(max_length=options.MAX_STOPS)] = []
    stream: bool = False


def _unsupported() -> bodies.Unsupported:
    """Anthropic's hosted features, and every option of the chat API that this body lacks."""
    chat_fields = {
        field.name: (field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory(),)
        for field in msgspec.structs.fields(chat.ChatRequest)
        if field.name != "stream_options"
    }
    hosted = {"container": (), "compaction": (), "resumption": ({"type": "disabled"},)}
    table = {**chat.UNSUPPORTED, **dict.fromkeys(shared_fields.CHAT_ALIASES, ()), **chat_fields, **hosted}
    return {name: neutral for name, neutral in table.items() if name not in MessagesRequest.__struct_fields__}


_UNSUPPORTED = _unsupported()
_UNSUPPORTED_IN_NESTED: shared_fields.NestedUnsupported = {
    ("messages",): shared_fields.UNSUPPORTED_IN_OTHER_MESSAGES,
    ("thinking",): {"effort": ()},  # SGLang's name for `output_config.effort`
}
_Body = TypeVar("_Body", bound=CountTokensRequest)


class ThreadUnsupported(RequestError):
    """The SDK's tool runner first asks the server to keep the conversation, and on this error goes on without."""


def parse_body(fields: Json, kind: type[_Body]) -> _Body:
    if fields.get("thread") is not None:
        raise ThreadUnsupported("`thread` is not supported: send the whole conversation without it")
    chat.check_message_count(fields)
    body = bodies.parse(fields, kind, _UNSUPPORTED)
    shared_fields.reject_nested(fields, body, _UNSUPPORTED_IN_NESTED)
    return body
