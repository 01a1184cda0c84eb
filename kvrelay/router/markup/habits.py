"""Which markup the served model writes, by the flags or else by what its chat template renders."""

import json
import os
from dataclasses import replace
from functools import partial
from typing import Any

from kvrelay.router.markup import reasoning, repairs, telling
from kvrelay.router.markup.calls import CallParser
from kvrelay.router.markup.fitting import ChatFitter, Rewrite
from kvrelay.router.markup.formats import FORMATS, QWEN, CallFormat, format_of
from kvrelay.router.markup.probes import parameters_with
from kvrelay.router.markup.thinking import ThinkingSwitches
from kvrelay.router.text.chat import CLOSER, OPENER, Chat, Template
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

_Json = dict[str, Any]

_THINK_TAGS = (OPENER, CLOSER)

_NAME, _VALUE = "probed_function", "probed_value"
_USER: _Json = {"role": "user", "content": "a"}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "a", "parameters": parameters_with("a")}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _NAME, "arguments": {"a": _VALUE}}}
_BARE_CALL = _CALL | {"function": {"name": _NAME, "arguments": {}}}
_CALLING: _Json = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: _Json = {"role": "tool", "content": "a", "tool_call_id": "a" * 9, "name": _NAME}
_PLAIN, _WITH_TOOL = Chat([_USER]), Chat([_USER], [_TOOL])
_WITH_SYSTEM = Chat([_USER | {"role": "system"}, _USER], [_TOOL])
_WITH_CALL = Chat([_USER, _CALLING, _RESULT], [_TOOL])


class Habits:
    """The model's tool-call format and reasoning style, and what its chat template can render.

    --tool-call-parser and --reasoning-parser decide. With `auto`, sample chats are rendered to find out.
    """

    def __init__(self, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        template = tokenizer.template
        # A template that needs a request's variables renders no sample. Each request then shows what it drops.
        is_opaque = not any(map(template.try_render, (_PLAIN, _WITH_SYSTEM)))
        self.shows_tools = is_opaque or any(_NAME in template.try_render(chat) for chat in (_WITH_TOOL, _WITH_SYSTEM))
        self.shows_documents = _VALUE in template.try_render(
            replace(_PLAIN, variables={"documents": [{"title": _VALUE, "text": _VALUE}]})
        )
        quoted = replace(_WITH_CALL, messages=repairs.with_arguments(_WITH_CALL.messages, telling.as_json_text))
        quotes_arguments = _VALUE not in template.try_render(_WITH_CALL) and _VALUE in template.try_render(quoted)

        native_format = FORMATS.get(settings.tool_call_parser)
        if settings.tool_call_parser == "auto" and is_opaque:
            native_format = format_of(template.source)
        elif settings.tool_call_parser == "auto":  # if the template renders no tools, the prompt asks for Qwen's format
            native_format = _detect_call_format(template, quoted if quotes_arguments else _WITH_CALL, self.shows_tools)
        self.calls_freely = native_format is not None  # otherwise only a grammar makes its calls parseable
        self.call_format = native_format or QWEN

        self.reasoning = reasoning.STARTS.get(settings.reasoning_parser)
        self.thinking = ThinkingSwitches(template, [_PLAIN, _WITH_SYSTEM], is_opaque)
        if settings.reasoning_parser == "auto" and _has_reasoning_tags(template, self.thinking, is_opaque):
            self.reasoning = "before"
        rewrites = _required_rewrites(template, native_format if self.shows_tools else None)
        self.fitter = ChatFitter(template, self.call_format, self.shows_tools, rewrites, quotes_arguments)

        marks = (self.call_format.opener, self.call_format.closer, *(_THINK_TAGS if self.reasoning else ()))
        hidden = {template.markers[mark] for mark in marks if mark in template.markers} - tokenizer.ordinary_ids
        self.shown_ids = tokenizer.ordinary_ids | hidden if hidden else None  # a parser must see its special tokens


def _detect_call_format(template: Template, with_call: Chat, renders_tools: bool) -> CallFormat | None:
    """The format whose parser finds a call that the template has rendered, or else the one that it describes."""
    before = template.try_render(_WITH_TOOL) or template.try_render(_WITH_SYSTEM)
    prompt = template.try_render(with_call)
    if json.dumps(_CALL) in prompt:  # a call that is copied verbatim says nothing about what the model writes
        return format_of(template.source) or (None if renders_tools else QWEN)
    if _VALUE not in prompt:
        return format_of(before) if renders_tools else QWEN
    reply = prompt[len(os.path.commonprefix([before, prompt])) :]  # noqa: RUF071
    for call_format in FORMATS.values():
        for text in (prompt[max(0, prompt.rfind(call_format.opener, 0, prompt.find(_VALUE))) :], reply):
            _, calls = CallParser(call_format, {_NAME}).feed(text, is_last=True)
            if any(_VALUE in call.arguments for call in calls) and call_format.arguments_key in text:
                return call_format
    return None if renders_tools else QWEN


def _has_reasoning_tags(template: Template, thinking: ThinkingSwitches, is_opaque: bool) -> bool:
    """Whether the template writes the tags, or looks for them in an earlier reply."""
    reply: _Json = {"role": "assistant", "content": "a"}
    reasoned = reply | dict.fromkeys(repairs.REASONING_KEYS, "a")
    chats = [Chat([_USER, reasoned], opens_reply=False), Chat([_USER, _CALLING | reasoned, _RESULT], [_TOOL])]
    prompts = [template.source] if is_opaque else [*thinking.prompts, *map(template.try_render, chats)]
    if any(tag in prompt for tag in _THINK_TAGS for prompt in prompts):
        return True
    tagged = reply | {"content": f"{OPENER}{_VALUE}{CLOSER}{_NAME}"}
    prompt = template.try_render(Chat([_USER, tagged, _USER, reply, _USER]))
    return _NAME in prompt and _VALUE not in prompt


def _required_rewrites(template: Template, call_format: CallFormat | None) -> list[Rewrite]:
    """The rewrites that every chat needs, for the optional parts of a message that the template would drop."""
    rewrites: list[Rewrite] = []
    if (key := _reasoning_key(template)) != "reasoning_content":
        rewrites.append(partial(repairs.with_reasoning_as, key=key))
    if _drops_value(template, [_USER | {"name": _VALUE}]):
        rewrites.append(repairs.with_speakers_named)
    talking = [_USER, _CALLING | {"content": _VALUE, "tool_calls": [_BARE_CALL]}, _RESULT]
    if call_format and _drops_value(template, talking):
        rewrite = partial(telling.with_calls_after_text, call_format=call_format)
        if _VALUE in template.try_render(Chat([*rewrite(talking), _USER | {"role": "assistant"}, _USER], [_TOOL])):
            rewrites.append(rewrite)
    return rewrites


def _drops_value(template: Template, messages: list[_Json]) -> bool:
    prompt = template.try_render(Chat(messages, [_TOOL])) or template.try_render(Chat(messages))
    return bool(prompt) and _VALUE not in prompt


def _reasoning_key(template: Template) -> str:
    """The key under which the template reads the reasoning that led to a call."""
    chats = {key: Chat([_USER, _CALLING | {key: "probed_reasoning"}, _RESULT]) for key in repairs.REASONING_KEYS}
    keys = (key for key, chat in chats.items() if "probed_reasoning" in template.try_render(chat))
    return next(keys, repairs.REASONING_KEYS[0])
