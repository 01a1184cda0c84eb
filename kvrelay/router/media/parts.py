"""A chat's content parts. Until the template runs, a message is one string with a sign in each medium's place."""

import re
import secrets
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.media.items import KINDS, Item, Kind, Medium

_SIGN = f"\ufdd0{secrets.token_hex(8)}\ufdd0"  # random, so that no client can type it
SIGNS = re.compile(f"{_SIGN}({'|'.join(KINDS)}){_SIGN}")
_KINDS: dict[str, Kind] = {f"{kind}_{form}": kind for kind in KINDS for form in ("url", "embeds")}
_KINDS["input_audio"] = "audio"


class InputAudio(Struct):
    data: str
    format: str | None = None  # the file's own bytes say what it is


class Part(Struct):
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
        for name in ("text", *_KINDS):
            if name != self.type and getattr(self, name):  # the model would never see it
                raise ValueError(f"a part of type `{self.type}` has no use for `{name}`; give that a part of its own")

    @property
    def kind(self) -> Kind | None:
        return _KINDS.get(self.type)

    @property
    def value(self) -> str | Item | InputAudio:
        value: str | Item | InputAudio | None = getattr(self, self.type)
        if value is None:
            raise RequestError(f"in `messages`, a part of `content` lacks its `{self.type}`")
        return value

    def medium(self, kind: Kind, place: str) -> Medium:
        value = self.value.data if isinstance(self.value, InputAudio) else self.value
        if isinstance(value, str):
            value = Item(feature=value) if self.type.endswith("embeds") else Item(value)
        return Medium(kind, f"{place}.{self.type}", value)


def sign_of(kind: Kind) -> str:
    return f"{_SIGN}{kind}{_SIGN}"


def joined(parts: list[Part]) -> str:
    """Only neighbouring texts get a line break between them: what goes around a medium is up to the template."""
    runs = groupby(parts, lambda part: part.kind)
    return "".join(sign_of(kind) * len([*run]) if kind else "\n".join(str(p.value) for p in run) for kind, run in runs)


def media_in(role: str, content: str | list[Part] | None, place: str) -> Iterator[Medium]:
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if kind := part.kind:
            medium = part.medium(kind, f"{place}.content[{index}]")
            if role != "user":
                raise medium.fault("can only be in a message of the user")
            yield medium
