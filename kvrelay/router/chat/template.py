"""The chat template: renders a conversation into the text of a prompt."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from msgspec import Struct

from kvrelay.checkpoint.files import read_json
from kvrelay.checkpoint.layer_configs import MediaEncoderConfig, VisionEncoderConfig
from kvrelay.protocol.errors import RequestError, StartupError
from kvrelay.router.media.inputs import MEDIA_TAGS, SENTINELS, Modality, sentinel_for

_Json = dict[str, Any]

THINK_START, THINK_END = "<think>", "</think>"  # the tags around a model's reasoning

_PROBE = "Is this shown?"
_EMPTY_REASONING = re.compile(rf"{THINK_START}\s*+(?:{THINK_END}\s*+)?\Z")
# How a media item is written if the template does not render it.
_MEDIA_AS_TEXT = MEDIA_TAGS | {"audio": f"<|audio_bos|>{MEDIA_TAGS['audio']}<|audio_eos|>\n"}


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A conversation and the arguments for rendering it with the chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    keep_trailing_space: bool = False  # of the continued message, even if the template trims it
    renderer: Callable[["ChatPrompt"], str] | None = None  # replaces `ChatTemplate.render`

    def __len__(self) -> int:
        """The approximate size in characters."""
        return len(msgspec.json.encode((self.messages, self.tools, self.variables)))

    def guaranteed_text(self) -> str:
        """The text that any template renders. Templates trim messages, and drop reasoning from the assistant's."""
        return "\n".join(message["content"].strip() for message in self.messages if message["role"] != "assistant")


class ChatTemplate:
    """The model's Jinja chat template, rendered by `transformers`."""

    media_tags: tuple[str, ...] = ()  # the strings that stand for a media item in the rendered text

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
        return expected in self.try_render(ChatPrompt([{"role": "user", "content": content}]))

    def try_render(self, chat: ChatPrompt) -> str:
        """The prompt, or an empty string if the template refuses the chat."""
        try:
            return self.render(chat)
        except RequestError:
            return ""

    def render(self, chat: ChatPrompt) -> str:
        if not self.source:
            raise RequestError("this model has no chat template; use /v1/completions, or start with --chat-template")
        if reserved := self._reserved.intersection(chat.variables):
            raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)!r}")
        try:
            return self._apply(chat)
        except Exception as error:  # a template can raise whatever Python can
            given = {"`messages`": True, "`tools`": chat.tools, "`chat_template_kwargs`": chat.variables}
            given |= {f"`{name}`": name in chat.variables for name in ("reasoning_effort", "documents")}
            names = [
                name
                for name, value in (given | {"`continue_final_message`": chat.continue_final_message}).items()
                if value
            ]
            raise RequestError(f"the chat template refuses {' or '.join(names)}: {str(error)[:400]}") from error

    def _apply(self, chat: ChatPrompt) -> str:
        prefix = chat.messages[-1]["content"] if chat.continue_final_message else ""
        # A template would rewrite or drop the prefix's reasoning, as it does in a finished turn.
        if THINK_START in prefix or THINK_END in prefix:
            opened = self._apply(
                replace(chat, messages=chat.messages[:-1], add_generation_prompt=True, continue_final_message=False)
            )
            return (_EMPTY_REASONING.sub("", opened) if THINK_START in prefix else opened) + prefix
        text: str = self._pretrained.apply_chat_template(
            self._format_messages(chat.messages),
            tools=chat.tools,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
            **chat.variables,
        )
        return text.rstrip() + prefix[len(prefix.rstrip()) :] if chat.keep_trailing_space and prefix.strip() else text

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
            self._apply(ChatPrompt([{"role": "user", "content": "Hello"}]))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {path}, line {error.lineno}: {error.message}") from error
        except Exception:  # the template may need other messages, or variables
            return


class _ChatTemplateFile(Struct):
    chat_template: str


class MultimodalChatTemplate(ChatTemplate):
    """The chat template of a model that takes images, video or audio.

    Some templates take only strings, some only lists of parts, and few know video. A trial render finds out which.
    """

    media_tags = tuple(MEDIA_TAGS.values())

    def __init__(self, pretrained: Any, custom: str | None, folder: Path, encoder: MediaEncoderConfig) -> None:
        # the processor's template, which a tokenizer does not read
        if (path := folder / "chat_template.json").exists():
            pretrained.chat_template = read_json(path, _ChatTemplateFile).chat_template
        self._modality: Modality = "image" if isinstance(encoder, VisionEncoderConfig) else "audio"
        self._takes_parts = True
        super().__init__(pretrained, custom)
        self._takes_parts = self.shows(sentinel_for(self._modality), MEDIA_TAGS[self._modality])

    def _format_messages(self, messages: list[_Json]) -> list[_Json]:
        return [message | {"content": self._content(message["content"])} for message in messages]

    def _content(self, text: str) -> str | list[_Json]:
        texts_and_modalities = SENTINELS.split(text)
        if self._takes_strings and (not self._takes_parts or len(texts_and_modalities) == 1):
            return SENTINELS.sub(lambda sentinel: _MEDIA_AS_TEXT[sentinel[1]], text)
        parts = [
            self._media_part(each) if at % 2 else _text_part(each)
            for at, each in enumerate(texts_and_modalities)
            if each
        ]
        return parts or [_text_part("")]

    def _media_part(self, modality: str) -> _Json:
        if modality == self._modality and self._takes_parts:
            return {"type": modality, modality: ""}
        return _text_part(_MEDIA_AS_TEXT[modality])


def _text_part(text: str) -> _Json:
    return {"type": "text", "text": text}
