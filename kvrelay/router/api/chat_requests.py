"""The body of a chat request."""

from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.extras import MAX_TOP_LOGPROBS, Wanted
from kvrelay.router.api import bodies, openai_requests, other_servers
from kvrelay.router.api.bodies import Json
from kvrelay.router.api.chat_thinking import ThinkingRequest
from kvrelay.router.api.outline import Outline
from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.tools import ToolChoice, Tools
from kvrelay.router.media.parts import Part, joined, media_in
from kvrelay.router.media.prompts import PromptMedia, media_of

MAX_MESSAGES = 4096
# For all tool calls together. Arguments are JSON inside strings, which the body's limits do not see.
MAX_ARGUMENT_CHARACTERS = 2**21

UNSUPPORTED: bodies.Unsupported = {**openai_requests.UNSUPPORTED, **other_servers.CHAT}


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None

    def for_template(self) -> Json:
        """Parses the arguments, as templates want an object. Truncated or too deeply nested JSON stays a string."""
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RequestError):
                Outline().add(arguments.encode())
                arguments = msgspec.json.decode(arguments, type=Json)
        return {"name": self.name, "arguments": arguments}


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None

    def for_template(self, call_format: CallFormat) -> Json:
        named = {"id": call_format.accepted_id(self.id)} if self.id else {}
        return named | {"type": "function", "function": self.function.for_template()}


class ReasoningDetail(Struct):
    text: str | None = None  # Encrypted reasoning has neither field, and only the model that wrote it can use it.
    summary: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # these three are other servers' names for the same
    thinking: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    tool_name: str | None = None  # Ollama's for `name`
    prefix: bool | None = None  # these two are other servers' names for `continue_final_message`
    partial: bool | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None  # these two may be null, as in a reply that is sent back, but not set
    audio: None = None
    images: list[Any] | None = None  # as Ollama takes them; refused

    def for_template(self, call_format: CallFormat) -> Json:
        """Leaves unset fields out, as templates test whether a key is present."""
        message: Json = {"role": "system" if self.role == "developer" else self.role, "content": self._text()}
        if name := self.name or self.tool_name:
            message["name"] = name
        details = (each.text or each.summary or "" for each in self.reasoning_details or ())
        if reasoning := self.reasoning_content or self.reasoning or self.thinking or "".join(details):
            message["reasoning_content"] = reasoning
        if self.tool_call_id:
            message["tool_call_id"] = call_format.accepted_id(self.tool_call_id)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template(call_format) for call in self.tool_calls]
        return message

    def _text(self) -> str:
        if self.images:
            raise RequestError("in `messages`, `images` is not supported; make each an `image_url` part of `content`")
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise RequestError(f"in `messages`, a {self.role} message needs `content`, and can have no `tool_calls`")
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        return joined(self.content)


class ChatRequest(ThinkingRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    documents: list[Json] = []
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    @property
    def continues(self) -> bool:
        return self.continue_final_message or bool(self.messages[-1].prefix or self.messages[-1].partial)

    def conversation(self, call_format: CallFormat) -> list[Json]:
        """Returns the messages for the template. Leading developer and system messages merge, as templates know one."""
        messages = [message.for_template(call_format) for message in self.messages]
        roles = [*takewhile(("system", "developer").__contains__, (message.role for message in self.messages))]
        if "developer" in roles:
            content = "\n\n".join(message["content"] for message in messages[: len(roles)])
            messages[: len(roles)] = [messages[0] | {"content": content}]
        return messages

    def media(self) -> PromptMedia | None:
        with_parts = ((at, each) for at, each in enumerate(self.messages) if isinstance(each.content, list))
        return media_of(m for at, each in with_parts for m in media_in(each.role, each.content, f"messages[{at}]"))

    def wanted(self) -> Wanted | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true")
        if not (self.logprobs or self.return_hidden_states):
            return None
        return Wanted(self.logprobs, top=self.top_logprobs, states_from=-1 if self.return_hidden_states else None)

    def calls(self) -> list[ToolCall]:
        """Returns the tool calls in `messages`. Raises if their arguments are too large to parse."""
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        if sum(len(call.function.arguments or "") for call in calls) > MAX_ARGUMENT_CHARACTERS:
            raise RequestError(f"the `arguments` in `messages` have over {MAX_ARGUMENT_CHARACTERS} characters")
        return calls


def parse_chat(fields: Json) -> ChatRequest:
    return other_servers.parse(fields, ChatRequest, UNSUPPORTED, other_servers.CHAT_NAMES)
