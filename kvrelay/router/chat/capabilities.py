"""Detects the tool-call parser and the reasoning parser that a model needs, by rendering sample chats."""

import json
import os
import re
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal, get_args

from kvrelay.protocol.reply_formats import (
    ALL_TOOL_CALL_FORMATS,
    LLAMA,
    QWEN,
    REASONING_FORMATS,
    THINK,
    TOOL_CALL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)
from kvrelay.router.chat import template_fallback
from kvrelay.router.chat.reasoning_parser import ReasoningGrammar
from kvrelay.router.chat.template import ChatPrompt, ChatTemplate
from kvrelay.router.chat.template_fallback import FallbackRenderer, MessageRewrite, parameters_with
from kvrelay.router.chat.tool_arguments import Signature
from kvrelay.router.chat.tool_call_parser import ToolCallDelta, ToolCallParser
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Json = dict[str, Any]

_SWITCHES = ("enable_thinking", "thinking")
_MODE_ON, _MODE_OFF = {"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}  # MiniMax M3's switch

_TAG = re.compile(r"[<\[][^\s<>\[\]{]+")  # its start

_NAME, _VALUE = "probed_function", "probed_value"
_USER: _Json = {"role": "user", "content": "a"}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "a", "parameters": parameters_with("a")}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _NAME, "arguments": {"a": _VALUE}}}
_BARE_CALL = _CALL | {"function": {"name": _NAME, "arguments": {}}}
_CALLING: _Json = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: _Json = {"role": "tool", "content": "a", "tool_call_id": "a" * 9, "name": _NAME}
_PLAIN, _WITH_TOOL = ChatPrompt([_USER]), ChatPrompt([_USER], [_TOOL])
_WITH_SYSTEM = ChatPrompt([_USER | {"role": "system"}, _USER], [_TOOL])
_WITH_CALL = ChatPrompt([_USER, _CALLING, _RESULT], [_TOOL])


