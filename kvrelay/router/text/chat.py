"""Turns a conversation into the text of a prompt."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from kvrelay.protocol.errors import RequestError, StartupError

OPENER, CLOSER = "<think>", "</think>"  # the tags around a model's reasoning

_PROBE = "Is this shown?"
_EMPTY_REASONING = re.compile(rf"{OPENER}\s*+(?:{CLOSER}\s*+)?\Z")


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation and the arguments for rendering it with the chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    opens_reply: bool = True
    continues: bool = False
    keeps_spaces: bool = False  # of the continued message, even if the template trims it
    renderer: Callable[["Chat"], str] | None = None  # replaces `ChatTemplate.render`

    def __len__(self) -> int:
        """The approximate size in characters."""
        return len(msgspec.json.encode((self.messages, self.tools, self.variables)))

    def surely_shown(self) -> str:
        """The text that any template renders. Templates trim messages, and drop reasoning from the assistant's."""
        return "\n".join(message["content"].strip() for message in self.messages if message["role"] != "assistant")


class Template:
    """The model's Jinja chat template, rendered by `transformers`."""

    media_marks: tuple[str, ...] = ()  # the strings that stand for a media item in the rendered text

    def __init__(self, pretrained: Any, custom: str | None = None) -> None:
        """`pretrained` is a `transformers` tokenizer. `custom` is the path given by --chat-template, if any."""
        self._pretrained, self._takes_strings = pretrained, True
        if custom:
            self._load(Path(custom))
        elif isinstance(pretrained.chat_template, str):  # `transformers` would copy a BOM into every prompt
            pretrained.chat_template = pretrained.chat_template.removeprefix("\N{BYTE ORDER MARK}")
        own = pretrained.chat_template or ""
        self.source: str = "\n".join(own.values()) if isinstance(own, dict) else own  # there may be one just for tools
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"} - {"documents"}
        added = pretrained.added_tokens_decoder.items()
        self.markers: dict[str, int] = {  # see `lark.Markers`
            token.content: at for at, token in added if token.special or re.fullmatch("(?s)<.*>", token.content)
        }
        if not self.shows(_PROBE, _PROBE):  # the template may expect content as a list of parts
            self._takes_strings = False
            self._takes_strings = not self.shows(_PROBE, _PROBE)

    def shows(self, content: str, expected: str) -> bool:
        """Whether a user message with this content renders to a prompt that contains `expected`."""
        return expected in self.try_render(Chat([{"role": "user", "content": content}]))

    def try_render(self, chat: Chat) -> str:
        """The prompt, or an empty string if the template refuses the chat."""
        try:
            return self.render(chat)
        except RequestError:
            return ""

    def render(self, chat: Chat) -> str:
        if not self.source:
            raise RequestError("this model has no chat template; use /v1/completions, or start with --chat-template")
        if reserved := self._reserved.intersection(chat.variables):
            raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)!r}")
        try:
            return self._apply(chat)
        except Exception as error:  # a template can raise whatever Python can
            given = {"`messages`": True, "`tools`": chat.tools, "`chat_template_kwargs`": chat.variables}
            given |= {f"`{name}`": name in chat.variables for name in ("reasoning_effort", "documents")}
            names = [name for name, value in (given | {"`continue_final_message`": chat.continues}).items() if value]
            raise RequestError(f"the chat template refuses {' or '.join(names)}: {str(error)[:400]}") from error

    def _apply(self, chat: Chat) -> str:
        prefix = chat.messages[-1]["content"] if chat.continues else ""
        if (
            OPENER in prefix or CLOSER in prefix
        ):  # a template would rewrite or drop the reasoning, as in a finished turn
            opened = self._apply(replace(chat, messages=chat.messages[:-1], opens_reply=True, continues=False))
            return (_EMPTY_REASONING.sub("", opened) if OPENER in prefix else opened) + prefix
        text: str = self._pretrained.apply_chat_template(
            self._format_messages(chat.messages),
            tools=chat.tools,
            add_generation_prompt=chat.opens_reply,
            continue_final_message=chat.continues,
            tokenize=False,
            **chat.variables,
        )
        return text.rstrip() + prefix[len(prefix.rstrip()) :] if chat.keeps_spaces and prefix.strip() else text

    def _format_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages, with their content in the form that the template expects: a string or a list of parts."""
        if self._takes_strings:
            return messages
        return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def _load(self, path: Path) -> None:
        """Loads a custom template. Only a trial render checks its syntax, as `transformers` adds Jinja tags."""
        try:
            self._pretrained.chat_template = source = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read --chat-template {path}: {error}") from error
        if "messages" not in source:
            raise StartupError(f"--chat-template {path} never uses `messages`")
        try:
            self._apply(Chat([{"role": "user", "content": "Hello"}]))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {path}, line {error.lineno}: {error.message}") from error
        except Exception:  # the template may need other messages, or variables
            return
