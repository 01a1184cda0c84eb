"""Renders a chat so that all of it reaches the prompt, with as few rewrites as the template needs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any

from kvrelay.protocol.errors import RequestError
from kvrelay.router.grammars import lark
from kvrelay.router.markup import repairs, telling
from kvrelay.router.markup.formats import CallFormat
from kvrelay.router.markup.probes import Probe, shape_of
from kvrelay.router.text.chat import Chat, Template

_Json = dict[str, Any]
Rewrite = Callable[[list[_Json]], list[_Json]]  # of a chat's messages

_MAX_SHAPES = 2**14  # chat shapes that are remembered as rendering completely

# The fallback steps, in the order in which they are tried: those that change the prompt least come first.
_FALLBACK_STEPS = (
    *("ids", "arguments", "optional fields", "empty messages", "reasoning", "calls apart"),
    *("one system message", "alternation", "system role", "calls as text", "tools as text"),
)


class _DroppedContent(RequestError):
    """The template has rendered a chat, but silently dropped a part of it."""


class ChatFitter:
    """Renders a chat so that all of it reaches the prompt, with as few rewrites as the template needs."""

    def __init__(
        self,
        template: Template,
        call_format: CallFormat,
        renders_tools: bool,
        rewrites: list[Rewrite],
        quotes_arguments: bool,
    ) -> None:
        """`rewrites` apply to every chat. With `quotes_arguments`, the template wants arguments as a JSON string."""
        self._template, self._call_format, self._rewrites, self._quotes_arguments = (
            template,
            call_format,
            rewrites,
            quotes_arguments,
        )
        self._always = () if renders_tools else ("calls as text", "tools as text")
        self._complete_shapes: set[bytes] = set()

    def render(self, chat: Chat) -> str:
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

    def _without_needless_steps(self, chat: Chat, steps: list[str], fitted: Chat, prompt: str) -> str:
        for step in reversed(steps[len(self._always) : -1]):
            fewer = [*self._always, *(each for each in steps if each != step)]
            candidate = self._rewritten(chat, fewer)
            if shorter := prompt if candidate == fitted else self._try_render(candidate):
                steps, fitted, prompt = fewer, candidate, shorter
        return prompt

    def _rewritten(self, chat: Chat, steps: Collection[str]) -> Chat:
        """The chat after these steps. Each rewrite runs before those that its result may need."""
        has_tools = chat.tools or any("tool_calls" in each or each["role"] == "tool" for each in chat.messages)
        if not has_tools and len(steps) == len(self._always):
            return chat
        tools = repairs.with_optional_fields(chat.tools) if chat.tools and "optional fields" in steps else chat.tools
        listed = tools if "tools as text" in steps else None
        rewrites: dict[str, Rewrite] = {
            "reasoning": repairs.without_reasoning,
            "calls as text": lambda messages: telling.with_calls_told(messages, self._call_format),
            "tools as text": lambda messages: telling.with_tools_told(messages, listed, self._call_format),
            "ids": repairs.with_short_ids,
            "arguments": repairs.with_object_arguments,
            "calls apart": telling.with_calls_apart,
            "one system message": repairs.with_one_system_message,
            "system role": repairs.without_system_role,
            "alternation": repairs.with_alternating_roles,
            "empty messages": repairs.without_empty_messages,
        }
        messages = chat.messages
        with lark.blaming("messages"):
            for step, rewrite in rewrites.items():
                messages = rewrite(messages) if step in steps else messages
            if self._quotes_arguments:
                messages = repairs.with_arguments(messages, telling.as_json_text)
        return replace(chat, messages=messages, tools=None if listed else tools)

    def _try_render(self, chat: Chat) -> str:
        try:
            return self._render_completely(chat)
        except RequestError:
            return ""

    def _render_completely(self, chat: Chat) -> str:
        prompt = self._template.render(chat)
        if (digest := shape_of(chat)) not in self._complete_shapes:
            probe = Probe(chat)
            # A template that accepts only certain texts refuses the probe, which then proves nothing.
            if (shown := self._template.try_render(probe.chat)) and (part := probe.missing_from(shown)):
                raise _DroppedContent(f"the chat template leaves out {part}")
            if len(self._complete_shapes) >= _MAX_SHAPES:
                self._complete_shapes.clear()
            self._complete_shapes.add(digest)
        return prompt


def _deserves_fallback(chat: Chat) -> bool:
    """Whether the chat has tools, or messages of a form that this server's own replies produce.

    If not, the template's refusal is about what the client wrote, and is passed on without trying rewrites.
    """
    roles = [message["role"] for message in chat.messages]
    if chat.tools or "tool" in roles or ("assistant", "assistant") in pairwise(roles):
        return True
    replies = (message for message in chat.messages if message["role"] == "assistant")
    return any(not reply["content"].strip() or reply.keys() & {"tool_calls", "reasoning_content"} for reply in replies)
