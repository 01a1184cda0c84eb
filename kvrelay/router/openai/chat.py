"""`/v1/chat/completions`: the request's body, its translation to a prompt and a grammar, and the reply's formatters."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import attrgetter
from os.path import commonprefix
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS, MAX_TOP_LOGPROBS, Grammar, OutputOptions
from kvrelay.router.chat.capabilities import ChatCapabilities, ReasoningEffort
from kvrelay.router.chat.reasoning_parser import (
    ReasoningParser,
    ReasoningStart,
    find_reasoning_start,
    grammar_after_reasoning,
)
from kvrelay.router.chat.template import THINK_END, ChatPrompt, unescape
from kvrelay.router.chat.tool_call_parser import ToolCallDelta, ToolCallFormat, ToolCallParser
from kvrelay.router.chat.tool_choice import ToolChoice, Tools, ToolSelection, select_tools, tool_call_grammar
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.generation.stop_strings import StopMatcher
from kvrelay.router.grammar import lark
from kvrelay.router.http import bodies, shared_fields
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json, JsonLimitScanner
from kvrelay.router.http.responses import encode, openai_error
from kvrelay.router.http.shared_fields import cache_salts, resolve_adapters, resolve_model_name
from kvrelay.router.media.inputs import ContentPart, join_content_parts, media_in_message
from kvrelay.router.media.loader import PromptMedia, collect_media
from kvrelay.router.openai import common
from kvrelay.router.openai.common import ResponseFormatter, chat_logprobs, prepared_request, response_head
from kvrelay.router.tokenizer import Tokenizer

MAX_MESSAGES = 4096
# For all tool calls together. Arguments are JSON inside strings, which the body's limits do not see.
MAX_ARGUMENT_CHARACTERS = 2**21

UNSUPPORTED: bodies.Unsupported = {**common.UNSUPPORTED, **shared_fields.UNSUPPORTED_IN_CHAT}

_SWITCHES = "reasoning_effort", "enable_thinking", "think", "thinking", "reasoning", "thinking_token_budget"


# The prompt's last tokens are searched for a reasoning tag: enough for a tag in pieces, and whitespace.
_END_TOKENS = 16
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


class ThinkingRequest(common.OpenAIRequest, kw_only=True):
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
        limit = self.token_limit(default=None)
        for name, budget in budgets.items():
            if is_on and (limit is None or budget < limit):
                raise RequestError(f"`{name}` is not supported, unless it is 0, -1, or at least `max_tokens`")
        if not is_on:
            variables, is_possible = supported.off, bool(supported.off) or not can_reason
        elif efforts:
            field, effort = next(iter(efforts.items()))
            variables = supported.on | ({"reasoning_effort": effort} if supported.has_effort else {})
            is_possible = bool(variables)
        else:
            variables, is_possible = supported.on, can_reason
        if not is_possible:
            raise RequestError(f"`{field}` is not supported by this model's chat template")
        return variables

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
                JsonLimitScanner().add(arguments.encode())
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
        message: Json = {"role": "system" if self.role == "developer" else self.role, "content": self._text()}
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

    def _text(self) -> str:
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
        if not (self.logprobs or self.return_hidden_states):
            return None
        return OutputOptions(
            self.logprobs, top=self.top_logprobs, states_from=-1 if self.return_hidden_states else None
        )

    def earlier_tool_calls(self) -> list[MessageToolCall]:
        """Returns the tool calls in `messages`. Raises if their arguments are too large to parse."""
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        if sum(len(call.function.arguments or "") for call in calls) > MAX_ARGUMENT_CHARACTERS:
            raise RequestError(f"the `arguments` in `messages` have over {MAX_ARGUMENT_CHARACTERS} characters")
        return calls


def parse_chat(fields: Json) -> ChatRequest:
    return shared_fields.parse_with_aliases(fields, ChatRequest, UNSUPPORTED, shared_fields.CHAT_ALIASES)


def routes(processor: InputProcessor, admission: Admission, capabilities: ChatCapabilities) -> list[Route]:
    tokenizer = processor.tokenizer

    def build_input(body: ChatRequest, selection: ToolSelection | None) -> tuple[ChatPrompt, GenerationInput]:
        prompt = conversation_for_template(body, selection, capabilities)
        grammar = _response_grammar(body, selection, prompt, tokenizer, capabilities)
        chat_input = GenerationInput(
            prompt, body, body.token_limit(default=None), grammar, body.output_options(), salt=cache_salts(body, 1)[0]
        )
        chat_input.media = body.media()
        if body.skip_special_tokens and (selection or capabilities.reasoning_start):
            chat_input.visible_ids = capabilities.visible_ids
        return prompt, chat_input

    async def chat(fields: Json, request_id: str) -> PreparedRequest:
        body = parse_chat(fields)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        head = response_head(resolve_model_name(processor, body.model), f"chatcmpl-{request_id}", kind)
        selection = body.tool_selection()
        if body.earlier_tool_calls() or selection or body.constraint():  # Only these can take long to translate.
            prompt, chat_input = await processor.run_in_thread(len(encode(body)), build_input, body, selection)
        else:
            prompt, chat_input = build_input(body, selection)
        resolve_adapters(processor, body, [chat_input])
        generation = await processor.prepare([chat_input], body.priority)

        start: ReasoningStart = "after"
        hides_reasoning = bool(capabilities.reasoning_start and body.hiding_field())
        if capabilities.reasoning_start and (body.separate_reasoning or hides_reasoning):
            end = tokenizer.decode(generation.choices[0].prompt[-_END_TOKENS:])
            start = find_reasoning_start(prompt, end, capabilities.reasoning_start)
        if not (selection or chat_input.outputs) and start == "after" and body.n == 1:
            return prepared_request(generation, body, head, PlainChatFormatter())
        functions = frozenset(function.name for function in selection.functions) if selection else frozenset()
        call_format = capabilities.call_format
        if selection and chat_input.grammar and not selection.is_required and body.constraint() == "response_format":
            call_format = replace(call_format, opener_is_optional=False)  # an object at the start is the answer
        call_prefix = _tool_call_prefix(_assistant_prefix(prompt, capabilities), call_format) if selection else ""
        config = ParserConfig(
            call_format=call_format,
            functions=functions,
            reasoning=start,
            streams_reasoning=body.stream_reasoning,
            shows_reasoning=not hides_reasoning,
            call_prefix=call_prefix,
        )
        return prepared_request(generation, body, head, ParsingChatFormatter(config, tokenizer, generation.choices))

    doc = RouteDoc("Answer a chat", [ChatRequest])
    return [admission.route("POST", "/v1/chat/completions", chat, doc, errors=openai_error)]


def conversation_for_template(
    body: ChatRequest, selection: ToolSelection | None, capabilities: ChatCapabilities
) -> ChatPrompt:
    continues, last = body.continues, body.messages[-1]
    if continues and (body.add_generation_prompt or last.role != "assistant" or last.tool_calls):
        raise RequestError(
            "`continue_final_message`, `prefix` and `partial` need the assistant's message last, "
            "without `tool_calls`, and no `add_generation_prompt`"
        )
    if selection and not (selection.is_required or capabilities.supports_auto_tool_choice):
        raise RequestError(
            "`tool_choice` auto needs to know how this model writes calls: start with --tool-call-parser, "
            "or ask for `required` or a named function"
        )
    if body.documents and not capabilities.renders_documents:
        raise RequestError("`documents` is not supported by this model's chat template")
    variables = body.thinking_variables(capabilities) | ({"documents": body.documents} if body.documents else {})
    tools = [{"type": "function", "function": msgspec.to_builtins(tool.function)} for tool in body.tools]
    return ChatPrompt(
        messages=body.conversation(capabilities.call_format),
        tools=tools if selection else None,
        variables=variables | body.chat_template_kwargs,
        add_generation_prompt=not continues and body.add_generation_prompt is not False,
        continue_final_message=continues,
        # A grammar continues from the trailing space.
        keep_trailing_space=bool(body.constraint() or (selection and selection.needs_grammar)),
        renderer=capabilities.renderer.render,
    )


def _assistant_prefix(chat: ChatPrompt, capabilities: ChatCapabilities) -> str:
    """Returns the text of the assistant message that is being continued, without its reasoning."""
    prefix: str = chat.messages[-1]["content"] if chat.continue_final_message else ""
    if not (capabilities.reasoning_start and prefix):
        return prefix
    if THINK_END in prefix:
        return prefix.partition(THINK_END)[2].lstrip()
    return prefix if find_reasoning_start(chat, "", "before") == "after" else ""


def _tool_call_prefix(prefix: str, call_format: ToolCallFormat) -> str:
    """Returns the end of an assistant prefix, from where its first tool call may start."""
    if call_format.opener_is_optional and prefix.lstrip().startswith("{"):
        return prefix.lstrip()
    _, opener, rest = prefix.partition(call_format.opener)
    starts = (call_format.opener[:length] for length in range(len(call_format.opener), 0, -1))
    return opener + rest or next(filter(prefix.endswith, starts), "")


def _response_grammar(
    body: ChatRequest,
    selection: ToolSelection | None,
    chat: ChatPrompt,
    tokenizer: Tokenizer,
    capabilities: ChatCapabilities,
) -> Grammar | None:
    """Returns the grammar that `response_format`, the structured-output fields and the tools put on the response."""
    markers = tokenizer.template.markers
    grammar, prefix = body.grammar(markers), _assistant_prefix(chat, capabilities)
    is_format = body.response_format is not None and body.response_format.type.startswith("json")
    if is_format or body.json_schema is not None:  # JSON may start with whitespace, but its grammar does not
        prefix = prefix.lstrip()
    if selection and (selection.needs_grammar or is_format):
        if grammar and not is_format:
            raise RequestError(f"`{grammar.field}` cannot go with `tools` that are required, strict or not parallel")
        if selection.is_required and not capabilities.renders_tools:  # such a model does not know when to stop calling
            selection = replace(selection, is_single=True)
        if selection.is_required:  # the client may have put words before the call
            prefix = _tool_call_prefix(prefix, capabilities.call_format)
        with lark.as_request_error("tools"):
            text = tool_call_grammar(selection, capabilities.call_format, grammar.text if grammar else None, markers)
        grammar = Grammar(text, "tools` or `response_format" if grammar else "tools")
    if grammar is None:
        return None
    if len(prefix) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"with `{grammar.field}`, `continue_final_message` takes at most {MAX_GRAMMAR_CHARACTERS} characters"
        )
    start: ReasoningStart = "after"
    if capabilities.reasoning_start:
        start = find_reasoning_start(
            chat, unescape(tokenizer.render(chat, tokenizer.context_length)), capabilities.reasoning_start
        )
    with lark.as_request_error(grammar.field):
        text = lark.within_limit(grammar_after_reasoning(grammar.text, start, markers))
    return Grammar(text, grammar.field, prefix)


class PlainChatFormatter(ResponseFormatter):
    """Formats a single choice that has only text: the fast path."""

    def full(self, choice: Choice) -> Json:
        return {"message": {"role": "assistant", "content": choice.text}}

    def delta(self, choice: Choice, text: str) -> Json:
        is_first = len(text) == choice.text_length
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """What the reasoning and tool-call parsers look for in one request's output."""

    call_format: ToolCallFormat
    functions: frozenset[str]
    reasoning: ReasoningStart
    streams_reasoning: bool
    shows_reasoning: bool = True
    call_prefix: str = ""  # the end of a continued message, from where a tool call may start


