"""`ChatRequest`: a conversation, its tools and its options.

It has the shape of OpenAI's chat body, which is also what chat templates take. Every other API translates into it.
"""

from contextlib import suppress
from itertools import takewhile
from operator import attrgetter, itemgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.reply_formats import ToolCallFormat
from kvrelay.protocol.sampling_params import MAX_TOP_LOGPROBS, OutputOptions
from kvrelay.router.chat.capabilities import ChatCapabilities, ReasoningEffort
from kvrelay.router.chat.tool_choice import ToolChoice, Tools, ToolSelection, select_tools
from kvrelay.router.http import bodies, shared_fields
from kvrelay.router.http.bodies import Json
from kvrelay.router.media.inputs import ContentPart, join_content_parts, media_in_message
from kvrelay.router.media.loader import PromptMedia, collect_media

MAX_MESSAGES = 4096
# For all tool calls together. Arguments are JSON inside strings, which the body's limits do not see.
MAX_ARGUMENT_CHARACTERS = 2**21

UNSUPPORTED: bodies.Unsupported = {**shared_fields.UNSUPPORTED_IN_OPENAI, **shared_fields.UNSUPPORTED_IN_CHAT}

_SWITCHES = "reasoning_effort", "enable_thinking", "think", "thinking", "reasoning", "thinking_token_budget"


_switches_of, _UNSET = attrgetter(*_SWITCHES), (None,) * len(_SWITCHES)


class ThinkingOptions(Struct):
    """The `thinking` object of DeepSeek, SGLang and Anthropic."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: ReasoningEffort | None = None
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class ReasoningOptions(Struct):
    """The `reasoning` object of OpenRouter."""

    enabled: bool | None = None
    effort: ReasoningEffort | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class ThinkingRequest(shared_fields.OpenAIRequest, kw_only=True):
    """The fields by which the clients of various servers turn reasoning on or off."""

    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None
    think: bool | ReasoningEffort | None = None
    thinking: bool | ThinkingOptions | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True

    def hiding_field(self) -> str | None:
        """Returns the name of the field that asks to omit reasoning from the response, if any."""
        thinking, reasoning = self._objects()
        hides = {"include_reasoning": not self.include_reasoning, "reasoning.exclude": reasoning.exclude}
        hides["thinking.display"] = thinking.display == "omitted"
        return next((name for name, value in hides.items() if value), None)

    def thinking_variables(self, capabilities: ChatCapabilities) -> Json:
        """Returns the chat template's variables for these fields. Raises if the template cannot do what they ask."""
        if self.include_reasoning and _switches_of(self) == _UNSET:
            return {}
        switches, efforts, budgets = self._requested()
        supported, can_reason = (
            capabilities.thinking,
            bool(capabilities.reasoning_start or capabilities.thinking.on or capabilities.thinking.has_effort),
        )
        if (hiding := self.hiding_field()) and can_reason and not capabilities.reasoning_start:
            raise RequestError(f"`{hiding}` needs to know how this model marks its reasoning: see --reasoning-parser")
        if not switches:
            return {}
        for given in (switches, efforts):
            if len(set(given.values())) > 1:
                raise RequestError(f"`{'` and `'.join(given)}` contradict each other")
        field, is_on = next(iter(switches.items()))
        for name, budget in budgets.items():
            if budget < 0:
                raise RequestError(f"`{name}` must be at least 0, or -1 for no limit")
        if can_reason and not capabilities.reasoning_format and (binding := self.reasoning_budget()) and binding[1]:
            raise RequestError(
                f"`{binding[0]}` needs to know how this model marks its reasoning: see --reasoning-parser"
            )
        if not is_on:
            is_cut_off = field in budgets and capabilities.reasoning_format  # a grammar ends the reasoning at once
            variables, is_possible = supported.off, bool(supported.off or is_cut_off) or not can_reason
        elif efforts:
            field, effort = next(iter(efforts.items()))
            variables = supported.on | ({"reasoning_effort": effort} if supported.has_effort else {})
            is_possible = bool(variables)
        else:
            variables, is_possible = supported.on, can_reason
        if not is_possible:
            raise RequestError(f"`{field}` is not supported by this model's chat template")
        return variables

    def reasoning_budget(self) -> tuple[str, int] | None:
        """Returns the field that limits the tokens of the reasoning, and that limit, if the reply could exceed it."""
        if self.thinking_token_budget is None and not (self.thinking or self.reasoning):
            return None
        limit = self.token_limit(default=None)
        binding = (each for each in self._requested()[2].items() if limit is None or each[1] < limit)
        return min(binding, key=itemgetter(1), default=None)

    def _objects(self) -> tuple[ThinkingOptions, ReasoningOptions]:
        return self.thinking if isinstance(
            self.thinking, ThinkingOptions
        ) else ThinkingOptions(), self.reasoning or ReasoningOptions()

    def _requested(self) -> tuple[dict[str, bool], dict[str, str], dict[str, int]]:
        """Returns, each by field name: whether to reason, with what effort, and for how many tokens."""
        thinking, reasoning = self._objects()
        given: dict[str, object] = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.enable_thinking,
            "think": self.think,
            "thinking": self.thinking,
            "thinking.type": {"enabled": True, "disabled": False}.get(thinking.type or ""),
            "thinking.effort": thinking.effort,
            "reasoning.enabled": reasoning.enabled,
            "reasoning.effort": reasoning.effort,
        }
        limits = {
            "`, `".join(shared_fields.THINKING_BUDGETS.split()): self.thinking_token_budget,
            "thinking.budget_tokens": thinking.budget_tokens,
            "reasoning.max_tokens": reasoning.max_tokens,
        }
        budgets = {name: value for name, value in limits.items() if value is not None and value != -1}
        efforts = {name: value for name, value in given.items() if isinstance(value, str)}
        switches = {name: value for name, value in given.items() if isinstance(value, bool)}
        if all(switches.values()):  # An effort or a budget has no effect beside a switch that is off.
            switches |= {name: effort != "none" for name, effort in efforts.items()}
        if all(switches.values()):
            switches |= {name: budget != 0 for name, budget in budgets.items()}
        return switches, efforts, budgets


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None

    def for_template(self) -> Json:
        """Parses the arguments, as templates want an object. Truncated or too deeply nested JSON stays a string."""
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RequestError):
                bodies.check_json_limits(arguments.encode())
                arguments = msgspec.json.decode(arguments, type=Json)
        return {"name": self.name, "arguments": arguments}


class MessageToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None

    def for_template(self, call_format: ToolCallFormat) -> Json:
        named = {"id": call_format.accepted_id(self.id)} if self.id else {}
        return named | {"type": "function", "function": self.function.for_template()}


class ReasoningDetail(Struct):
    text: str | None = None  # Encrypted reasoning has neither field, and only the model that wrote it can use it.
    summary: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # these three are other servers' names for the same
    thinking: str | None = None
    reasoning_details: list[ReasoningDetail] | None = None
    tool_name: str | None = None  # Ollama's for `name`
    prefix: bool | None = None  # these two are other servers' names for `continue_final_message`
    partial: bool | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None  # these two may be null, as in a reply that is sent back, but not set
    audio: None = None
    images: list[Any] | None = None  # as Ollama takes them; refused

    def for_template(self, call_format: ToolCallFormat) -> Json:
        """Leaves unset fields out, as templates test whether a key is present."""
        message: Json = {"role": "system" if self.role == "developer" else self.role, "content": self.text()}
        if name := self.name or self.tool_name:
            message["name"] = name
        reasoning_parts = (each.text or each.summary or "" for each in self.reasoning_details or ())
        if reasoning := self.reasoning_content or self.reasoning or self.thinking or "".join(reasoning_parts):
            message["reasoning_content"] = reasoning
        if self.tool_call_id:
            message["tool_call_id"] = call_format.accepted_id(self.tool_call_id)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template(call_format) for call in self.tool_calls]
        return message

    def text(self) -> str:
        if self.images:
            raise RequestError("in `messages`, `images` is not supported; make each an `image_url` part of `content`")
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise RequestError(f"in `messages`, a {self.role} message needs `content`, and can have no `tool_calls`")
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        return join_content_parts(self.content)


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

    def conversation(self, call_format: ToolCallFormat) -> list[Json]:
        """Returns the messages for the template. Leading developer and system messages merge, as templates know one."""
        messages = [message.for_template(call_format) for message in self.messages]
        roles = [*takewhile(("system", "developer").__contains__, (message.role for message in self.messages))]
        if "developer" in roles:
            content = "\n\n".join(message["content"] for message in messages[: len(roles)])
            messages[: len(roles)] = [messages[0] | {"content": content}]
        return messages

    def tool_selection(self) -> ToolSelection | None:
        if not self.tools and self.tool_choice in ("auto", "none"):
            return None
        return select_tools(self.tools, self.tool_choice, self.parallel_tool_calls)

    def media(self) -> PromptMedia | None:
        with_parts = [(at, each) for at, each in enumerate(self.messages) if isinstance(each.content, list)]
        if not with_parts:
            return None
        return collect_media(
            item for at, each in with_parts for item in media_in_message(each.role, each.content, f"messages[{at}]")
        )

    def output_options(self) -> OutputOptions | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true")
        return self.outputs_with(self.top_logprobs if self.logprobs else None)

    def earlier_tool_calls(self) -> list[MessageToolCall]:
        """Returns the tool calls in `messages`. Raises if their arguments are too large to parse."""
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        if sum(len(call.function.arguments or "") for call in calls) > MAX_ARGUMENT_CHARACTERS:
            raise PromptTooLong(f"the `arguments` in `messages` have over {MAX_ARGUMENT_CHARACTERS} characters")
        return calls


def check_message_count(fields: Json) -> None:
    """Too many messages count as a context overflow, on which agents shorten their conversation."""
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_MESSAGES:
        raise PromptTooLong(f"`messages` has {len(messages)} entries, and the limit is {MAX_MESSAGES}")


def parse_chat(fields: Json) -> ChatRequest:
    check_message_count(fields)
    return shared_fields.parse_with_aliases(fields, ChatRequest, UNSUPPORTED, shared_fields.CHAT_ALIASES)
