"""`ChatService`: the one path from a `ChatRequest` to a generation and its output events, for every API dialect."""

import re
from dataclasses import replace

import msgspec

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.reply_formats import ReasoningStart, ToolCallFormat
from kvrelay.protocol.sampling_params import MAX_GRAMMAR_CHARACTERS, Grammar
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.output_events import OutputParser, ParserConfig
from kvrelay.router.chat.reasoning_parser import find_reasoning_start
from kvrelay.router.chat.request import ChatRequest
from kvrelay.router.chat.template import ChatPrompt, unescape
from kvrelay.router.chat.tool_arguments import NAME, Signature, signature
from kvrelay.router.chat.tool_choice import ToolSelection
from kvrelay.router.chat.tool_grammar import tool_call_grammar
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.options import GenerationInput
from kvrelay.router.generation.output_processor import Generation
from kvrelay.router.grammar import lark
from kvrelay.router.grammar.json_schema.time_limit import time_limit
from kvrelay.router.http.responses import encode
from kvrelay.router.http.shared_fields import cache_salts, max_model_len, resolve_adapters, resolve_model_name
from kvrelay.router.request_batching import yield_to_batch
from kvrelay.router.tokenizer import NO_LIMIT, Tokenizer

MAX_TOKENIZED_CHARACTERS = 2**21  # of a request that only asks for its tokens

# The prompt's last tokens are searched for a reasoning tag: enough for a tag in pieces, and whitespace.
_END_TOKENS = 16


class PreparedChat(msgspec.Struct, frozen=True, kw_only=True):
    """A chat that is ready to run. It holds no part of the request, which may be far larger."""

    model: str  # the name that the response gives
    generation: Generation
    parser_config: ParserConfig

    def new_parsers(self) -> list[OutputParser]:
        """An output parser for each choice. Call this once, before the generation starts."""
        return [OutputParser(self.parser_config, choice) for choice in self.generation.choices]


class ChatService:
    def __init__(self, processor: InputProcessor, capabilities: ChatCapabilities) -> None:
        self.processor, self.capabilities = processor, capabilities

    async def prepare(self, body: ChatRequest, *, clamps_max_tokens: bool = False) -> PreparedChat:
        """Renders and tokenizes the chat, and builds its grammar. Raises `RequestError` if it cannot be served.

        With `clamps_max_tokens`, a token limit for which the context has no room is lowered, and not refused.
        """
        await yield_to_batch()
        processor = self.processor
        model, selection = resolve_model_name(processor, body.model), body.tool_selection()
        earlier_calls = body.earlier_tool_calls()  # checks their size
        if body.constraint() or (selection and selection.needs_grammar):
            prompt, chat_input, functions = await processor.run_in_grammar_thread(self._build_input, body, selection)
        elif earlier_calls or selection or body.reasoning_budget():  # these take long
            prompt, chat_input, functions = await processor.run_in_thread(
                len(encode(body)), self._build_input, body, selection
            )
        else:
            prompt, chat_input, functions = self._build_input(body, selection)
        chat_input.clamps_new_tokens = clamps_max_tokens
        resolve_adapters(processor, body, [chat_input])
        generation = await processor.prepare([chat_input], body.priority)
        config = self._parser_config(body, selection, functions, prompt, generation.choices[0].prompt)
        return PreparedChat(model=model, generation=generation, parser_config=config)

    async def tokenize(self, body: ChatRequest) -> list[int]:
        """The token ids of the chat's prompt, which may be longer than the context."""
        processor, limit = self.processor, MAX_TOKENIZED_CHARACTERS
        resolve_model_name(processor, body.model)
        body.earlier_tool_calls()  # checks their size
        if body.truncate_prompt_tokens == -1:
            body.truncate_prompt_tokens = max(1, max_model_len(processor) - (body.token_limit(default=None) or 1))
        if media := body.media():
            await processor.media.load([(media, cache_salts(body, 1)[0])])

        def encode_chat() -> list[int]:
            chat = conversation_for_template(body, body.tool_selection(), self.capabilities)
            if (size := len(chat)) > limit:
                raise RequestError(f"`messages` has {size} characters; the limit is {limit}")
            return processor.tokenize(chat, media, body.tokenize_options(), limit, chat.salt)

        return await processor.run_in_thread(len(encode(body)), encode_chat)

    def _build_input(
        self, body: ChatRequest, selection: ToolSelection | None
    ) -> tuple[ChatPrompt, GenerationInput, dict[str, Signature]]:
        capabilities = self.capabilities
        prompt = conversation_for_template(body, selection, capabilities)
        functions, grammar = {}, None
        if selection or body.constraint() or body.reasoning_budget():
            with time_limit():
                functions = _signatures(selection, capabilities.call_format) if selection else {}
                grammar = _response_grammar(body, selection, prompt, self.processor.tokenizer, capabilities)
        chat_input = GenerationInput(
            prompt, body, body.token_limit(default=None), grammar, body.output_options(), salt=prompt.salt
        )
        chat_input.media, chat_input.tokenize_options = body.media(), body.tokenize_options()
        chat_input.stop_ids = capabilities.stop_ids
        if body.skip_special_tokens:
            chat_input.visible_ids = capabilities.visible_ids_with_tools if selection else capabilities.visible_ids
        return prompt, chat_input, functions

    def _parser_config(
        self,
        body: ChatRequest,
        selection: ToolSelection | None,
        functions: dict[str, Signature],
        prompt: ChatPrompt,
        prompt_ids: list[int],
    ) -> ParserConfig:
        capabilities = self.capabilities
        start: ReasoningStart = "after"
        tags, tokenizer = capabilities.reasoning_format, self.processor.tokenizer
        hides_reasoning = bool(tags and body.hiding_field())
        separates_reasoning = body.separate_reasoning or hides_reasoning
        if tags and (separates_reasoning or tags.header or selection):
            start = find_reasoning_start(prompt, tokenizer.decode(prompt_ids[-_END_TOKENS:]), tags)
        call_format = capabilities.call_format
        if selection and not selection.is_required and body.constraint() == "response_format":
            call_format = replace(call_format, opener_is_optional=False)  # an object at the start is the answer
        has_grammar = bool(selection and (selection.needs_grammar or body.constraint()))
        if has_grammar and call_format.lone_head:
            call_format = replace(call_format, lone_head="")  # to the grammar, a call without its opener is text
        has_messages = bool(tags and tags.header)
        is_one_message = has_messages and selection and selection.needs_grammar and not prompt.continue_final_message
        calls_come_first = bool(is_one_message) or _wants_json(body)
        return ParserConfig(
            call_format=call_format,
            functions=functions,
            reasoning_format=tags if tags and (start != "after" or tags.header) else None,
            reasoning_start=start,
            token_bytes=tokenizer.token_bytes,
            separates_reasoning=separates_reasoning,
            streams_reasoning=body.stream_reasoning,
            shows_reasoning=not hides_reasoning,
            has_grammar=has_grammar,
            calls_come_first=calls_come_first and (has_messages or not call_format.header),
            call_prefix=_tool_call_prefix(_assistant_prefix(prompt, capabilities), call_format) if selection else "",
        )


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
        salt=cache_salts(body, 1)[0],
    )


