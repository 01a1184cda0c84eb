"""`ResponseWriter`: turns output events into a response's items, and into the numbered events of its stream."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import accumulate

from msgspec import Raw

from kvrelay.protocol.errors import RequestError
from kvrelay.router.chat.output_events import ArgumentsDelta, OutputEvent, ReasoningDelta, TextDelta, ToolCallStart
from kvrelay.router.chat.request import CalledFunction
from kvrelay.router.chat.service import PreparedChat
from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.http.bodies import Json
from kvrelay.router.http.responses import encode
from kvrelay.router.http.sse import SseFormat, named_event, with_stream_interval
from kvrelay.router.openai.common import chat_logprobs
from kvrelay.router.openai.responses.items import CUSTOM_INPUT, encode_reasoning
from kvrelay.router.openai.responses.request import OutputStyle, responses_error
from kvrelay.router.openai.responses.store import item_id, response_json
from kvrelay.router.openai.responses.tools import CustomTool, FunctionTool, ToolSearch
from kvrelay.router.tokenizer import Tokenizer

_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}  # by the choice's `finish`


@dataclass(frozen=True, slots=True, kw_only=True)
class _ItemKind:
    """How one kind of output item is written and streamed."""

    name: str  # its `type`
    id_prefix: str
    takes: type  # the class of the deltas that extend it
    events: str  # its `.delta` and `.done` events are named after this, if it has any
    key: str = "text"  # under which its whole text stands
    streams: bool = True  # false if its text is known only when the model's arguments are whole
    # For an item whose text is in a part: the part's type, the item's list of parts, and the name of the part's events.
    part: str = ""
    parts: str = "content"
    part_events: str = "response.content_part"


_MESSAGE = _ItemKind(
    name="message", id_prefix="msg", takes=TextDelta, events="response.output_text", part="output_text"
)
_REASONING = _ItemKind(
    name="reasoning", id_prefix="rs", takes=ReasoningDelta, events="response.reasoning_text", part="reasoning_text"
)
_SUMMARY = _ItemKind(
    name="reasoning",
    id_prefix="rs",
    takes=ReasoningDelta,
    events="response.reasoning_summary_text",
    part="summary_text",
    parts="summary",
    part_events="response.reasoning_summary_part",
)
_FUNCTION_CALL = _ItemKind(
    name="function_call",
    id_prefix="fc",
    takes=ArgumentsDelta,
    events="response.function_call_arguments",
    key="arguments",
)
_CUSTOM_CALL = _ItemKind(
    name="custom_tool_call",
    id_prefix="ctc",
    takes=ArgumentsDelta,
    events="response.custom_tool_call_input",
    key="input",
    streams=False,
)
_SEARCH_CALL = _ItemKind(
    name="tool_search_call", id_prefix="tsc", takes=ArgumentsDelta, events="", key="arguments", streams=False
)
_CALL_KINDS = {FunctionTool: _FUNCTION_CALL, CustomTool: _CUSTOM_CALL, ToolSearch: _SEARCH_CALL}


@dataclass(slots=True)
class _OpenItem:
    """The output item that is being generated."""

    kind: _ItemKind
    fields: Json  # without its text
    address: Json  # the fields by which an event refers to its text
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


class ResponseWriter:
    """Writes one response. Call `finish` once the generation has ended, and then read the result.

    Most steps add text to the open item. Their event is encoded once for the item, around its text and its number.
    """

    def __init__(
        self,
        *,
        response_id: str,
        chat: PreparedChat,
        style: OutputStyle,
        settings: bytes,
        tokenizer: Tokenizer,
        streams: bool,
    ) -> None:
        """`settings` is the JSON of the fields that repeat the request."""
        self._id, self._style, self._settings, self._streams = response_id, style, settings, streams
        self._choice, self._created_at = chat.generation.choices[0], int(time.time())
        self._parser, self._is_plain = chat.new_parsers()[0], chat.parser_config.is_plain
        has_logprobs = self._choice.aux_outputs and chat.parser_config.shows_reasoning  # as in a chat
        self._logprobs = _TextLogprobs(self._choice, tokenizer) if has_logprobs else None
        self._read_characters = 0
        self._blank = ""  # whitespace, which begins no message unless text follows
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._events: list[bytes] = []  # that are still to be sent
        self._sequence_number = 0  # of the next event
        self._fast_kind: type | None = None  # the deltas for which `_delta_event` and `_texts` are all that is needed
        self._delta_event, self._texts = b"", list[str]()

    def sse_format(self, is_stored: bool, final_response: Callable[[], Raw]) -> SseFormat:
        """Queues the opening events, which go out with the first step or ping."""
        opening = Raw(response_json(self._result("in_progress"), self._settings, is_stored))
        self._emit("response.created", response=opening)
        self._emit("response.in_progress", response=opening)

        def encode_end() -> bytes:
            kind = "response.completed" if self._choice.finish == "stop" else "response.incomplete"
            self._emit(kind, response=final_response())
            return self._take_events()

        def encode_ping() -> bytes:
            """Once the generation has ended, `finish` may be adding events on another thread."""
            return (not self._choice.finish and self._take_events()) or b": ping\n\n"

        return SseFormat(
            encode_step=with_stream_interval(self._encode_step, [self._choice]),
            encode_end=encode_end,
            encode_error=self._encode_error,
            encode_ping=encode_ping,
        )

    def finish(self) -> bytes:
        """Reads the rest of the output. Returns the JSON of the response, less its settings."""
        choice = self._choice
        self._write(self._parser.read(choice.text[self._read_characters :], is_last=True))
        status = _STATUSES[choice.finish or "abort"]
        has_answer = self._parser.has_calls or any(item["type"] == "message" for item in self._output)
        if status == "completed" and not (has_answer or (self._open and self._open.kind is _MESSAGE)):
            self._begin(_MESSAGE)  # Clients take the answer from a message, even if it is empty.
        self._close("completed" if status == "completed" else "incomplete")
        return self._result(status)

    def _encode_step(self, choice: Choice, text: str) -> bytes | None:
        """The last step is left to `finish`, so that the response is stored before its client sees it end."""
        if choice.finish:
            return None
        self._read_characters += len(text)
        if not (self._is_plain and self._fast_kind and text):
            events = self._parser.read(text, False)
            if len(events) != 1 or type(events[0]) is not self._fast_kind:
                self._write(events)
                return self._take_events()
            text = events[0].text  # type: ignore[union-attr]
        self._texts.append(text)
        self._sequence_number += 1
        return self._delta_event % (encode(text), self._sequence_number - 1)

    def _encode_error(self, error: RequestError) -> bytes:
        """The `error` event also has the usual error body, which makes OpenAI's clients raise."""
        body = responses_error(error)["error"]
        code = "invalid_prompt" if error.status == HTTPStatus.BAD_REQUEST else "server_error"
        code = "rate_limit_exceeded" if error.status == HTTPStatus.TOO_MANY_REQUESTS else code
        self._emit("error", code=code, message=body["message"], param=body["param"], error=body)
        if self._open:  # It gets no `done` event, on which a client would run a call that is cut short.
            self._output.append(self._item(self._open, "incomplete"))
        result = self._result("failed", {"code": code, "message": body["message"]})
        self._emit("response.failed", response=Raw(response_json(result, self._settings, is_stored=False)))
        return self._take_events()

    def _write(self, events: list[OutputEvent]) -> None:
        for event in events:
            if isinstance(event, ToolCallStart):
                tool, self._blank = self._style.tools[event.name], ""
                named = {"execution": "client"} if tool.kind is ToolSearch else {"name": tool.name}
                named |= {"namespace": tool.namespace} if tool.namespace else {}
                self._begin(_CALL_KINDS[tool.kind], named | {"call_id": event.id})
            elif self._open and isinstance(event, self._open.kind.takes):
                self._extend(self._open, event.text)
            elif isinstance(event, ReasoningDelta):
                self._extend(self._begin(_SUMMARY if self._style.has_summary else _REASONING), event.text)
            elif event.text.isspace() and not self._is_plain:
                self._blank += event.text
            else:
                text, self._blank = self._blank + event.text, ""
                self._extend(self._begin(_MESSAGE), text)

    def _begin(self, kind: _ItemKind, named: Json | None = None) -> _OpenItem:
        self._close("completed")
        index = len(self._output)
        fields: Json = {"id": item_id(kind.id_prefix, self._id, index), "type": kind.name, **(named or {})}
        address = {"item_id": fields["id"], "output_index": index}
        if kind.part:
            fields |= {"role": "assistant", "content": []} if kind is _MESSAGE else {"summary": [], "content": []}
            address[f"{kind.parts}_index"] = 0
        item = self._open = _OpenItem(kind, fields, address)
        empty = fields if kind.part else fields | {kind.key: ""}
        self._emit("response.output_item.added", output_index=index, item=empty | {"status": "in_progress"})
        if kind.part:
            self._emit(f"{kind.part_events}.added", **address, part=_part(item, ""))
        if self._streams and kind.streams and not self._logprobs:
            shared: Json = {"type": f"{kind.events}.delta", **address} | ({"logprobs": []} if kind is _MESSAGE else {})
            self._delta_event = named_event(shared | {"delta": Raw(b"%b"), "sequence_number": Raw(b"%d")})
            self._fast_kind, self._texts = kind.takes, item.texts
        return item

    def _extend(self, item: _OpenItem, text: str) -> None:
        item.texts.append(text)
        logprobs = self._logprobs.take(text) if self._logprobs and item.kind.part else []
        if item.kind is _MESSAGE:
            item.logprobs += logprobs
            self._emit("response.output_text.delta", **item.address, delta=text, logprobs=logprobs)
        elif item.kind.streams:
            self._emit(f"{item.kind.events}.delta", **item.address, delta=text)

    def _close(self, status: str) -> None:
        item, self._open, self._fast_kind = self._open, None, None
        if not item:
            return
        kind, done = item.kind, self._item(item, status)
        holder = done[kind.parts][0] if kind.part else done
        if kind is _CUSTOM_CALL:
            self._emit(f"{kind.events}.delta", **item.address, delta=done["input"])
        whole = {kind.key: holder[kind.key]} | ({"logprobs": item.logprobs} if kind is _MESSAGE else {})
        if kind.events:
            self._emit(f"{kind.events}.done", **item.address, **whole)
        if kind.part:
            self._emit(f"{kind.part_events}.done", **item.address, part=holder)
        self._emit("response.output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)

    def _item(self, item: _OpenItem, status: str) -> Json:
        kind, text = item.kind, "".join(item.texts)
        fields = item.fields | {"status": status}
        if kind.name == "reasoning" and self._style.has_encrypted_content:
            fields["encrypted_content"] = encode_reasoning(text)
        if kind.part:
            return fields | {kind.parts: [_part(item, text)]}
        if kind is _FUNCTION_CALL:
            return fields | {"arguments": text}
        # Arguments of another form are passed on whole, for the tool to refuse.
        arguments = CalledFunction("", text).for_template()["arguments"]
        if kind is _SEARCH_CALL:
            return fields | {"arguments": arguments}
        given = arguments.get(CUSTOM_INPUT) if isinstance(arguments, dict) else None
        return fields | {"input": given if isinstance(given, str) else text}

    def _result(self, status: str, error: Json | None = None) -> bytes:
        return encode(
            {
                "id": self._id,
                "object": "response",
                "created_at": self._created_at,
                "completed_at": int(time.time()) if status == "completed" else None,
                "status": status,
                "error": error,
                "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
                "output": self._output,
                "usage": None if status == "in_progress" else self._usage(),
            }
        )

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": len(choice.prompt),
            "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": len(choice.prompt) + len(choice.tokens),
        }

    def _emit(self, kind: str, **fields: object) -> None:
        if self._streams:
            self._events.append(named_event({"type": kind, **fields, "sequence_number": self._sequence_number}))
            self._sequence_number += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _part(item: _OpenItem, text: str) -> Json:
    part = {"type": item.kind.part, "text": text}
    return part | {"annotations": [], "logprobs": item.logprobs} if item.kind is _MESSAGE else part


