"""The Messages API's responses: a message of content blocks, its stream of events, and errors."""

import re
import secrets
from base64 import b64decode, b64encode
from contextlib import suppress
from http import HTTPStatus

import msgspec
from msgspec import Raw

from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.router.anthropic.request import MessagesRequest, ThreadUnsupported
from kvrelay.router.chat.output_events import ArgumentsDelta, OutputEvent, ReasoningDelta, TextDelta, ToolCallStart
from kvrelay.router.chat.service import PreparedChat
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode
from kvrelay.router.http.sse import SseFormat, named_event

_SIGNATURE_PREFIX = b"kvrelay:"
_PLACEHOLDER = "\0"  # for the text in a delta's template
_PING = named_event({"type": "ping"})

_ERROR_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
}
# The chat API's fields that an error may name, and what a client of this API has written instead.
_FIELD_NAMES = {
    "`response_format`": "`output_config.format`",
    "`reasoning_effort`": "`output_config.effort`",
    "`parameters`": "`input_schema`",
    "`stop`": "`stop_sequences`",
    "`tool_calls`": "`tool_use` blocks",
    "`continue_final_message`": "the assistant's prefill in `messages`",
    "`required` or a named function": "`any` or a named tool",
}
_CHAT_FIELDS = re.compile(f"(?:{'|'.join(_FIELD_NAMES)})(?! is not supported$)")
_IMAGE_FIELD = re.compile(r"`messages\[[^`]*\.source` ")


def anthropic_error(error: RequestError) -> Json:
    """Anthropic's error body.

    Claude Code knows some errors by Anthropic's words for them. It then compacts the conversation, or takes an image
    out of it, where otherwise each later turn would fail too.
    """
    message = _CHAT_FIELDS.sub(lambda name: _FIELD_NAMES[name[0]], str(error))
    if isinstance(error, PromptTooLong) and error.tokens:
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    elif _IMAGE_FIELD.match(message):
        message = f"Could not process image: {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    details = {"details": {"error_code": "thread_unsupported_request"}} if isinstance(error, ThreadUnsupported) else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def _signature(omitted: str) -> str:
    """A thinking block's signature, which proves nothing. It carries omitted thinking to the next turn."""
    return b64encode(_SIGNATURE_PREFIX + omitted.encode()).decode()


def thinking_in_signature(signature: str) -> str:
    """The omitted thinking of a block that is sent back. Empty if another server has signed it."""
    with suppress(ValueError):
        if (data := b64decode(signature)).startswith(_SIGNATURE_PREFIX):
            return data.removeprefix(_SIGNATURE_PREFIX).decode()
    return ""


