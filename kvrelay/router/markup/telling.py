"""Rewrites tools, calls and results, for a chat template that would drop or refuse them."""

import json
from itertools import groupby
from typing import Any

from kvrelay.router.markup.formats import CallFormat

_Json = dict[str, Any]


def with_tools_told(messages: list[_Json], tools: list[_Json] | None, call_format: CallFormat) -> list[_Json]:
    """Describes the tools and the call format in the system message."""
    if not tools:
        return messages
    example = call_format.written(
        [f'{{"name": <its name>, "{call_format.arguments_key}": <an object that fits its parameters>}}']
    )
    listing = "\n".join(_dumps(tool["function"]) for tool in tools)
    instructions = f"These functions are at your disposal:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def with_calls_told(messages: list[_Json], call_format: CallFormat) -> list[_Json]:
    """Writes tool calls into the assistant's text, and each turn's results into one user message."""
    rewritten: list[_Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += (_inline_calls(message, call_format) for message in run)
    return rewritten


def with_calls_after_text(messages: list[_Json], call_format: CallFormat) -> list[_Json]:
    """Turns a message with both text and calls into the text that the model would have written for both."""
    return [_inline_calls(message, call_format) if message["content"].strip() else message for message in messages]


def with_calls_apart(messages: list[_Json]) -> list[_Json]:
    """Gives each call a message of its own. A result follows the call with its id, or else the one at its index."""
    turns: list[list[_Json]] = []  # a message, and the tool results after it
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [message for first, *results in turns for message in _split_calls(first, results)]


def _split_calls(message: _Json, results: list[_Json]) -> list[_Json]:
    if len(calls := message.get("tool_calls", [])) < 2:
        return [message, *results]
    rest = {"role": "assistant", "content": ""}
    turns = [[(rest if at else message) | {"tool_calls": [call]}] for at, call in enumerate(calls)]
    places = {call["id"]: at for at, call in enumerate(calls) if "id" in call}
    for at, result in enumerate(results):
        turns[places.get(result.get("tool_call_id"), min(at, len(calls) - 1))].append(result)
    return [each for turn in turns for each in turn]


def _inline_calls(message: _Json, call_format: CallFormat) -> _Json:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = call_format.written(
        [_dumps({"name": each["name"], call_format.arguments_key: each["arguments"]}) for each in functions]
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def as_json_text(arguments: str | _Json) -> str:
    return arguments if isinstance(arguments, str) else _dumps(arguments)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
