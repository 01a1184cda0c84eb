"""`ResponsesRequest`: the body of `/v1/responses`, its translation to a `ChatRequest`, and the dialect's errors."""

import re
from dataclasses import dataclass
from itertools import dropwhile
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from kvrelay.protocol.errors import MalformedRequest, PromptTooLong, RequestError
from kvrelay.protocol.sampling_params import MAX_TOP_LOGPROBS
from kvrelay.router.chat.capabilities import ChatCapabilities, ReasoningEffort
from kvrelay.router.chat.request import MAX_MESSAGES, ChatMessage, ChatRequest, parse_chat
from kvrelay.router.chat.tool_choice import Tool
from kvrelay.router.grammar.structured_output import ResponseFormat
from kvrelay.router.http import bodies
from kvrelay.router.http.bodies import MAX_BODY_BYTES, Json
from kvrelay.router.http.responses import openai_error
from kvrelay.router.openai.responses.items import (
    AdditionalTools,
    ConfigurationUpdate,
    Item,
    ItemReference,
    Message,
    ToolSearchOutput,
    chat_messages,
    parse_item,
    with_later_instructions_as_user,
)
from kvrelay.router.openai.responses.tools import CalledTool, ToolSet, parse_tool_choice

MAX_ITEMS = 2**13  # of a conversation, with those of earlier responses

_UNSUPPORTED: bodies.Unsupported = {
    **dict.fromkeys(["conversation", "prompt", "background_options", "moderation", "prompt_logprobs"], ()),
    **dict.fromkeys(["background", "logprobs", "echo", "return_hidden_states", "enable_response_messages"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["context_management", "previous_input_messages"], ([],)),
    "truncation": ("disabled",),
    "n": (1,),
}
_UNSUPPORTED_IN_OBJECTS: dict[str, bodies.Unsupported] = {
    "reasoning": {"mode": ("standard",), "experimental": ({},), "enabled": (), "max_tokens": (), "exclude": (False,)},
    "prompt_cache_options": {"prewarm": (False,)},
}

# The fields of a chat that have another name here.
_OUR_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}
_CHAT_NAMES = re.compile(rf"`({'|'.join(_OUR_NAMES)})`")

_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_NO_MESSAGES = [{"role": "user"}]  # lets a chat's other fields be validated

