"""`/v1/chat/completions`: turns a request into a prompt and a grammar, and the output into a message or deltas."""

from collections import defaultdict
from dataclasses import dataclass, replace
from os.path import commonprefix

import msgspec
from msgspec import Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS, Grammar
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.reasoning_parser import (
    ReasoningParser,
    ReasoningStart,
    find_reasoning_start,
    grammar_after_reasoning,
)
from kvrelay.router.chat.template import THINK_END, ChatPrompt, unescape
from kvrelay.router.chat.tool_call_parser import ToolCallDelta, ToolCallFormat, ToolCallParser
from kvrelay.router.chat.tool_choice import ToolSelection, tool_call_grammar
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.generation.stop_strings import StopMatcher
from kvrelay.router.grammar import lark
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode, openai_error
from kvrelay.router.http.shared_fields import cache_salts, resolve_adapters, resolve_model_name
from kvrelay.router.openai.chat_request import ChatRequest, parse_chat
from kvrelay.router.openai.common import ResponseFormatter, chat_logprobs, prepared_request, response_head
from kvrelay.router.tokenizer import Tokenizer

# The prompt's last tokens are searched for a reasoning tag: enough for a tag in pieces, and whitespace.
_END_TOKENS = 16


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
