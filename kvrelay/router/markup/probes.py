"""Finds out what a chat template leaves out of a prompt, by rendering a chat whose texts are unique numbers."""

import hashlib
import re
from dataclasses import replace
from typing import Any

import msgspec

from kvrelay.router.text.chat import Chat

_Json = dict[str, Any]

_PROBE_PREFIX = "7391"
_PROBE_NUMBERS = re.compile(rf"{_PROBE_PREFIX}\d{{6}}")


class Probe:
    """A copy of a chat whose texts are unique numbers, to find out which parts a template drops.

    Searching for the real texts would miss those that a template quotes, and find short ones by chance. Reasoning, and
    an assistant's text beside its calls, are not checked: templates drop those on purpose.
    """

    def __init__(self, chat: Chat) -> None:
        self._parts: dict[str, str] = {}  # what each number stands for, worded for an error message
        tools = chat.tools and [*map(self._tool, chat.tools)]
        self.chat = replace(chat, messages=[*map(self._message, chat.messages)], tools=tools)

    def missing_from(self, prompt: str) -> str | None:
        shown = set(_PROBE_NUMBERS.findall(prompt))
        return next((part for number, part in self._parts.items() if number not in shown), None)

    def _number(self, part: str) -> str:
        number = f"{_PROBE_PREFIX}{len(self._parts):06}"
        self._parts[number] = part
        return number

    def _message(self, message: _Json) -> _Json:
        probe = {key: "a" if isinstance(value, str) and value else value for key, value in message.items()}
        probe |= {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
        if "tool_calls" in message:
            probe["tool_calls"] = [*map(self._call, message["tool_calls"])]
        elif message["content"].strip():
            probe["content"] = self._number(f"a {message['role']} message in `messages`")
        return probe

    def _call(self, call: _Json) -> _Json:
        part, arguments = "the `tool_calls` in `messages`", call["function"]["arguments"]
        if arguments:
            arguments = self._number(part) if isinstance(arguments, str) else {"a": self._number(part)}
        return call | {"function": {"name": self._number(part), "arguments": arguments}}

    def _tool(self, tool: _Json) -> _Json:
        function = tool["function"] | {"name": self._number("`tools`")}
        if function.get("description"):
            function["description"] = self._number("`tools`")
        if (given := function.get("parameters", {})).get("properties"):
            parameters = parameters_with(self._number("`tools`"))
            function["parameters"] = {key: value for key, value in parameters.items() if key in given}
        return tool | {"function": function}


def shape_of(chat: Chat) -> bytes:
    """A digest that two chats share if a template renders the same parts of both."""
    numbers: dict[str | None, int] = {}  # for the ids of calls, of which only equality matters

    def of_call(call: _Json) -> tuple[int, bool, bool]:
        arguments = call["function"]["arguments"]
        return numbers.setdefault(call.get("id"), len(numbers)), isinstance(arguments, str), bool(arguments)

    def of_message(message: _Json) -> tuple[object, ...]:
        calls, answers = [*map(of_call, message.get("tool_calls", ()))], numbers.get(message.get("tool_call_id"))
        return message["role"], [*message], bool(message["content"].strip()), calls, answers

    shape = [*map(of_message, chat.messages)], chat.tools, chat.variables, chat.opens_reply, chat.continues
    return hashlib.sha256(msgspec.json.encode(shape)).digest()


def parameters_with(name: str) -> _Json:
    """A JSON schema for a function with one required string parameter."""
    return {"type": "object", "properties": {name: {"type": "string", "description": "a"}}, "required": [name]}
