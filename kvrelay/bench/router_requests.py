"""The requests of the router benchmarks: one conversation as a body of each API, and the text of each API's stream."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

_Json = dict[str, Any]

_QUESTION = "In two sentences, explain to a curious child why the sky is blue at noon but turns red in the evening."
_HEAD = b"POST %b HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


class Tool(NamedTuple):
    name: str
    description: str
    parameters: _Json


@dataclass(frozen=True, slots=True)
class Conversation:
    question: str = _QUESTION
    tools: tuple[Tool, ...] = ()


PLAIN = Conversation()
WITH_TOOL = Conversation(
    tools=(Tool("search", "Search the web.", {"type": "object", "properties": {"query": {"type": "string"}}}),)
)


class Api(ABC):
    """One of the router's APIs, as a client with default options uses it."""

    name: str
    path: bytes
    limit_field: str
    delta_marker: bytes  # occurs once in each event that carries a token, and in no other
    last_event: bytes  # how a complete stream's last event starts

    def request(self, conversation: Conversation, seed: int, tokens: int) -> bytes:
        """The HTTP request for a stream of `tokens` tokens."""
        options = {"model": "default", "stream": True, "ignore_eos": True, "seed": seed, self.limit_field: tokens}
        body = msgspec.json.encode(self.fields(conversation) | options)
        return _HEAD % (self.path, len(body)) + body

    @abstractmethod
    def fields(self, conversation: Conversation) -> _Json: ...

    @abstractmethod
    def text(self, delta: _Json) -> str:
        """The text of an event that has the `delta_marker`."""


class _Chat(Api):
    name, path, limit_field = "chat", b"/v1/chat/completions", "max_completion_tokens"
    delta_marker, last_event = b'"delta":{', b"data: [DONE]"

    def fields(self, conversation: Conversation) -> _Json:
        tools = [{"type": "function", "function": tool._asdict()} for tool in conversation.tools]
        return {"messages": [{"role": "user", "content": conversation.question}]} | ({"tools": tools} if tools else {})

    def text(self, delta: _Json) -> str:
        text: str = delta["choices"][0]["delta"].get("content", "")
        return text


class _Responses(Api):
    name, path, limit_field = "Responses", b"/v1/responses", "max_output_tokens"
    delta_marker, last_event = b'"type":"response.output_text.delta"', b"event: response.incomplete"

    def fields(self, conversation: Conversation) -> _Json:
        tools = [{"type": "function", "strict": False, **tool._asdict()} for tool in conversation.tools]
        return {"input": [{"role": "user", "content": conversation.question}]} | ({"tools": tools} if tools else {})

    def text(self, delta: _Json) -> str:
        text: str = delta["delta"]
        return text


class _Messages(Api):
    name, path, limit_field = "Messages", b"/v1/messages", "max_tokens"
    delta_marker, last_event = b'"type":"text_delta"', b"event: message_stop"

    def fields(self, conversation: Conversation) -> _Json:
        tools = [{"name": name, "description": text, "input_schema": each} for name, text, each in conversation.tools]
        return {"messages": [{"role": "user", "content": conversation.question}]} | ({"tools": tools} if tools else {})

    def text(self, delta: _Json) -> str:
        text: str = delta["delta"]["text"]
        return text


CHAT = _Chat()
APIS: tuple[Api, ...] = CHAT, _Responses(), _Messages()
