"""The chat template of a model that takes media, which wants a message's content as a list of parts."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from kvrelay.checkpoint.encoders import MediaEncoder, TileEncoder
from kvrelay.checkpoint.files import read_json
from kvrelay.router.media.items import Kind
from kvrelay.router.media.parts import SIGNS, sign_of
from kvrelay.router.media.wording import MARKS
from kvrelay.router.text.chat import Template

Json = dict[str, Any]

_SPELT = MARKS | {"audio": f"<|audio_bos|>{MARKS['audio']}<|audio_eos|>\n"}  # where a template has no words of its own


class _Saved(Struct):
    chat_template: str


class MediaTemplate(Template):
    """Some templates take only strings, some only lists, and few know video. This one is tried out to see which."""

    media_marks = tuple(MARKS.values())

    def __init__(self, pretrained: Any, custom: str | None, folder: Path, encoder: MediaEncoder) -> None:
        if (path := folder / "chat_template.json").exists():  # the processor's, which a tokenizer does not read
            pretrained.chat_template = read_json(path, _Saved).chat_template
        self._kind: Kind = "image" if isinstance(encoder, TileEncoder) else "audio"
        self._takes_parts = True
        super().__init__(pretrained, custom)
        self._takes_parts = self.shows(sign_of(self._kind), MARKS[self._kind])

    def _arranged(self, messages: list[Json]) -> list[Json]:
        return [message | {"content": self._content(message["content"])} for message in messages]

    def _content(self, text: str) -> str | list[Json]:
        texts_and_kinds = SIGNS.split(text)
        if self._takes_strings and (not self._takes_parts or len(texts_and_kinds) == 1):
            return SIGNS.sub(lambda sign: _SPELT[sign[1]], text)
        parts = [self._part(each) if at % 2 else _text(each) for at, each in enumerate(texts_and_kinds) if each]
        return parts or [_text("")]

    def _part(self, kind: str) -> Json:
        return {"type": kind, kind: ""} if kind == self._kind and self._takes_parts else _text(_SPELT[kind])


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
