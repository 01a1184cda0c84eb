"""Rewrites of a chat's messages that keep what they say, for a template that refuses or drops them as they are."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from kvrelay.router.markup.formats import short_id

_Json = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # under which templates read a message's reasoning

_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}


def with_short_ids(messages: list[_Json]) -> list[_Json]:
    """Gives each call and result an id of nine characters, and each result the name of its function.

    A result without an id belongs to the first call that is still unanswered.
    """
    repaired, names, unanswered = [], dict[str, str](), deque[str]()
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": short_id(call.get("id") or f"{place}.{index}")}
                for index, call in enumerate(message["tool_calls"])
            ]
            names |= {call["id"]: call["function"]["name"] for call in calls}
            unanswered = deque(call["id"] for call in calls)
            repaired.append(message | {"tool_calls": calls})
        elif message["role"] == "tool":
            call_id = short_id(message.get("tool_call_id") or (unanswered.popleft() if unanswered else str(place)))
            repaired.append({"name": names.get(call_id, "")} | message | {"tool_call_id": call_id})
        else:
            repaired.append(message)
    return repaired


def with_object_arguments(messages: list[_Json]) -> list[_Json]:
    """Wraps arguments that are not a JSON object, such as those of a truncated call, in one."""
    return with_arguments(messages, lambda given: {"arguments": given} if isinstance(given, str) else given)


def with_arguments(messages: list[_Json], convert: Callable[[Any], Any]) -> list[_Json]:
    def converted(call: _Json) -> _Json:
        return call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": [*map(converted, message["tool_calls"])]} if "tool_calls" in message else message
        for message in messages
    ]


def with_reasoning_as(messages: list[_Json], key: str) -> list[_Json]:
    return [each | {key: each["reasoning_content"]} if "reasoning_content" in each else each for each in messages]


def with_speakers_named(messages: list[_Json]) -> list[_Json]:
    """Prefixes each message with its `name`, where a role's messages have several names.

    Assistant messages are left alone, as the model would then start its replies with a name.
    """
    speakers = {(each["role"], each["name"]) for each in messages if "name" in each}
    if len(speakers) < 2:
        return messages
    counts = Counter(role for role, _ in speakers if role in ("user", "system"))
    return [
        each | {"content": f"{each['name']}: {each['content']}"}
        if "name" in each and counts[each["role"]] > 1
        else each
        for each in messages
    ]


def without_reasoning(messages: list[_Json]) -> list[_Json]:
    return [{key: value for key, value in message.items() if key not in REASONING_KEYS} for message in messages]


def without_empty_messages(messages: list[_Json]) -> list[_Json]:
    """Gives an empty message a space. A reply is empty if it ends at once, or within its reasoning."""
    return [each if each["content"] or "tool_calls" in each else each | {"content": " "} for each in messages]


def with_one_system_message(messages: list[_Json]) -> list[_Json]:
    """Joins the leading system messages, and turns later ones into user messages."""
    first = [*takewhile(lambda message: message["role"] == "system", messages)]
    return ([_join_messages(first)] if first else []) + without_system_role(messages[len(first) :])


def without_system_role(messages: list[_Json]) -> list[_Json]:
    """Turns each system message into a user message, joined with the user messages beside it."""
    repaired: list[_Json] = []
    for is_instruction, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = [*group]
        has_system = is_instruction and any(message["role"] == "system" for message in run)
        repaired += [_join_messages(run) | {"role": "user"}] if has_system else run
    return repaired


def with_alternating_roles(messages: list[_Json]) -> list[_Json]:
    """Makes user and assistant alternate, the user first. Tool calls and their results do not count as a turn."""
    repaired, speaker = list[_Json](), None
    for (role, is_call), group in groupby(messages, lambda message: (message["role"], "tool_calls" in message)):
        if role == "assistant" and speaker is None:
            repaired.append({"role": (speaker := "user"), "content": ""})
        if is_call or role not in ("user", "assistant"):
            repaired += group
            continue
        if role == speaker:
            repaired.append({"role": "assistant" if role == "user" else "user", "content": ""})
        repaired.append(_join_messages([*group]))
        speaker = role
    return repaired


def with_optional_fields(tools: list[_Json]) -> list[_Json]:
    """Gives each function an empty description and empty parameters, if it lacks them."""
    functions = ({"description": "", "parameters": {}} | tool["function"] for tool in tools)
    completed = (function | {"parameters": _NO_PARAMETERS | function["parameters"]} for function in functions)
    return [{"type": "function", "function": {"name": function["name"]} | function} for function in completed]


def _join_messages(messages: list[_Json]) -> _Json:
    return messages[-1] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}