_Label = Annotated[str, Meta(max_length=512)]
_Summary = Literal["auto", "concise", "detailed"]
_Include = Literal[
    "reasoning.encrypted_content",
    "message.output_text.logprobs",
    "message.input_image.image_url",
    # These add to the items of hosted tools, of which there are none.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class TextFormat(Struct, omit_defaults=True):
    """Structured output. A schema is enforced whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"]
    name: _Label | None = None
    schema: Json | None = None
    strict: bool | None = None
    description: str | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise ValueError("`schema` must be given with the type json_schema, and only with that")
        if self.schema is not None and self.name is None:
            self.name = "response"


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Struct):
    effort: ReasoningEffort | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None  # the earlier name of `summary`
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class ResponsesRequest(Struct, kw_only=True):
    """The fields of the Responses API. Any other field means what it does in a chat, such as `temperature`."""

    model: str | None = None
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: _Label | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    include: list[_Include] = []
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    metadata: Annotated[dict[_Label, _Label], Meta(max_length=16)] = {}
    prompt_cache_key: _Label | None = None  # Routing goes by the prompt itself, so these three are only repeated.
    safety_identifier: _Label | None = None
    user: _Label | None = None


class _ChatField(RequestError):
    """The request has a field of the chat API. Its message keeps that field's name."""


def responses_error(error: RequestError) -> Json:
    """OpenAI's error body, with the names that the fields of the translated chat have in this API."""
    if not isinstance(error, _ChatField):
        error.args = (_CHAT_NAMES.sub(lambda found: f"`{_OUR_NAMES[found[1]]}`", str(error)),)
    return openai_error(error)


def parse_request(fields: Json) -> tuple[ResponsesRequest, list[Item | ItemReference]]:
    """Validates the body and the items of its `input`."""
    for name, ours in _OUR_NAMES.items():
        if fields.get(name) is not None:
            raise _ChatField(f"`{name}` is a field of /v1/chat/completions; here it is `{ours}`")
    for name, table in _UNSUPPORTED_IN_OBJECTS.items():
        if isinstance(fields.get(name), dict):
            bodies.reject_unsupported(fields[name], table, f"{name}.")
    if isinstance(raw := fields.get("input"), Raw):
        try:
            fields = fields | {"input": msgspec.json.decode(raw)}
        except ValueError as error:
            raise MalformedRequest(f"`input` is not JSON in UTF-8: {error}") from None
    body = bodies.parse(fields, ResponsesRequest, _UNSUPPORTED)
    if isinstance(body.input, str):
        return body, [Message(role="user", content=body.input)]
    check_conversation(len(body.input))
    return body, [parse_item(each, f"input[{at}]") for at, each in enumerate(body.input)]


def check_conversation(items: int, size: int = 0) -> None:
    """A conversation that is put together from stored responses has the limits of one that is sent whole."""
    if items > MAX_ITEMS or size > MAX_BODY_BYTES:
        raise PromptTooLong(f"`input` makes a conversation of over {MAX_ITEMS} items or {MAX_BODY_BYTES >> 20} MiB")


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputStyle:
    """What a request says about the form of its output items."""

    tools: dict[str, CalledTool]  # by the name that the model calls
    has_summary: bool  # reasoning is given as its item's summary, which is all that many clients show
    has_encrypted_content: bool


class Translation(NamedTuple):
    chat: ChatRequest
    style: OutputStyle
    settings: Json  # as the response repeats them


def translate(
    fields: Json, body: ResponsesRequest, history: list[Item], items: list[Item], capabilities: ChatCapabilities
) -> Translation:
    """`history` has the items of `previous_response_id`, and `items` those of `input`."""
    others = fields.keys() - {*ResponsesRequest.__struct_fields__, *_UNSUPPORTED}
    ours = {"messages": _NO_MESSAGES, "max_tokens": body.max_output_tokens}  # the second has aliases among the others
    chat = parse_chat({name: fields[name] for name in others} | ours)
    placed = [(f"previous_response_id[{at}]", item) for at, item in enumerate(history)]
    placed += [(f"input[{at}]", item) for at, item in enumerate(items)]
    messages = _messages(body, placed)
    chat.messages = messages if capabilities.keeps_system_in_place else with_later_instructions_as_user(messages)

    tools, effort = ToolSet(body.tools), body.reasoning.effort
    for place, item in placed:
        if isinstance(item, AdditionalTools | ToolSearchOutput):
            tools.load(item.tools, f"{place}.tools")
        elif isinstance(item, ConfigurationUpdate):
            effort = item.reasoning.effort
    chat.tools = [*map(Tool, tools.functions.values())]
    chat.tool_choice, choice = parse_tool_choice(body.tool_choice)

    text_format = body.text.format or TextFormat("text")
    if text_format.type != "text":
        chat.response_format = ResponseFormat(text_format.type, schema=text_format.schema)
    chat.model, chat.top_logprobs = body.model, body.top_logprobs
    chat.logprobs = bool(body.top_logprobs or "message.output_text.logprobs" in body.include)
    effort = _apply_effort(chat, effort, capabilities)

    summary = body.reasoning.summary or body.reasoning.generate_summary
    style = OutputStyle(
        tools=tools.called,
        has_summary=bool(summary),
        has_encrypted_content="reasoning.encrypted_content" in body.include,
    )
    settings = {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "max_output_tokens": chat.max_tokens,
        "top_logprobs": body.top_logprobs,
        "metadata": body.metadata,
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "user": body.user,
        "tools": tools.declared,
        "tool_choice": choice,
        "parallel_tool_calls": chat.parallel_tool_calls,
        "text": {"format": text_format, "verbosity": body.text.verbosity or "medium"},
        "reasoning": {"effort": effort, "summary": summary and "detailed"},
        "background": False,
        "truncation": "disabled",
    }
    return Translation(chat, style, settings)


def _apply_effort(
    chat: ChatRequest, effort: ReasoningEffort | None, capabilities: ChatCapabilities
) -> ReasoningEffort | None:
    """Agents send an effort to every model, so the nearest that the model has is applied. Returns that one."""
    switches = capabilities.thinking
    if effort == "none" and capabilities.reasoning_format and not switches.off:
        chat.thinking_token_budget = 0
        return effort
    if effort == "none" or switches.on or switches.has_effort:
        chat.reasoning_effort = switches.nearest_efforts.get(effort, effort)
    return chat.reasoning_effort


def _messages(body: ResponsesRequest, items: list[tuple[str, Item]]) -> list[ChatMessage]:
    """The instructions have the developer's role, so that they merge with any system message at the start."""
    instructions = [body.instructions, _VERBOSITY_INSTRUCTIONS.get(body.text.verbosity or "")]
    messages = [ChatMessage("developer", text) for text in instructions if text] + chat_messages(items)
    if not messages:
        raise RequestError("`input` is needed, with at least one message")
    if len(messages) > MAX_MESSAGES:
        raise PromptTooLong(f"`input` makes {len(messages)} messages, and the limit is {MAX_MESSAGES}")
    if body.reasoning.context == "current_turn":
        for message in dropwhile(lambda message: message.role != "user", reversed(messages)):
            message.reasoning_details = None
    return messages
