"""`/v1/chat/completions`: its route, and the formatters that turn output events into its messages and chunks."""

from msgspec import Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.router.chat.output_events import (
    ArgumentsDelta,
    OutputEvent,
    OutputParser,
    ReasoningDelta,
    TextDelta,
    ToolCallStart,
)
from kvrelay.router.chat.request import ChatRequest, parse_chat
from kvrelay.router.chat.service import ChatService, PreparedChat
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.http.admission import Admission, PreparedRequest
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode, openai_error
from kvrelay.router.openai.common import ResponseFormatter, TokenFields, chat_logprobs, prepared_request, response_head
from kvrelay.router.tokenizer import Tokenizer

MAX_ECHO_CHARACTERS = 2**24  # of all choices together


def routes(service: ChatService, admission: Admission) -> list[Route]:
    async def prepare(fields: Json, request_id: str) -> PreparedRequest:
        body = parse_chat(fields)
        echo = _echoed_text(body)
        if body.echo and body.logprobs and body.prompt_logprobs is None:  # as in vLLM
            body.prompt_logprobs = body.top_logprobs
        chat = await service.prepare(body)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        head = response_head(chat.model, f"chatcmpl-{request_id}", kind)
        is_plain = chat.parser_config.is_plain and body.n == 1 and not chat.generation.choices[0].aux_outputs
        if is_plain and not (body.return_token_ids or echo):
            return prepared_request(chat.generation, body, head, PlainChatFormatter())
        formatter = ParsingChatFormatter(chat, body, service.processor.tokenizer, echo)
        return prepared_request(chat.generation, body, head, formatter, held_bytes=len(echo))

    doc = RouteDoc("Answer a chat", [ChatRequest])
    return [admission.route("POST", "/v1/chat/completions", prepare, doc, errors=openai_error)]


def _echoed_text(body: ChatRequest) -> str:
    """What vLLM's `echo` puts before each choice's content: the text of the last message, if it is the assistant's."""
    last = body.messages[-1]
    if not (body.echo and last.role == "assistant"):
        return ""
    text = last.text()
    if len(text) * body.n > MAX_ECHO_CHARACTERS:
        raise RequestError(f"`echo` would repeat over {MAX_ECHO_CHARACTERS} characters")
    return text


class PlainChatFormatter(ResponseFormatter):
    """Formats a single choice that has only text: the fast path."""

    def full(self, choice: Choice) -> Json:
        return {"message": {"role": "assistant", "content": choice.text}}

    def delta(self, choice: Choice, text: str) -> Json:
        is_first = len(text) == choice.text_length
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


class ParsingChatFormatter(ResponseFormatter):
    """Formats several choices, or one that may have reasoning, tool calls, token ids, logprobs or a hidden state."""

    is_plain = False

    def __init__(self, chat: PreparedChat, body: ChatRequest, tokenizer: Tokenizer, echo: str) -> None:
        self._echo, self._by_id = echo, body.return_tokens_as_token_ids
        self._tokenizer, self._has_tools = tokenizer, bool(chat.parser_config.functions)
        self._parsers, self._token_fields = chat.new_parsers(), TokenFields(body, tokenizer)
        # As in vLLM, a reply that leaves its reasoning out has no token ids or logprobs, which would spell it.
        self._shows_tokens, self._top_logprobs = chat.parser_config.shows_reasoning, body.top_logprobs
        # By the choice's index: the text that waits for its second chunk, and the tokens whose logprobs were sent.
        self._unread: dict[int, str] = {}
        self._tokens_sent = [0] * len(self._parsers)
        self._begun: set[int] = set()

    def full(self, choice: Choice) -> Json:
        parser = self._parsers[choice.index]
        gained = _message_fields(parser.read(choice.text, is_last=True), self._echo)
        message = {"role": "assistant", "content": None if parser.has_calls else ""} | gained
        return {"message": message, **self._choice_fields(choice, parser), **self._hidden_states(choice)}

    def delta(self, choice: Choice, text: str) -> Json | None:
        """Always sends a choice's first delta, as OpenAI's client numbers choices in the order that it sees them."""
        parser = self._parsers[choice.index]
        role = {} if choice.index in self._begun else {"role": "assistant"}
        self._begun.add(choice.index)
        if role and choice.sample_index and choice.aux_outputs and not choice.finish:
            # OpenAI's client would count the logprobs in a later choice's first chunk twice.
            self._unread[choice.index] = text
            return {"delta": role | _message_fields([], self._echo)}
        events = parser.read(self._unread.pop(choice.index, "") + text, is_last=bool(choice.finish))
        delta, choice_fields = _message_fields(events, self._echo if role else ""), self._choice_fields(choice, parser)
        if not (delta or choice_fields or role or choice.finish):
            return None
        if not (delta or parser.has_calls or (self._has_tools and not choice.finish)):
            delta = {"content": ""}
        return {"delta": role | delta | self._hidden_states(choice), **choice_fields}

    def prompt_fields(self, choice: Choice) -> Json:
        return self._token_fields.of_prompt(choice)

    def _choice_fields(self, choice: Choice, parser: OutputParser) -> Json:
        """Returns the choice's fields outside `message`: `finish_reason`, `token_ids` and `logprobs`."""
        fields: Json = {"finish_reason": "tool_calls"} if choice.finish == "stop" and parser.has_calls else {}
        if not self._shows_tokens:
            return fields
        fields |= self._token_fields.of_new_tokens(choice)
        if choice.aux_outputs and choice.aux_outputs.options.logprobs:
            start, self._tokens_sent[choice.index] = self._tokens_sent[choice.index], len(choice.tokens)
            logprobs = chat_logprobs(
                choice, start, len(choice.tokens), self._tokenizer, self._top_logprobs, self._by_id
            )
            fields["logprobs"] = Raw(encode(logprobs))
        return fields

    def _hidden_states(self, choice: Choice) -> Json:
        """Returns the hidden state that a finished choice's last token was sampled from."""
        if not (choice.finish and choice.aux_outputs and choice.aux_outputs.options.states_from is not None):
            return {}
        return {
            "hidden_states": choice.aux_outputs.hidden_states(self._tokenizer.config.hidden_size)[-1:].ravel().tolist()
        }


def _message_fields(events: list[OutputEvent], echo: str) -> Json:
    """The fields of a message, or of a chunk's delta, to which these events add something."""
    fields: Json = {"content": echo} if echo else {}
    for event in events:
        match event:
            case TextDelta():
                fields["content"] = fields.get("content", "") + event.text
            case ReasoningDelta():
                # The first is vLLM's name, and the second DeepSeek's and SGLang's.
                fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + event.text
            case ToolCallStart():
                call = {"index": event.index, "id": event.id, "type": "function"}
                fields.setdefault("tool_calls", []).append(call | {"function": {"name": event.name, "arguments": ""}})
            case ArgumentsDelta():
                calls = fields.setdefault("tool_calls", [{"index": event.index, "function": {"arguments": ""}}])
                calls[-1]["function"]["arguments"] += event.text
    return fields
