"""One prompt's media, and their places among its tokens."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.protocol.media import Piece
from kvrelay.router.media.items import MAX_PROMPT_ITEMS, Kind, Medium
from kvrelay.router.media.jobs import Decoded
from kvrelay.router.media.wording import MARKS
from kvrelay.router.text.ids import Ids
from kvrelay.router.text.tokenizer import Prompt, Tokenizer


class Loaded(NamedTuple):
    kind: Kind
    decoded: Decoded


class PromptMedia:
    """A prompt has a mark, like `<image>`, for each medium; or, from a processor, a placeholder for each row."""

    def __init__(self, media: list[Medium]) -> None:
        if len(media) > MAX_PROMPT_ITEMS:
            raise media[MAX_PROMPT_ITEMS].fault(f"is beyond the limit of {MAX_PROMPT_ITEMS} media in a prompt")
        self.unread, self.loaded = media, list[Loaded]()
        self.pieces: list[Piece] = []  # at their positions, once `encode` has found those
        self.field = " and ".join(dict.fromkeys(f"`{medium.field.partition('[')[0]}`" for medium in media))

    def encode(self, tokenizer: Tokenizer, prompt: Prompt, limit: int) -> list[int]:
        assert tokenizer.config.media_encoder is not None
        placeholder = tokenizer.config.media_encoder.placeholder
        if (rows := sum(piece.rows for each in self.loaded for piece in each.decoded.pieces)) > limit:
            raise PromptTooLong(f"the media in {self.field} take {rows} tokens, over the limit of {limit}")
        if isinstance(prompt, Ids):
            ids, order = self._in_ids(prompt.decode(limit), placeholder, tokenizer, limit), self._of_one_kind()
        elif isinstance(prompt, str):
            text, order = self._in_text(prompt)
            ids = tokenizer.encode(text, limit)
        else:
            text, order = self._in_text(tokenizer.render(prompt, limit))
            ids = tokenizer.encode_rendered(text, limit)
        places, at = np.flatnonzero(np.array(ids, object) == placeholder), 0
        for piece in (piece for each in order for piece in each.decoded.pieces):
            if len(places) != rows or places[at + piece.rows - 1] - places[at] >= piece.rows:
                raise self._mismatch(f"; or {rows} tokens of id {placeholder} in runs, where it has {len(places)}")
            self.pieces.append(replace(piece, start=int(places[at])))
            at += piece.rows
        return ids

    def release(self) -> None:
        """In place, as the list is in the sequences' `Extras`, which a dump keeps for long."""
        self.unread, self.loaded, self.pieces[:] = [], [], [piece.blank() for piece in self.pieces]

    def _in_text(self, text: str) -> tuple[str, list[Loaded]]:
        by_mark = {MARKS[a.kind]: [b for b in self.loaded if b.kind == a.kind] for a in self.loaded}
        if any(text.count(mark) != len(media) for mark, media in by_mark.items()):
            if len(by_mark) > 1:
                raise self._mismatch()
            return text, self.loaded
        queues = {mark: iter(media) for mark, media in by_mark.items()}
        parts = re.split(f"({'|'.join(map(re.escape, by_mark))})", text)
        order = [next(queues[mark]) for mark in parts[1::2]]
        parts[1::2] = self._texts(order)
        return "".join(parts), order

    def _in_ids(self, ids: list[int], placeholder: int, tokenizer: Tokenizer, limit: int) -> list[int]:
        if ids.count(placeholder) != len(self.loaded):
            return ids
        if self.loaded[0].kind == "audio":  # its text is nothing but placeholders, so it needs no tokenizer
            runs = ([placeholder] * sum(piece.rows for piece in each.decoded.pieces) for each in self.loaded)
        else:
            runs = (tokenizer.encode(text, limit, add_special_tokens=False) for text in self._texts(self.loaded))
        return [each for token in ids for each in (next(runs) if token == placeholder else [token])]

    def _of_one_kind(self) -> list[Loaded]:
        if len({each.kind for each in self.loaded}) > 1:
            raise RequestError(f"{self.field} together need a prompt of text: ids do not say which comes where")
        return self.loaded

    def _texts(self, media: list[Loaded]) -> Iterator[str]:
        for each in media:
            if each.decoded.text is None:
                raise RequestError(f"in {self.field}, the features of several tiles need their `grid`")
            yield each.decoded.text

    def _mismatch(self, more: str = "") -> RequestError:
        kinds = [each.kind for each in self.loaded]
        marks = " and ".join(f"{kinds.count(kind)} of {MARKS[kind]}" for kind in dict.fromkeys(kinds))
        return RequestError(f"for the media in {self.field}, the prompt needs exactly {marks}{more}")


def media_of(media: Iterable[Medium]) -> PromptMedia | None:
    first = list(islice(media, MAX_PROMPT_ITEMS + 1))
    return PromptMedia(first) if first else None
