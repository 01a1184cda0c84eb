"""Rewrites tools, calls and results, for a chat template that would drop or refuse them."""

import json
from itertools import groupby
from typing import Any

from kvrelay.router.markup.formats import CallFormat

Json = dict[str, Any]


def with_tools_told(messages: list[Json], tools: list[Json] | None, form: CallFormat) -> list[Json]:
    if not tools:
        return messages
    example = form.written([f'{{"name": <its name>, "{form.arguments_key}": <an object that fits its parameters>}}'])
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    told = f"These functions are at your disposal:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{told}"}, *messages[1:]]
    return [{"role": "system", "content": told}, *messages]


def with_calls_told(messages: list[Json], form: CallFormat) -> list[Json]:
    """The results of one turn's calls become one message of the user."""
    told: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            told.append({"role": "user", "content": "\n".join(results)})
        else:
            told += (_with_calls(message, form) for message in run)
    return told


def with_calls_after_text(messages: list[Json], form: CallFormat) -> list[Json]:
    """A message that has both text and calls becomes the text that the model would have written for both."""
    return [_with_calls(message, form) if message["content"].strip() else message for message in messages]


def with_calls_apart(messages: list[Json]) -> list[Json]:
    """Each call becomes a message of its own. A result follows the call with its id, or else that in its place."""
    turns: list[list[Json]] = []  # a message, and the results behind it
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [message for first, *results in turns for message in _apart(first, results)]


def _apart(message: Json, results: list[Json]) -> list[Json]:
    if len(calls := message.get("tool_calls", [])) < 2:
        return [message, *results]
    rest = {"role": "assistant", "content": ""}
    turns = [[(rest if at else message) | {"tool_calls": [call]}] for at, call in enumerate(calls)]
    places = {call["id"]: at for at, call in enumerate(calls) if "id" in call}
    for at, result in enumerate(results):
        turns[places.get(result.get("tool_call_id"), min(at, len(calls) - 1))].append(result)
    return [each for turn in turns for each in turn]


def _with_calls(message: Json, form: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = form.written([_json({"name": each["name"], form.arguments_key: each["arguments"]}) for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def as_json_text(arguments: str | Json) -> str:
    return arguments if isinstance(arguments, str) else _json(arguments)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
