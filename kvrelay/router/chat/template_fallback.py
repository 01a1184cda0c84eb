"""Fallbacks for a chat template that refuses a chat, or silently drops a part of it.

The messages are rewritten, with their meaning intact, until the template renders all of them. For a template that
knows no tools, the tools, calls and results become plain text.
"""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import count, groupby, pairwise, takewhile
from typing import Any

import msgspec

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.reply_formats import ToolCallFormat, short_id, to_json
from kvrelay.router.chat.template import ChatPrompt, ChatTemplate
from kvrelay.router.grammar import lark

_Json = dict[str, Any]
MessageRewrite = Callable[[list[_Json]], list[_Json]]  # of a chat's messages

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # under which templates read a message's reasoning

# The fallback steps, in the order in which they are tried: those that change the prompt least come first.
_FALLBACK_STEPS = (
    *("ids", "arguments", "optional fields", "schemas", "open objects", "empty messages", "reasoning"),
    *("calls apart", "one system message", "alternation", "system role", "calls as text", "tools as text"),
)
_MAX_SHAPES = 2**14  # chat shapes that are remembered as rendering completely
_RECENT_EXCHANGES = 16  # of a long chat, which are all probed
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_NUMBERED_ID = "functions."
_PROBE_PREFIX = "7391"
_PROBE_NUMBERS = re.compile(rf"{_PROBE_PREFIX}\d{{6}}")


class _DroppedContent(RequestError):
    """The template has rendered a chat, but silently dropped a part of it."""