class _TextLogprobs:
    """Finds the tokens that spell each delta, so that a message has no logprobs of reasoning, markers or tool calls."""

    def __init__(self, choice: Choice, tokenizer: Tokenizer) -> None:
        self._choice, self._tokenizer, self._next = choice, tokenizer, 0

    def take(self, text: str) -> list[Json]:
        """The logprobs of the next tokens that spell `text`. If none do exactly, those of all that are not taken."""
        choice, wanted = self._choice, text.encode()
        last = len(choice.tokens) - isinstance(choice.matched, int)  # a stop token has no text
        pieces = [self._tokenizer.token_bytes(token) for token in choice.tokens[self._next : last]]
        spelling, offsets = b"".join(pieces), [0, *accumulate(map(len, pieces))]
        start, end = 0, len(pieces)
        for at, piece in enumerate(pieces):
            # A parser may have dropped the whitespace that a token starts with.
            begins = offsets[at], offsets[at + 1] - len(piece.lstrip() or piece)
            if piece and (found := [each for each in begins if spelling.startswith(wanted, each)]):
                start, end = at, bisect_left(offsets, found[0] + len(wanted))
                break
        start, self._next = self._next + start, self._next + end
        entries: list[Json] = chat_logprobs(choice, start, self._next, self._tokenizer)["content"]
        return entries