def _signatures(selection: ToolSelection, call_format: ToolCallFormat) -> dict[str, Signature]:
    quotes_names = call_format.arguments_key and "{name}" not in call_format.header
    for function in () if quotes_names else selection.functions:
        if not re.fullmatch(NAME, function.name):
            raise RequestError(
                f"in `tools`, this model cannot call {function.name!r}: it has a space, quote or bracket"
            )
    with lark.as_request_error("tools"):
        return {
            each.name: signature(each.parameters or {}, bool(each.strict), call_format.parameters)
            for each in selection.functions
        }


def _has_json_format(body: ChatRequest) -> bool:
    return body.response_format is not None and body.response_format.type.startswith("json")


def _wants_json(body: ChatRequest) -> bool:
    return _has_json_format(body) or body.has_json_schema()


def _assistant_prefix(chat: ChatPrompt, capabilities: ChatCapabilities) -> str:
    """Returns the text of the assistant message that is being continued, without its reasoning."""
    prefix: str = chat.messages[-1]["content"] if chat.continue_final_message else ""
    if not ((tags := capabilities.reasoning_format) and prefix):
        return prefix
    if tags.closer in prefix:
        return prefix.partition(tags.closer)[2].lstrip()
    return prefix if find_reasoning_start(chat, "", tags) == "after" else ""


def _tool_call_prefix(prefix: str, call_format: ToolCallFormat) -> str:
    """Returns the end of an assistant prefix, from where its first tool call may start."""
    if call_format.opener_is_optional and prefix.lstrip().startswith((call_format.lead or call_format.head)[0]):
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
    call_format, tags, reasoning = (
        capabilities.call_format,
        capabilities.reasoning_format,
        capabilities.reasoning_grammar,
    )
    if grammar and reasoning and not chat.continue_final_message:
        grammar = Grammar(reasoning.as_text_message(grammar.text), grammar.field)
    is_format = _has_json_format(body)
    if _wants_json(body):  # JSON may start with whitespace, but its grammar does not
        prefix = prefix.lstrip()
    if selection and (selection.needs_grammar or is_format):
        if grammar and not is_format:
            raise RequestError(f"`{grammar.field}` cannot go with `tools` that are required, strict or not parallel")
        if selection.is_required and not capabilities.renders_tools:  # such a model does not know when to stop calling
            selection = replace(selection, is_single=True)
        if selection.is_required:  # the client may have put words before the call
            prefix = _tool_call_prefix(prefix, call_format)
        answer = grammar.text if grammar else None
        if answer is None and tags and tags.header and reasoning and not chat.continue_final_message:
            answer = reasoning.as_text_message(f"start: TEXT\n{lark.TEXT}")
        with lark.as_request_error("tools"):
            text = tool_call_grammar(selection, call_format, answer, markers)
        grammar = Grammar(text, "tools` or `response_format" if grammar else "tools")
    if grammar and len(prefix) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"with `{grammar.field}`, `continue_final_message` takes at most {MAX_GRAMMAR_CHARACTERS} characters"
        )
    budget_field, budget = body.reasoning_budget() or ("", None)
    if budget is not None and budget >= tokenizer.context_length:
        budget = None
    text = grammar.text if grammar else ""
    if tags and reasoning and (grammar or budget is not None):
        limit = tokenizer.context_length if body.truncate_prompt_tokens is None else NO_LIMIT
        start = find_reasoning_start(chat, unescape(tokenizer.render(chat, limit)), tags)
        if grammar:
            is_optional = bool(selection and not selection.is_required and not body.constraint())
            text = reasoning.before(text, start, budget, is_optional)
        elif budget is not None and start != "after":
            names = [function.name for function in selection.functions] if selection else []
            call_starts = [call_format.header.replace("{name}", name) + call_format.opener for name in names]
            return Grammar(reasoning.budget_alone(start, budget, call_starts), budget_field.partition("`")[0])
    if grammar is None:
        return None
    with lark.as_request_error(grammar.field):
        return Grammar(lark.within_limit(text), grammar.field, prefix)