class ChatCapabilities:
    """The model's tool-call format and reasoning style, and what its chat template can render.

    --tool-call-parser and --reasoning-parser decide. With `auto`, sample chats are rendered to find out.
    """

    def __init__(self, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        template = tokenizer.template
        # A template that needs a request's variables renders no sample. Each request then shows what it drops.
        is_opaque = not any(map(template.try_render, (_PLAIN, _WITH_SYSTEM)))
        self.renders_tools = is_opaque or any(_NAME in template.try_render(chat) for chat in (_WITH_TOOL, _WITH_SYSTEM))
        with_documents = replace(_PLAIN, variables={"documents": [{"title": _VALUE, "text": _VALUE}]})
        self.renders_documents = _VALUE in template.try_render(with_documents)
        self.keeps_system_in_place = _keeps_system_in_place(template)
        quoted_messages = template_fallback.with_arguments(_WITH_CALL.messages, template_fallback.as_json_text)
        quoted = replace(_WITH_CALL, messages=quoted_messages)
        quotes_arguments = _VALUE not in template.try_render(_WITH_CALL) and _VALUE in template.try_render(quoted)

        formats = TOOL_CALL_FORMATS.get(settings.tool_call_parser, ())
        candidates = ALL_TOOL_CALL_FORMATS if settings.tool_call_parser == "auto" else formats
        with_call = quoted if quotes_arguments else _WITH_CALL
        rendered_format = _rendered_call_format(template, with_call, candidates)
        native_format = rendered_format or _unrendered_call_format(template, with_call, candidates, is_opaque)
        if not (native_format or self.renders_tools):  # DeepSeek R1's has code for calls that no chat reaches
            in_vocabulary = tuple(each for each in candidates if each.opener in template.markers)
            native_format = described_call_format(template.source, in_vocabulary)
        if settings.tool_call_parser == "auto" and not (rendered_format or self.renders_tools):
            native_format = native_format or QWEN  # which the prompt then asks for
        native_format = native_format or next(iter(formats), None)
        self.supports_auto_tool_choice = native_format is not None  # otherwise only a grammar makes its calls parseable
        self.call_format = native_format or QWEN
        self.stop_ids = frozenset(at for text, at in template.markers.items() if text == self.call_format.stop_token)

        self.thinking = ThinkingSwitches(template, [_PLAIN, _WITH_SYSTEM], is_opaque)
        self.reasoning_format = reasoning = REASONING_FORMATS.get(settings.reasoning_parser)
        if settings.reasoning_parser == "auto":
            self.reasoning_format = reasoning = _detect_reasoning_format(template, self.thinking, is_opaque)
        self.reasoning_start = reasoning.start if reasoning else None
        self.reasoning_grammar = reasoning and ReasoningGrammar(reasoning, tokenizer, tokenizer.eos_ids | self.stop_ids)
        renders_calls = self.renders_tools or rendered_format is not None  # DeepSeek V3's templates render only calls
        self.renderer = FallbackRenderer(
            template,
            self.call_format,
            always=("calls as text",) * (not renders_calls) + ("tools as text",) * (not self.renders_tools),
            rewrites=_required_rewrites(template, native_format if renders_calls else None),
            quotes_arguments=quotes_arguments,
        )

        # A parser must see its special tokens.
        self.visible_ids = _visible_ids(tokenizer, reasoning.markup if reasoning else "")
        self.visible_ids_with_tools = _visible_ids(
            tokenizer, self.call_format.markup + (reasoning.markup if reasoning else "")
        )


class ThinkingSwitches:
    """The template variables that turn reasoning on or off, or set its effort: those that change what it renders."""

    def __init__(self, template: ChatTemplate, samples: list[ChatPrompt], is_opaque: bool) -> None:
        """An opaque template is one that renders no sample. It is given every variable."""
        self.prompts: set[str] = set()  # every sample prompt rendered here

        def rendered(variables: dict[str, Any]) -> tuple[str, ...]:
            prompts = tuple(template.try_render(replace(chat, variables=variables)) for chat in samples)
            self.prompts.update(prompts)
            return prompts

        names = [name for name in _SWITCHES if is_opaque or rendered({name: True}) != rendered({name: False})]
        self.on: dict[str, Any] = dict.fromkeys(names, True)
        off: dict[str, Any] = dict.fromkeys(names, False)
        if not names and rendered(_MODE_ON) != rendered(_MODE_OFF):
            self.on, off = dict(_MODE_ON), dict(_MODE_OFF)
        efforts = {effort: rendered(self.on | {"reasoning_effort": effort}) for effort in get_args(ReasoningEffort)}
        self.has_effort = is_opaque or len({*efforts.values()}) > 1
        taken = {effort for effort, prompts in efforts.items() if any(prompts)}
        self.nearest_efforts = _nearest_efforts(taken) if self.has_effort else {}

        if self.has_effort and (is_opaque or any(rendered(off | {"reasoning_effort": "none"}))):
            off["reasoning_effort"] = "none"
        is_obeyed = self.on or not any(prompt.rstrip().endswith(THINK.opener) for prompt in rendered(off))
        self.off = off if is_obeyed else {}


def _nearest_efforts(taken: set[ReasoningEffort]) -> dict[ReasoningEffort | None, ReasoningEffort]:
    """Maps each effort but `none` to the nearest one that a template takes, the higher of two."""
    efforts = [effort for effort in get_args(ReasoningEffort) if effort != "none"]
    ranks = [at for at, effort in enumerate(efforts) if effort in taken] or [*range(len(efforts))]
    nearest = (min(reversed(ranks), key=lambda other: abs(other - at)) for at in range(len(efforts)))
    return {effort: efforts[at] for effort, at in zip(efforts, nearest, strict=True)}


def _keeps_system_in_place(template: ChatTemplate) -> bool:
    """Whether the template renders a later system message where it stands, and then opens the assistant's turn."""
    roles = "system", "user", "assistant", "user"
    messages = [{"role": role, "content": f"probed_{at}"} for at, role in enumerate(roles)]
    before = template.try_render(ChatPrompt(messages)).partition("probed_3")
    after = template.try_render(ChatPrompt([*messages, {"role": "system", "content": "probed_4"}]))
    _, is_shown, ending = after.removeprefix(before[0]).partition("probed_4")
    return bool(before[1] and is_shown and after.startswith(before[0]) and ending == before[2])


def _visible_ids(tokenizer: Tokenizer, markup: str) -> frozenset[int] | None:
    markers = {token for marker, token in tokenizer.template.markers.items() if marker.strip() and marker in markup}
    hidden = markers - tokenizer.ordinary_ids
    return tokenizer.ordinary_ids | hidden if hidden else None


def _rendered_call_format(
    template: ChatTemplate, with_call: ChatPrompt, candidates: tuple[ToolCallFormat, ...]
) -> ToolCallFormat | None:
    """The format in which the template renders a call. One that spells it alike goes before one that only parses it."""
    before = template.try_render(_WITH_TOOL) or template.try_render(_WITH_SYSTEM)
    numbered = replace(with_call, messages=template_fallback.with_numbered_ids(with_call.messages))
    prompts = {False: template.try_render(with_call), True: template.try_render(numbered)}
    found = []
    for call_format in candidates:
        prompt = prompts[call_format.ids == "numbered"]
        start = prompt.rfind(call_format.opener, 0, max(0, prompt.find(_VALUE)))
        replies = [prompt[start:]] if start >= 0 else []
        if call_format.opener_is_optional:
            replies.append(prompt[len(os.path.commonprefix([before, prompt])) :])  # noqa: RUF071
        if any(call_format.arguments_key in reply and _has_sample_call(reply, call_format) for reply in replies):
            found.append((call_format.render([(_NAME, {"a": _VALUE})]) not in prompt, call_format))
    return min(found, key=itemgetter(0))[1] if found else None


def _has_sample_call(reply: str, call_format: ToolCallFormat) -> bool:
    parts = ToolCallParser(call_format, {_NAME: Signature()}, only_whole=True).feed(reply, is_last=True)
    return any(isinstance(part, ToolCallDelta) and json.loads(part.arguments) == {"a": _VALUE} for part in parts)


def _unrendered_call_format(
    template: ChatTemplate, with_call: ChatPrompt, candidates: tuple[ToolCallFormat, ...], is_opaque: bool
) -> ToolCallFormat | None:
    """The format of a template that renders no call of its own making, by its instructions or by the vocabulary."""
    prompt = template.try_render(with_call)
    if is_opaque or json.dumps(_CALL) in prompt:  # a call that is copied verbatim says nothing about the model
        return described_call_format(template.source, candidates)
    with_tool = template.try_render(_WITH_TOOL) or template.try_render(_WITH_SYSTEM)
    if _VALUE in prompt or _NAME not in with_tool:
        return None
    return described_call_format(with_tool, candidates) or described_call_format(" ".join(template.markers), candidates)


def described_call_format(
    text: str, candidates: tuple[ToolCallFormat, ...] = ALL_TOOL_CALL_FORMATS
) -> ToolCallFormat | None:
    """The format with the most tags, of those whose opener and head a text mentions. None if there is none."""
    if LLAMA in candidates and "<|start_header_id|>" in text and "ipython" in text:
        return LLAMA

    def tags(call_format: ToolCallFormat) -> list[str]:
        first_key = call_format.parameters.key.partition("{")[0] if call_format.parameters else ""
        return _TAG.findall(f"{call_format.opener} {call_format.head} {first_key}")

    mentioned = [each for each in candidates if each.opener in text and all(tag in text for tag in tags(each))]
    return max((each for each in mentioned if tags(each)), key=lambda each: len(tags(each)), default=None)


def _detect_reasoning_format(
    template: ChatTemplate, thinking: ThinkingSwitches, is_opaque: bool
) -> ReasoningFormat | None:
    """The format whose tags the template writes, or looks for in an earlier reply."""
    reply: _Json = {"role": "assistant", "content": "a"}
    reasoned = reply | dict.fromkeys(template_fallback.REASONING_KEYS, "a")
    chats = [
        ChatPrompt([_USER, reply], add_generation_prompt=False),
        ChatPrompt([_USER, reasoned], add_generation_prompt=False),
        ChatPrompt([_USER, _CALLING | reasoned, _RESULT], [_TOOL]),
    ]
    prompts = [template.source] if is_opaque else [*thinking.prompts, *map(template.try_render, chats)]
    shown = "".join(prompts)
    for tags in dict.fromkeys(each for each in REASONING_FORMATS.values() if each.start == "before"):
        if tags.header:  # its closer alone is no sign: other models end their turns with the same token
            if tags.text_opener in shown or (tags.next_message and tags.opener in shown):
                return tags
        elif tags.opener.strip() in shown or tags.closer in shown:
            return tags
        else:
            tagged = reply | {"content": f"{tags.opener}{_VALUE}{tags.closer}{_NAME}"}
            prompt = template.try_render(ChatPrompt([_USER, tagged, _USER, reply, _USER]))
            if _NAME in prompt and _VALUE not in prompt:
                return tags
    return None


def _required_rewrites(template: ChatTemplate, call_format: ToolCallFormat | None) -> list[MessageRewrite]:
    """The rewrites that every chat needs, for the optional parts of a message that the template would drop."""
    rewrites: list[MessageRewrite] = []
    if call_format and call_format.ids == "numbered":
        rewrites.append(template_fallback.with_numbered_ids)
    if (key := _reasoning_key(template)) != "reasoning_content":
        rewrites.append(partial(template_fallback.with_reasoning_as, key=key))
    if _drops_value(template, [_USER | {"name": _VALUE}]):
        rewrites.append(template_fallback.with_speakers_named)
    talking = [_USER, _CALLING | {"content": _VALUE, "tool_calls": [_BARE_CALL]}, _RESULT]
    if call_format and _drops_value(template, talking):
        rewrite = partial(template_fallback.with_calls_after_text, call_format=call_format)
        if _VALUE in template.try_render(
            ChatPrompt([*rewrite(talking), _USER | {"role": "assistant"}, _USER], [_TOOL])
        ):
            rewrites.append(rewrite)
    return rewrites


def _drops_value(template: ChatTemplate, messages: list[_Json]) -> bool:
    prompt = template.try_render(ChatPrompt(messages, [_TOOL])) or template.try_render(ChatPrompt(messages))
    return bool(prompt) and _VALUE not in prompt


def _reasoning_key(template: ChatTemplate) -> str:
    """The key under which the template reads the reasoning that led to a call."""
    chats = {
        key: ChatPrompt([_USER, _CALLING | {key: "probed_reasoning"}, _RESULT])
        for key in template_fallback.REASONING_KEYS
    }
    keys = (key for key, chat in chats.items() if "probed_reasoning" in template.try_render(chat))
    return next(keys, template_fallback.REASONING_KEYS[0])