class _MessageParser:
    """Splits one choice's text into reasoning, content and tool calls, incrementally.

    Stop strings apply only to the content. So for a choice that has any, this parser replaces the `StopMatcher` and
    sees the text token by token. Other text is parsed only when it is read.
    """

    def __init__(self, config: ParserConfig) -> None:
        self.has_begun, self.unread, self.tokens_sent = False, "", 0
        self._format, self._shows_reasoning, start = config.call_format, config.shows_reasoning, config.reasoning
        self._reasoning = ReasoningParser(start, config.streams_reasoning) if start != "after" else None
        self._calls = ToolCallParser(config.call_format, config.functions) if config.functions else None
        self._stops: StopMatcher | None = None
        self._reasoning_texts, self._texts, self._parts = list[str](), list[str](), list[ToolCallDelta]()
        self._held_prefix = ""  # text that the client already has, in case it turns out not to be a tool call
        if self._calls and config.call_prefix:
            content, self._parts = self._calls.feed(config.call_prefix, is_last=False)
            self._held_prefix = "" if self._parts else config.call_prefix.removeprefix(content)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def matched(self) -> str | None:
        return self._stops.matched if self._stops else None

    def take_over(self, stops: StopMatcher) -> StopMatcher:
        self._stops = stops
        return self

    def push(self, text: str) -> str:
        self._parse(text, is_last=False)
        return text

    def end(self, text: str) -> str:
        self._parse(text, is_last=True)
        return text

    def read(self, text: str, is_last: bool) -> Json:
        """Returns the message fields that have new content."""
        text, self.unread = self.unread + text, ""
        if not self._stops:
            self._parse(text, is_last)
        reasoning_text = "".join(self._reasoning_texts) if self._shows_reasoning else ""
        calls = [self._format_call(part) for part in self._parts]
        fields = {"reasoning_content": reasoning_text, "content": "".join(self._texts), "tool_calls": calls}
        self._reasoning_texts, self._texts, self._parts = [], [], []
        return {name: value for name, value in fields.items() if value}

    def _parse(self, text: str, is_last: bool) -> None:
        if self._reasoning:
            reasoning_text, text = self._reasoning.feed(text, is_last)
            self._reasoning_texts.append(reasoning_text)
        if self._calls:
            text, parts = self._calls.feed(text, is_last)
            for part in parts:
                if self._parts and part.name is None:
                    self._parts[-1].arguments += part.arguments
                else:
                    self._parts.append(part)
            if self._held_prefix and not self.has_calls:
                known = len(commonprefix([text, self._held_prefix]))  # noqa: RUF071
                text, self._held_prefix = text[known:], self._held_prefix[known:]
        if self._stops:
            text = self._stops.end(text) if is_last else self._stops.push(text)
        self._texts.append(text)

    def _format_call(self, part: ToolCallDelta) -> Json:
        if part.name is None:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return {"index": part.index, "id": self._format.new_id(), "type": "function", "function": function}


