"""A chat's content parts. Until the template runs, a message is one string with a sign in each medium's place."""

import re
import secrets
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.media.items import KINDS, Item, Kind, Medium

# Until the chat template runs, a message's content is one string, with a sentinel in place of each media item.
_SENTINEL = f"\ufdd0{secrets.token_hex(8)}\ufdd0"  # random, so that no client can type it
SIGNS = re.compile(f"{_SENTINEL}({'|'.join(KINDS)}){_SENTINEL}")
_PART_MODALITIES: dict[str, Kind] = {f"{kind}_{form}": kind for kind in KINDS for form in ("url", "embeds")}
_PART_MODALITIES["input_audio"] = "audio"


class InputAudio(Struct):
    data: str
    format: str | None = None  # the file's own bytes say what it is


class Part(Struct):
    """One part of a chat message's content."""

    type: Literal[
        "text",
        "refusal",
        "image_url",
        "video_url",
        "audio_url",
        "input_audio",
        "image_embeds",
        "video_embeds",
        "audio_embeds",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | Item | None = None
    video_url: str | Item | None = None
    audio_url: str | Item | None = None
    input_audio: InputAudio | None = None
    image_embeds: str | Item | None = None
    video_embeds: str | Item | None = None
    audio_embeds: str | Item | None = None

    def __post_init__(self) -> None:
        for name in ("text", *_PART_MODALITIES):
            if name != self.type and getattr(self, name):  # the model would never see it
                raise ValueError(f"a part of type `{self.type}` has no use for `{name}`; give that a part of its own")

    @property
    def kind(self) -> Kind | None:
        return _PART_MODALITIES.get(self.type)

    @property
    def value(self) -> str | Item | InputAudio:
        value: str | Item | InputAudio | None = getattr(self, self.type)
        if value is None:
            raise RequestError(f"in `messages`, a part of `content` lacks its `{self.type}`")
        return value

    def medium(self, modality: Kind, path: str) -> Medium:
        value = self.value.data if isinstance(self.value, InputAudio) else self.value
        if isinstance(value, str):
            value = Item(feature=value) if self.type.endswith("embeds") else Item(value)
        return Medium(modality, f"{path}.{self.type}", value)


def sign_of(modality: Kind) -> str:
    return f"{_SENTINEL}{modality}{_SENTINEL}"


def joined(parts: list[Part]) -> str:
    """A message's content as one string. Only adjacent texts get a line break: the template decides around media."""
    runs = groupby(parts, lambda part: part.kind)
    return "".join(
        sign_of(modality) * len([*run]) if modality else "\n".join(str(p.value) for p in run) for modality, run in runs
    )


def media_in(role: str, content: str | list[Part] | None, path: str) -> Iterator[Medium]:
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if modality := part.kind:
            item = part.medium(modality, f"{path}.content[{index}]")
            if role != "user":
                raise item.fault("can only be in a message of the user")
            yield item
