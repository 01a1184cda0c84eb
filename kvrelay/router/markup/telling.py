"""Puts tools, calls and results into plain messages, for a chat template that would drop them."""

import json
from itertools import groupby
from typing import Any

from kvrelay.router.markup.formats import CallFormat

Json = dict[str, Any]


def with_tools_told(messages: list[Json], tools: list[Json], form: CallFormat) -> list[Json]:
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


def _with_calls(message: Json, form: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = form.written([_json({"name": each["name"], form.arguments_key: each["arguments"]}) for each in functions])
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