class ParsingChatFormatter(ResponseFormatter):
    """Formats several choices, or one that may have reasoning, tool calls, logprobs or a hidden state."""

    is_plain = False

    def __init__(self, config: ParserConfig, tokenizer: Tokenizer, choices: list[Choice]) -> None:
        self._tokenizer, self._has_tools = tokenizer, bool(config.functions)
        self._parsers: dict[int, _MessageParser] = defaultdict(lambda: _MessageParser(config))
        if config.functions or config.reasoning != "after":
            for choice in choices:
                if choice.has_stops:
                    choice.stop_matcher = self._parsers[choice.index].take_over(choice.stop_matcher)

    def full(self, choice: Choice) -> Json:
        parser = self._parsers[choice.index]
        gained = parser.read(choice.text, is_last=True)
        message = {"role": "assistant", "content": None if parser.has_calls else ""} | gained
        return {"message": message, **self._choice_fields(choice, parser), **self._hidden_states(choice)}

    def delta(self, choice: Choice, text: str) -> Json | None:
        """Always sends a choice's first delta, as OpenAI's client numbers choices in the order that it sees them."""
        parser = self._parsers[choice.index]
        role, parser.has_begun = {} if parser.has_begun else {"role": "assistant"}, True
        if role and choice.sample_index and choice.aux_outputs and not choice.finish:
            parser.unread = text  # OpenAI's client would count the logprobs in a later choice's first chunk twice.
            return {"delta": role}
        delta, choice_fields = parser.read(text, is_last=bool(choice.finish)), self._choice_fields(choice, parser)
        if not (delta or choice_fields or role or choice.finish):
            return None
        if not (delta or parser.has_calls or (self._has_tools and not choice.finish)):
            delta = {"content": ""}
        return {"delta": role | delta | self._hidden_states(choice), **choice_fields}

    def _choice_fields(self, choice: Choice, parser: _MessageParser) -> Json:
        """Returns the choice's fields outside `message`: `finish_reason` and `logprobs`."""
        fields: Json = {"finish_reason": "tool_calls"} if choice.finish == "stop" and parser.has_calls else {}
        if choice.aux_outputs and choice.aux_outputs.options.logprobs:
            start, parser.tokens_sent = parser.tokens_sent, len(choice.tokens)
            fields["logprobs"] = Raw(encode(chat_logprobs(choice, start, parser.tokens_sent, self._tokenizer)))
        return fields

    def _hidden_states(self, choice: Choice) -> Json:
        """Returns the hidden state that a finished choice's last token was sampled from."""
        if not (choice.finish and choice.aux_outputs and choice.aux_outputs.options.states_from is not None):
            return {}
        return {
            "hidden_states": choice.aux_outputs.hidden_states(self._tokenizer.config.hidden_size)[-1:].ravel().tolist()
        }
