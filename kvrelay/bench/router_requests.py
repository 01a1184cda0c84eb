"""The requests of the router benchmarks: one conversation as a body of each API, and the text of each API's stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec

_Json = dict[str, Any]

_QUESTION = "In two sentences, explain to a curious child why the sky is blue at noon but turns red in the evening."
_HEAD = b"POST %b HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


class Tool(NamedTuple):
    name: str
    description: str
    parameters: _Json


class Turn(NamedTuple):
    """An earlier reply with one tool call, and the call's result."""

    text: str
    call_id: str
    tool: str
    arguments: _Json
    result: str

    def function(self) -> _Json:
        return {"name": self.tool, "arguments": msgspec.json.encode(self.arguments).decode()}


@dataclass(frozen=True, slots=True)
class Conversation:
    question: str = _QUESTION
    tools: tuple[Tool, ...] = ()
    turns: tuple[Turn, ...] = ()


PLAIN = Conversation()
WITH_TOOL = Conversation(
    tools=(Tool("search", "Search the web.", {"type": "object", "properties": {"query": {"type": "string"}}}),)
)


def agent_conversation(text: Callable[[int], str], tools: int, turns: int) -> Conversation:
    """A coding agent's conversation. `text` makes up a text of so many tokens."""

    def tool(at: int) -> Tool:
        properties = {name: {"type": "string", "description": text(10)} for name in ("path", "pattern", "reason")}
        return Tool(f"tool_{at}", text(80), {"type": "object", "properties": properties, "required": ["path"]})

    history = (Turn(text(20), f"call_{at}", f"tool_{at % tools}", {"path": text(10)}, text(220)) for at in range(turns))
    return Conversation(text(2000), tuple(map(tool, range(tools))), tuple(history))


class Api(ABC):
    """One of the router's APIs, as a client uses it."""

    name: str
    path: bytes
    messages_field: str
    limit_field: str
    delta_marker: bytes  # occurs once in each event that carries a token, and in no other
    last_event: bytes  # how a complete stream's last event starts
    other_fields: ClassVar[_Json] = {}

    def request(self, conversation: Conversation, seed: int, tokens: int) -> bytes:
        """The HTTP request for a stream of `tokens` tokens."""
        options = {"model": "default", "stream": True, "ignore_eos": True, "seed": seed, self.limit_field: tokens}
        body = msgspec.json.encode(self.prompt_fields(conversation) | options | self.other_fields)
        return _HEAD % (self.path, len(body)) + body

    def prompt_fields(self, conversation: Conversation) -> _Json:
        messages = [{"role": "user", "content": conversation.question}]
        messages += (message for turn in conversation.turns for message in self.messages(turn))
        tools = {"tools": [*map(self.tool, conversation.tools)]} if conversation.tools else {}
        return {self.messages_field: messages} | tools

    @abstractmethod
    def tool(self, tool: Tool) -> _Json: ...

    @abstractmethod
    def messages(self, turn: Turn) -> list[_Json]: ...

    @abstractmethod
    def text(self, delta: _Json) -> str:
        """The text of an event that has the `delta_marker`."""


class _Chat(Api):
    name, path, messages_field, limit_field = "chat", b"/v1/chat/completions", "messages", "max_completion_tokens"
    delta_marker, last_event = b'"delta":{', b"data: [DONE]"

    def tool(self, tool: Tool) -> _Json:
        return {"type": "function", "function": tool._asdict()}

    def messages(self, turn: Turn) -> list[_Json]:
        call = {"id": turn.call_id, "type": "function", "function": turn.function()}
        return [
            {"role": "assistant", "content": turn.text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": turn.call_id, "content": turn.result},
        ]

    def text(self, delta: _Json) -> str:
        text: str = delta["choices"][0]["delta"].get("content", "")
        return text


class _Completions(_Chat):
    """A chat's tools and messages as lines of plain text, with no special tokens."""

    name, path, limit_field, delta_marker = "completions", b"/v1/completions", "max_tokens", b'"text":'

    def prompt_fields(self, conversation: Conversation) -> _Json:
        chat = super().prompt_fields(conversation)
        return {"prompt": msgspec.json.Encoder().encode_lines([*chat.get("tools", ()), *chat["messages"]]).decode()}

    def text(self, delta: _Json) -> str:
        text: str = delta["choices"][0]["text"]
        return text


class _Responses(Api):
    name, path, messages_field, limit_field = "Responses", b"/v1/responses", "input", "max_output_tokens"
    delta_marker, last_event = b'"type":"response.output_text.delta"', b"event: response.incomplete"

    def tool(self, tool: Tool) -> _Json:
        return {"type": "function", **tool._asdict()}

    def messages(self, turn: Turn) -> list[_Json]:
        return [
            {"role": "assistant", "content": turn.text},
            {"type": "function_call", "call_id": turn.call_id, **turn.function()},
            {"type": "function_call_output", "call_id": turn.call_id, "output": turn.result},
        ]

    def text(self, delta: _Json) -> str:
        text: str = delta["delta"]
        return text


class _UnstoredResponses(_Responses):
    name = "Responses, not stored"
    other_fields: ClassVar[_Json] = {"store": False}


class _Messages(Api):
    name, path, messages_field, limit_field = "Messages", b"/v1/messages", "messages", "max_tokens"
    delta_marker, last_event = b'"type":"text_delta"', b"event: message_stop"

    def tool(self, tool: Tool) -> _Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def messages(self, turn: Turn) -> list[_Json]:
        call = {"type": "tool_use", "id": turn.call_id, "name": turn.tool, "input": turn.arguments}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": turn.text}, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": turn.call_id, "content": turn.result}]},
        ]

    def text(self, delta: _Json) -> str:
        text: str = delta["delta"]["text"]
        return text


CHAT, COMPLETIONS, UNSTORED_RESPONSES = _Chat(), _Completions(), _UnstoredResponses()
APIS: tuple[Api, ...] = CHAT, _Responses(), _Messages()
