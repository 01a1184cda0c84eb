"""Turns a conversation into the text of a prompt."""

from dataclasses import dataclass
from typing import Any

import jinja2

from kvrelay.protocol.errors import RequestError


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[dict[str, str]]

    def __len__(self) -> int:
        """In characters."""
        return sum(len(value) for message in self.messages for value in message.values())

    def surely_shown(self) -> str:
        """Templates trim messages, and drop the reasoning in the assistant's."""
        return "\n".join(message["content"].strip() for message in self.messages if message["role"] != "assistant")


class Template:
    def __init__(self, pretrained: Any, custom: str | None = None) -> None:
        """`pretrained` is a tokenizer of `transformers`."""
        self._pretrained = pretrained

    def render(self, chat: Chat) -> str:
        if not self._pretrained.chat_template:
            raise RequestError("this model has no chat template; use /v1/completions")
        try:
            text: str = self._pretrained.apply_chat_template(chat.messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise RequestError(f"the model's chat template refuses `messages`: {error}") from error
        return text