class MessageFormatter:
    """Formats one reply as a message."""

    def __init__(self, chat: PreparedChat, body: MessagesRequest, request_id: str) -> None:
        [self._choice], [self._parser] = chat.generation.choices, chat.new_parsers()
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant", "model": chat.model}
        self._max_tokens, self._stop_sequences = body.max_tokens, body.stop_sequences
        self._omits_thinking = bool(body.thinking and body.thinking.display not in (None, "summarized"))

    def message(self) -> Json:
        events = self._parser.read(self._choice.text, is_last=True) if self._max_tokens else []
        content: list[Json] = []
        call: Json = {}
        for event in events:
            match event:
                case TextDelta():
                    content.append({"type": "text", "text": event.text})
                case ReasoningDelta():
                    shown, omitted = ("", event.text) if self._omits_thinking else (event.text, "")
                    content.append({"type": "thinking", "thinking": shown, "signature": _signature(omitted)})
                case ToolCallStart():
                    content.append(call := _tool_use(event))
                case ArgumentsDelta():
                    call["input"] = (call["input"] or "") + event.text
        for block in content:
            if block.get("input"):
                block["input"] = _tool_input(block["input"])
        return {**self._head, "content": content, **self._stop(), "usage": self._final_usage()}

    def _stop(self) -> Json:
        choice, sequence = self._choice, None
        if choice.finish != "stop" or not self._max_tokens:
            is_full = (
                choice.finish == "length" and len(choice.tokens) == choice.sampling.max_new_tokens < self._max_tokens
            )
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._parser.has_calls:
            reason = "tool_use"
        elif choice.matched in self._stop_sequences:
            reason, sequence = "stop_sequence", choice.matched
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leaves out the cached ones."""
        choice = self._choice
        return {
            "input_tokens": len(choice.prompt) - choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": choice.cached_tokens,
            "output_tokens": min(len(choice.tokens), self._max_tokens),
        }

    def _final_usage(self) -> Json:
        thinking_tokens = self._parser.reasoning_tokens if self._max_tokens else 0
        return self._usage() | {"output_tokens_details": {"thinking_tokens": thinking_tokens}}


class MessageStreamer(MessageFormatter):
    """Formats one reply as a stream, in which one content block is open at a time."""

    def __init__(self, chat: PreparedChat, body: MessagesRequest, request_id: str) -> None:
        super().__init__(chat, body, request_id)
        self._is_plain, self._has_begun = chat.parser_config.is_plain, False
        self._index = -1  # of the last block
        self._open: type[OutputEvent] | None = None  # the class of the open block's deltas
        self._template = b"", b""  # such a delta's event, before and after its text
        self._omitted: list[str] = []

    def sse_format(self) -> SseFormat:
        return SseFormat(
            encode_step=self._step,
            encode_end=self._end,
            encode_error=lambda error: named_event(anthropic_error(error)),
            encode_ping=lambda: self._begin() + _PING,
        )

    def _step(self, choice: Choice, text: str) -> bytes:
        if self._is_plain and self._open and text:
            return encode(text).join(self._template)
        events = self._parser.read(text, is_last=bool(choice.finish)) if self._max_tokens else []
        return self._begin() + b"".join(map(self._event, events))

    def _begin(self) -> bytes:
        if self._has_begun:
            return b""
        self._has_begun = True
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return named_event({"type": "message_start", "message": message})

    def _event(self, event: OutputEvent) -> bytes:
        start = b""
        if isinstance(event, ToolCallStart):
            return self._start_block(_tool_use(event), ArgumentsDelta, "input_json_delta", "partial_json")
        if isinstance(event, TextDelta):
            if self._open is not TextDelta:
                start = self._start_block({"type": "text", "text": ""}, TextDelta, "text_delta", "text")
        elif isinstance(event, ReasoningDelta):
            if self._open is not ReasoningDelta:
                block = {"type": "thinking", "thinking": "", "signature": ""}
                start = self._start_block(block, ReasoningDelta, "thinking_delta", "thinking")
            if self._omits_thinking:
                self._omitted.append(event.text)
                return start
        return start + encode(event.text).join(self._template)

    def _start_block(self, block: Json, deltas: type[OutputEvent], delta_type: str, field: str) -> bytes:
        stop = self._stop_block()
        self._index, self._open = self._index + 1, deltas
        before, _, after = self._delta({"type": delta_type, field: _PLACEHOLDER}).partition(encode(_PLACEHOLDER))
        self._template = before, after
        return stop + named_event({"type": "content_block_start", "index": self._index, "content_block": block})

    def _stop_block(self) -> bytes:
        if self._open is None:
            return b""
        stop = named_event({"type": "content_block_stop", "index": self._index})
        if self._open is not ReasoningDelta:
            return stop
        signature, self._omitted = _signature("".join(self._omitted)), []
        return self._delta({"type": "signature_delta", "signature": signature}) + stop

    def _delta(self, delta: Json) -> bytes:
        return named_event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _end(self) -> bytes:
        """The usage is given in full, as a `message_start` that came with a ping could not know what is cached."""
        delta = named_event({"type": "message_delta", "delta": self._stop(), "usage": self._final_usage()})
        return self._begin() + self._stop_block() + delta + named_event({"type": "message_stop"})


def _tool_use(call: ToolCallStart) -> Json:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": call.name, "input": {}}


def _tool_input(arguments: str) -> Raw | Json:
    """`input` must be an object, so arguments that are malformed or cut short go into one as a string."""
    try:
        msgspec.json.decode(arguments, type=dict[str, Raw])
    except (ValueError, RecursionError):
        return {"INVALID_JSON": arguments}
    return Raw(arguments.encode())