class FallbackRenderer:
    """Renders a chat so that all of it reaches the prompt, with as few rewrites as the template needs."""

    def __init__(
        self,
        template: ChatTemplate,
        call_format: ToolCallFormat,
        always: tuple[str, ...],
        rewrites: list[MessageRewrite],
        quotes_arguments: bool,
    ) -> None:
        """Every chat gets the steps `always`, and `rewrites`. With `quotes_arguments`, arguments become JSON text."""
        self._template, self._call_format = template, call_format
        self._rewrites, self._quotes_arguments = rewrites, quotes_arguments
        self._always = always
        self._probed_shapes: dict[bytes, bool] = {}
        self._probed_counts: dict[bytes, Counter[str]] = {}  # the most messages that were all shown, by variables

    def render(self, chat: ChatPrompt) -> str:
        """The prompt. If no rewrite helps, raises the template's error for the chat as it was given."""
        for rewrite in self._rewrites:
            if (messages := rewrite(chat.messages)) is not chat.messages:
                chat = replace(chat, messages=messages)
        steps, tried = [*self._always], self._rewritten(chat, self._always)
        try:
            return self._render_completely(tried)
        except RequestError as error:
            if not (isinstance(error, _DroppedContent) or _deserves_fallback(chat)):
                raise
            refusal = error
        for step in _FALLBACK_STEPS:
            steps.append(step)
            previous, tried = tried, self._rewritten(chat, steps)
            if tried != previous and (prompt := self._try_render(tried)):
                return self._without_needless_steps(chat, steps, tried, prompt)
        raise refusal

    def _without_needless_steps(self, chat: ChatPrompt, steps: list[str], fitted: ChatPrompt, prompt: str) -> str:
        for step in reversed(steps[len(self._always) : -1]):
            fewer = [*self._always, *(each for each in steps if each != step)]
            candidate = self._rewritten(chat, fewer)
            if shorter := prompt if candidate == fitted else self._try_render(candidate):
                steps, fitted, prompt = fewer, candidate, shorter
        return prompt

    def _rewritten(self, chat: ChatPrompt, steps: Collection[str]) -> ChatPrompt:
        """The chat after these steps. Each rewrite runs before those that its result may need."""
        has_tools = chat.tools or any("tool_calls" in each or each["role"] == "tool" for each in chat.messages)
        if not has_tools and len(steps) == len(self._always):
            return chat
        tools = with_optional_fields(chat.tools) if chat.tools and "optional fields" in steps else chat.tools
        with lark.as_request_error("tools"):
            tools = with_simple_schemas(tools) if "schemas" in steps else tools
            tools = with_open_objects(tools) if "open objects" in steps else tools
        listed = tools if "tools as text" in steps else None
        rewrites: dict[str, MessageRewrite] = {
            "reasoning": without_reasoning,
            "calls as text": lambda messages: with_calls_as_text(messages, self._call_format),
            "tools as text": lambda messages: with_tools_as_text(messages, listed, self._call_format),
            "ids": with_short_ids,
            "arguments": with_object_arguments,
            "calls apart": with_one_call_per_message,
            "one system message": with_one_system_message,
            "system role": without_system_role,
            "alternation": with_alternating_roles,
            "empty messages": without_empty_messages,
        }
        messages = chat.messages
        with lark.as_request_error("messages"):
            for step, rewrite in rewrites.items():
                messages = rewrite(messages) if step in steps else messages
            if self._quotes_arguments:
                messages = with_arguments(messages, as_json_text)
        return replace(chat, messages=messages, tools=None if listed else tools)

    def _try_render(self, chat: ChatPrompt) -> str:
        try:
            return self._render_completely(chat)
        except RequestError:
            return ""

    def _render_completely(self, chat: ChatPrompt) -> str:
        prompt = self._template.render(chat)
        sample = _sample_of_exchanges(chat.messages)
        is_sampled = len(sample) < len(chat.messages) and self._probe(replace(chat, messages=sample))
        if not (is_sampled and self._shows_as_many_messages(chat)):
            self._probe(chat)
        return prompt

    def _shows_as_many_messages(self, chat: ChatPrompt) -> bool:
        """Whether the template is known to show so many messages of each kind, and not only its last ones.

        A chat that sets a record is probed with its second half repeated, so that the next turns set none.
        """
        key = hashlib.sha256(msgspec.json.encode((bool(chat.tools), chat.variables))).digest()
        if _count_kinds(chat.messages) <= (known := self._probed_counts.get(key, Counter())):
            return True
        starts = _exchange_starts(chat.messages)
        longer = chat.messages[: starts[-1]] + chat.messages[starts[len(starts) // 2] :]
        with suppress(_DroppedContent):
            if self._probe(replace(chat, messages=longer)):
                if len(self._probed_counts) >= _MAX_SHAPES:
                    self._probed_counts.clear()
                self._probed_counts[key] = known | _count_kinds(longer)
                return True
        return False

    def _probe(self, chat: ChatPrompt) -> bool:
        """Raises if the template drops a part of such a chat. False if it refuses the probe, which proves nothing."""
        if (is_rendered := self._probed_shapes.get(digest := _shape_digest(chat))) is None:
            probe = _ProbeChat(chat)
            if (shown := self._template.try_render(probe.chat)) and (part := probe.missing_from(shown)):
                raise _DroppedContent(f"the chat template leaves out {part}")
            if len(self._probed_shapes) >= _MAX_SHAPES:
                self._probed_shapes.clear()
            self._probed_shapes[digest] = is_rendered = bool(shown)
        return is_rendered


def _deserves_fallback(chat: ChatPrompt) -> bool:
    """Whether the chat has tools, or messages of a form that this server's own replies produce.

    If not, the template's refusal is about what the client wrote, and is passed on without trying rewrites.
    """
    roles = [message["role"] for message in chat.messages]
    if chat.tools or "tool" in roles or ("assistant", "assistant") in pairwise(roles):
        return True
    replies = (message for message in chat.messages if message["role"] == "assistant")
    return any(not reply["content"].strip() or reply.keys() & {"tool_calls", "reasoning_content"} for reply in replies)


class _ProbeChat:
    """A copy of a chat whose texts are unique numbers, to find out which parts a template drops.

    Searching for the real texts would miss those that a template quotes, and find short ones by chance. Reasoning, and
    an assistant's text beside its calls, are not checked: templates drop those on purpose.
    """

    def __init__(self, chat: ChatPrompt) -> None:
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
        name = self._number(part)
        if call.get("id", "").startswith(_NUMBERED_ID):  # Kimi's templates show the name only as a part of the id
            call = call | {"id": f"{call['id']}{name}"}
        return call | {"function": {"name": name, "arguments": arguments}}

    def _tool(self, tool: _Json) -> _Json:
        function = tool["function"] | {"name": self._number("`tools`")}
        if function.get("description"):
            function["description"] = self._number("`tools`")
        if (given := function.get("parameters", {})).get("properties"):
            parameters = parameters_with(self._number("`tools`"))
            function["parameters"] = {key: value for key, value in parameters.items() if key in given}
        return tool | {"function": function}


def _sample_of_exchanges(messages: list[_Json]) -> list[_Json]:
    """The messages that stand for a long chat in a probe, so that each turn renders its history only once.

    An exchange is a reply and the messages up to the next. The sample has the recent exchanges, and the first and the
    last of each shape. So if one shape comes anywhere before another in the chat, it does in the sample too.
    """
    if len(messages) <= _RECENT_EXCHANGES:
        return messages
    exchanges = [messages[start:end] for start, end in pairwise([*_exchange_starts(messages), len(messages)])]
    places: dict[bytes, list[int]] = {}  # by shape
    for at, exchange in enumerate(exchanges):
        ids = {None, *(call.get("id") for call in exchange[0].get("tool_calls", ()))}
        if any(message.get("tool_call_id") not in ids for message in exchange):
            return messages  # a template may show such a result only beside its call
        places.setdefault(_shape(exchange), []).append(at)
    kept = {at for each in places.values() for at in (each[0], each[-1])}
    recent = len(exchanges) - _RECENT_EXCHANGES
    return [message for at, exchange in enumerate(exchanges) if at in kept or at >= recent for message in exchange]


def _exchange_starts(messages: list[_Json]) -> list[int]:
    return [at for at, message in enumerate(messages) if not at or message["role"] == "assistant"]


def _count_kinds(messages: list[_Json]) -> Counter[str]:
    kinds = Counter("call" if "tool_calls" in message else message["role"] for message in messages)
    return kinds + Counter(all=len(messages))


def _shape_digest(chat: ChatPrompt) -> bytes:
    """A digest that two chats share if a template renders the same parts of both."""
    rest = chat.tools, chat.variables, chat.add_generation_prompt, chat.continue_final_message
    return hashlib.sha256(_shape(chat.messages) + msgspec.json.encode(rest)).digest()


def _shape(messages: list[_Json]) -> bytes:
    numbers: dict[str | None, int] = {}  # for the ids of calls, of which only equality matters

    def of_call(call: _Json) -> tuple[int, bool, bool]:
        arguments = call["function"]["arguments"]
        return numbers.setdefault(call.get("id"), len(numbers)), isinstance(arguments, str), bool(arguments)

    def of_message(message: _Json) -> tuple[object, ...]:
        calls, answers = [*map(of_call, message.get("tool_calls", ()))], numbers.get(message.get("tool_call_id"))
        return message["role"], [*message], bool(message["content"].strip()), calls, answers

    return msgspec.json.encode([*map(of_message, messages)])


def parameters_with(name: str) -> _Json:
    """A JSON schema for a function with one required string parameter."""
    return {"type": "object", "properties": {name: {"type": "string", "description": "a"}}, "required": [name]}


def with_short_ids(messages: list[_Json]) -> list[_Json]:
    """Gives each call and result an id of nine characters, as Mistral's templates demand."""
    return _with_ids(messages, lambda call, number: short_id(call.get("id") or str(number)))


def with_numbered_ids(messages: list[_Json]) -> list[_Json]:
    """Gives each call the id that Kimi would have written for it. The model reads the function's name from there."""
    if not any("tool_calls" in message for message in messages):
        return messages
    return _with_ids(messages, lambda call, number: f"{_NUMBERED_ID}{call['function']['name']}:{number}")


def _with_ids(messages: list[_Json], new_id: Callable[[_Json, int], str]) -> list[_Json]:
    """Replaces each call's id, given its number in the chat. Each result gets that id, and the name of its function.

    A result without an id belongs to the first call that is still unanswered.
    """
    repaired, numbers, unanswered = list[_Json](), count(), deque[_Json]()
    by_old_id: dict[str | None, _Json] = {}
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [call | {"id": new_id(call, next(numbers))} for call in message["tool_calls"]]
            by_old_id |= {old.get("id"): new for old, new in zip(message["tool_calls"], calls, strict=True)}
            unanswered = deque(calls)
            repaired.append(message | {"tool_calls": calls})
        elif message["role"] == "tool":
            old_id = message.get("tool_call_id")
            call = by_old_id.get(old_id) if old_id else unanswered.popleft() if unanswered else None
            name, call_id = (call["function"]["name"], call["id"]) if call else ("", short_id(old_id or str(place)))
            repaired.append({"name": name} | message | {"tool_call_id": call_id})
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


def with_simple_schemas(value: Any) -> Any:
    """Rewrites the parts of the tools' schemas on which templates raise.

    Hermes' recurses on the type null, and gpt-oss's takes the default of a choice only as a string.
    """
    if not isinstance(value, dict):
        return [*map(with_simple_schemas, value)] if isinstance(value, list) else value
    simple = {key: with_simple_schemas(item) for key, item in value.items()}
    if "default" in value and any(isinstance(value.get(key), list) for key in ("enum", "oneOf")):
        simple["default"] = as_json_text(value["default"])
    if "null" in (names := given if isinstance(given := value.get("type"), list) else [given]):
        del simple["type"]
        others = [name for name in names if name != "null"]
        simple |= {"type": others if len(others) > 1 else others[0], "nullable": True} if others else {"const": None}
    return simple


def with_open_objects(value: Any) -> Any:
    """Spells out that an object in the tools' schemas may have any other properties, as Command R+'s template needs."""
    if not isinstance(value, dict):
        return [*map(with_open_objects, value)] if isinstance(value, list) else value
    spelled = {key: with_open_objects(item) for key, item in value.items()}
    return {"additionalProperties": True} | spelled if value.get("type") == "object" else spelled


def _join_messages(messages: list[_Json]) -> _Json:
    return messages[-1] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def with_tools_as_text(messages: list[_Json], tools: list[_Json] | None, call_format: ToolCallFormat) -> list[_Json]:
    """Describes the tools and the call format in the system message."""
    if not tools:
        return messages
    example = call_format.render([("FUNCTION_NAME", {"PARAMETER": "VALUE"})])
    if call_format.arguments_key:
        example = example.replace('"FUNCTION_NAME"', "<its name>")
        example = example.replace('{"PARAMETER": "VALUE"}', "<an object that fits its parameters>")
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    instructions = f"These functions are at your disposal:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def with_calls_as_text(messages: list[_Json], call_format: ToolCallFormat) -> list[_Json]:
    """Writes tool calls into the assistant's text, and each turn's results into one user message."""
    rewritten: list[_Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += (_inline_calls(message, call_format) for message in run)
    return rewritten


def with_calls_after_text(messages: list[_Json], call_format: ToolCallFormat) -> list[_Json]:
    """Turns a message with both text and calls into the text that the model would have written for both."""
    return [_inline_calls(message, call_format) if message["content"].strip() else message for message in messages]


def with_one_call_per_message(messages: list[_Json]) -> list[_Json]:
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


def _inline_calls(message: _Json, call_format: ToolCallFormat) -> _Json:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = call_format.render([(each["name"], each["arguments"]) for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def as_json_text(arguments: str | _Json) -> str:
    return arguments if isinstance(arguments, str) else to_json(arguments)
