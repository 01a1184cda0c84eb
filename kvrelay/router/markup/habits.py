"""Which markup the served model writes, by the flags or else by what its chat template renders."""

import json
import os
from dataclasses import replace
from functools import partial

from kvrelay.router.markup import reasoning, repairs, telling
from kvrelay.router.markup.calls import CallParser
from kvrelay.router.markup.fitting import ChatFitter, Rewrite
from kvrelay.router.markup.formats import FORMATS, QWEN, CallFormat, format_of
from kvrelay.router.markup.probes import Json, parameters_with
from kvrelay.router.markup.thinking import ThinkingSwitches
from kvrelay.router.text.chat import CLOSER, OPENER, Chat, Template
from kvrelay.router.text.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

_REASONING = (OPENER, CLOSER)

_NAME, _VALUE = "probed_function", "probed_value"
_USER: Json = {"role": "user", "content": "a"}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "a", "parameters": parameters_with("a")}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _NAME, "arguments": {"a": _VALUE}}}
_BARE_CALL = _CALL | {"function": {"name": _NAME, "arguments": {}}}
_CALLING: Json = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Json = {"role": "tool", "content": "a", "tool_call_id": "a" * 9, "name": _NAME}
_PLAIN, _WITH_TOOL = Chat([_USER]), Chat([_USER], [_TOOL])
_WITH_SYSTEM = Chat([_USER | {"role": "system"}, _USER], [_TOOL])
_WITH_CALL = Chat([_USER, _CALLING, _RESULT], [_TOOL])


class Habits:
    def __init__(self, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        template = tokenizer.template
        # A template that needs a request's variables cannot be tried out here. Each request then shows what it lacks.
        is_opaque = not any(map(template.try_render, (_PLAIN, _WITH_SYSTEM)))
        self.shows_tools = is_opaque or any(_NAME in template.try_render(chat) for chat in (_WITH_TOOL, _WITH_SYSTEM))
        self.shows_documents = _VALUE in template.try_render(
            replace(_PLAIN, variables={"documents": [{"title": _VALUE, "text": _VALUE}]})
        )
        quoted = replace(_WITH_CALL, messages=repairs.with_arguments(_WITH_CALL.messages, telling.as_json_text))
        quotes = _VALUE not in template.try_render(_WITH_CALL) and _VALUE in template.try_render(quoted)

        own = FORMATS.get(settings.tool_call_parser)
        if settings.tool_call_parser == "auto" and is_opaque:
            own = format_of(template.source)
        elif settings.tool_call_parser == "auto":  # a model whose template shows no tools is told the commonest format
            own = _call_format(template, quoted if quotes else _WITH_CALL, self.shows_tools)
        self.calls_freely = own is not None  # if not, only a grammar can make it write calls that are understood
        self.call_format = own or QWEN

        self.reasoning = reasoning.STARTS.get(settings.reasoning_parser)
        self.thinking = ThinkingSwitches(template, [_PLAIN, _WITH_SYSTEM], is_opaque)
        if settings.reasoning_parser == "auto" and _has_reasoning_tags(template, self.thinking, is_opaque):
            self.reasoning = "before"
        rewrites = _standing_rewrites(template, own if self.shows_tools else None)
        self.fitter = ChatFitter(template, self.call_format, self.shows_tools, rewrites, quotes)

        marks = (self.call_format.opener, self.call_format.closer, *(_REASONING if self.reasoning else ()))
        hidden = {template.markers[mark] for mark in marks if mark in template.markers} - tokenizer.ordinary_ids
        self.shown_ids = tokenizer.ordinary_ids | hidden if hidden else None  # a parser must see its special tokens


def _call_format(template: Template, with_call: Chat, shows_tools: bool) -> CallFormat | None:
    """The format whose parser finds the call that the template has written, or else the one that it describes."""
    before = template.try_render(_WITH_TOOL) or template.try_render(_WITH_SYSTEM)
    prompt = template.try_render(with_call)
    if json.dumps(_CALL) in prompt:  # a call that is copied as the API gave it says nothing of what the model writes
        return format_of(template.source) or (None if shows_tools else QWEN)
    if _VALUE not in prompt:
        return format_of(before) if shows_tools else QWEN
    reply = prompt[len(os.path.commonprefix([before, prompt])) :]  # noqa: RUF071
    for form in FORMATS.values():
        for text in (prompt[max(0, prompt.rfind(form.opener, 0, prompt.find(_VALUE))) :], reply):
            _, calls = CallParser(form, {_NAME}).feed(text, is_last=True)
            if any(_VALUE in call.arguments for call in calls) and form.arguments_key in text:
                return form
    return None if shows_tools else QWEN


def _has_reasoning_tags(template: Template, thinking: ThinkingSwitches, is_opaque: bool) -> bool:
    """Whether the template writes the tags, or looks for them in an earlier reply."""
    reply: Json = {"role": "assistant", "content": "a"}
    reasoned = reply | dict.fromkeys(repairs.REASONING_KEYS, "a")
    chats = [Chat([_USER, reasoned], opens_reply=False), Chat([_USER, _CALLING | reasoned, _RESULT], [_TOOL])]
    prompts = [template.source] if is_opaque else [*thinking.prompts, *map(template.try_render, chats)]
    if any(tag in prompt for tag in _REASONING for prompt in prompts):
        return True
    tagged = reply | {"content": f"{OPENER}{_VALUE}{CLOSER}{_NAME}"}
    prompt = template.try_render(Chat([_USER, tagged, _USER, reply, _USER]))
    return _NAME in prompt and _VALUE not in prompt


def _standing_rewrites(template: Template, form: CallFormat | None) -> list[Rewrite]:
    """The rewrites for the optional parts of a message that the template would leave out."""
    rewrites: list[Rewrite] = []
    if (key := _reasoning_key(template)) != "reasoning_content":
        rewrites.append(partial(repairs.with_reasoning_as, key=key))
    if _leaves_out_value(template, [_USER | {"name": _VALUE}]):
        rewrites.append(repairs.with_speakers_named)
    talking = [_USER, _CALLING | {"content": _VALUE, "tool_calls": [_BARE_CALL]}, _RESULT]
    if form and _leaves_out_value(template, talking):
        rewrite = partial(telling.with_calls_after_text, form=form)
        if _VALUE in template.try_render(Chat([*rewrite(talking), _USER | {"role": "assistant"}, _USER], [_TOOL])):
            rewrites.append(rewrite)
    return rewrites


def _leaves_out_value(template: Template, messages: list[Json]) -> bool:
    prompt = template.try_render(Chat(messages, [_TOOL])) or template.try_render(Chat(messages))
    return bool(prompt) and _VALUE not in prompt


def _reasoning_key(template: Template) -> str:
    """The key under which the template reads the reasoning that led to a call."""
    chats = {key: Chat([_USER, _CALLING | {key: "probed_reasoning"}, _RESULT]) for key in repairs.REASONING_KEYS}
    keys = (key for key, chat in chats.items() if "probed_reasoning" in template.try_render(chat))
    return next(keys, repairs.REASONING_KEYS[0])
