"""Places a prompt's media among its tokens, by expanding each media tag into placeholder tokens."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.sampling_params import MediaPiece
from kvrelay.router.media.inputs import MAX_PROMPT_ITEMS, MEDIA_TAGS, MediaItem, Modality
from kvrelay.router.media.jobs import DecodedMedia
from kvrelay.router.tokenizer.prompts import TokenIdsPrompt
from kvrelay.router.tokenizer.tokenizer import Prompt, Tokenizer


class LoadedMedia(NamedTuple):
    modality: Modality
    decoded: DecodedMedia


class PromptMedia:
    """The media of one prompt.

    The prompt has a tag, such as `<image>`, for each item. Or it has been through a processor already, and has a
    placeholder token for each row of the encoder's output.
    """

    def __init__(self, media: list[MediaItem]) -> None:
        if len(media) > MAX_PROMPT_ITEMS:
            raise media[MAX_PROMPT_ITEMS].error(f"is beyond the limit of {MAX_PROMPT_ITEMS} media in a prompt")
        self.pending, self.loaded = media, list[LoadedMedia]()
        self.pieces: list[MediaPiece] = []  # at their positions, once `encode` has found those
        self.field = " and ".join(dict.fromkeys(f"`{item.field.partition('[')[0]}`" for item in media))

    def encode(self, tokenizer: Tokenizer, prompt: Prompt, limit: int) -> list[int]:
        """Tokenizes the prompt with its tags expanded, and records in `pieces` where each piece starts."""
        assert tokenizer.config.media_encoder is not None
        placeholder = tokenizer.config.media_encoder.placeholder
        if (rows := sum(piece.rows for each in self.loaded for piece in each.decoded.pieces)) > limit:
            raise PromptTooLong(f"the media in {self.field} take {rows} tokens, over the limit of {limit}")
        if isinstance(prompt, TokenIdsPrompt):
            ids, order = self._expand_ids(prompt.decode(limit), placeholder, tokenizer, limit), self._of_one_modality()
        elif isinstance(prompt, str):
            text, order = self._expand_text(prompt)
            ids = tokenizer.encode(text, limit)
        else:
            text, order = self._expand_text(tokenizer.render(prompt, limit))
            ids = tokenizer.encode_rendered(text, limit)
        positions, at = np.flatnonzero(np.array(ids, object) == placeholder), 0
        for piece in (piece for each in order for piece in each.decoded.pieces):
            if len(positions) != rows or positions[at + piece.rows - 1] - positions[at] >= piece.rows:
                raise self._mismatch(f"; or {rows} tokens of id {placeholder} in runs, where it has {len(positions)}")
            self.pieces.append(replace(piece, start=int(positions[at])))
            at += piece.rows
        return ids

    def release(self) -> None:
        """Frees the media's bytes. `pieces` changes in place: sequences refer to it, and a dump keeps those."""
        self.pending, self.loaded, self.pieces[:] = [], [], [piece.blank() for piece in self.pieces]

    def _expand_text(self, text: str) -> tuple[str, list[LoadedMedia]]:
        by_tag = {MEDIA_TAGS[a.modality]: [b for b in self.loaded if b.modality == a.modality] for a in self.loaded}
        if any(text.count(tag) != len(media) for tag, media in by_tag.items()):
            if len(by_tag) > 1:
                raise self._mismatch()
            return text, self.loaded
        queues = {tag: iter(media) for tag, media in by_tag.items()}
        parts = re.split(f"({'|'.join(map(re.escape, by_tag))})", text)
        order = [next(queues[tag]) for tag in parts[1::2]]
        parts[1::2] = self._placeholder_texts(order)
        return "".join(parts), order

    def _expand_ids(self, ids: list[int], placeholder: int, tokenizer: Tokenizer, limit: int) -> list[int]:
        if ids.count(placeholder) != len(self.loaded):
            return ids
        if self.loaded[0].modality == "audio":  # its text is nothing but placeholders, so it needs no tokenizer
            runs = ([placeholder] * sum(piece.rows for piece in each.decoded.pieces) for each in self.loaded)
        else:
            runs = (
                tokenizer.encode(text, limit, add_special_tokens=False) for text in self._placeholder_texts(self.loaded)
            )
        return [each for token in ids for each in (next(runs) if token == placeholder else [token])]

    def _of_one_modality(self) -> list[LoadedMedia]:
        if len({each.modality for each in self.loaded}) > 1:
            raise RequestError(f"{self.field} together need a prompt of text: ids do not say which comes where")
        return self.loaded

    def _placeholder_texts(self, media: list[LoadedMedia]) -> Iterator[str]:
        for each in media:
            if each.decoded.text is None:
                raise RequestError(f"in {self.field}, the features of several tiles need their `grid`")
            yield each.decoded.text

    def _mismatch(self, more: str = "") -> RequestError:
        modalities = [each.modality for each in self.loaded]
        tags = " and ".join(
            f"{modalities.count(modality)} of {MEDIA_TAGS[modality]}" for modality in dict.fromkeys(modalities)
        )
        return RequestError(f"for the media in {self.field}, the prompt needs exactly {tags}{more}")


def collect_media(media: Iterable[MediaItem]) -> PromptMedia | None:
    first = list(islice(media, MAX_PROMPT_ITEMS + 1))
    return PromptMedia(first) if first else None
