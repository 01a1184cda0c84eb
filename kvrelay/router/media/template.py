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

_Json = dict[str, Any]

# How a media item is written if the template does not render it.
_MEDIA_AS_TEXT = MARKS | {"audio": f"<|audio_bos|>{MARKS['audio']}<|audio_eos|>\n"}


class _ChatTemplateFile(Struct):
    chat_template: str


class MediaTemplate(Template):
    """The chat template of a model that takes images, video or audio.

    Some templates take only strings, some only lists of parts, and few know video. A trial render finds out which.
    """

    media_marks = tuple(MARKS.values())

    def __init__(self, pretrained: Any, custom: str | None, folder: Path, encoder: MediaEncoder) -> None:
        # the processor's template, which a tokenizer does not read
        if (path := folder / "chat_template.json").exists():
            pretrained.chat_template = read_json(path, _ChatTemplateFile).chat_template
        self._modality: Kind = "image" if isinstance(encoder, TileEncoder) else "audio"
        self._takes_parts = True
        super().__init__(pretrained, custom)
        self._takes_parts = self.shows(sign_of(self._modality), MARKS[self._modality])

    def _format_messages(self, messages: list[_Json]) -> list[_Json]:
        return [message | {"content": self._content(message["content"])} for message in messages]

    def _content(self, text: str) -> str | list[_Json]:
        texts_and_modalities = SIGNS.split(text)
        if self._takes_strings and (not self._takes_parts or len(texts_and_modalities) == 1):
            return SIGNS.sub(lambda sentinel: _MEDIA_AS_TEXT[sentinel[1]], text)
        parts = [
            self._media_part(each) if at % 2 else _text_part(each)
            for at, each in enumerate(texts_and_modalities)
            if each
        ]
        return parts or [_text_part("")]

    def _media_part(self, modality: str) -> _Json:
        return (
            {"type": modality, modality: ""}
            if modality == self._modality and self._takes_parts
            else _text_part(_MEDIA_AS_TEXT[modality])
        )


def _text_part(text: str) -> _Json:
    return {"type": "text", "text": text}
