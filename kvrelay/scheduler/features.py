"""The multimodal encoder cache: decides which media a step encodes, and where the engine keeps the encoder's output."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from operator import attrgetter

from kvrelay.checkpoint.encoders import MediaEncoder
from kvrelay.protocol.extras import Extras
from kvrelay.protocol.media import Piece
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import Excerpt

_PIECE_TOKENS = 64  # of a step's budget, on top of its rows: however short a piece is, it costs a pass of the encoder


class Features:
    """An LRU map from media pieces to the engine's buffers, so a piece that two chunks share is encoded once."""

    def __init__(self, encoder: MediaEncoder | None) -> None:
        self._capacity = encoder.places if encoder else 0
        self._places: OrderedDict[tuple[str, bytes, int], int] = OrderedDict()

    def flush(self) -> None:
        self._places.clear()

    def excerpts(self, extras: Extras, start: int, end: int) -> tuple[Excerpt, ...]:
        """The media rows of one span. Call it in the order in which the engine will see the spans."""
        found = []
        for piece in _within(extras.media, start, end):
            key = extras.salt, piece.digest, piece.rows
            if is_new := key not in self._places:
                is_full = len(self._places) == self._capacity
                self._places[key] = self._places.popitem(last=False)[1] if is_full else len(self._places)
            self._places.move_to_end(key)
            first, last = max(start, piece.start), min(end, piece.end)
            place = self._places[key]
            found.append(Excerpt(first - start, place, first - piece.start, last - first, piece if is_new else None))
        return tuple(found)


def encoding_cost(sequence: Sequence, count: int) -> int:
    """What encoding the media in the sequence's next `count` tokens costs, in tokens of a step's budget."""
    if not (sequence.extras and sequence.extras.media):
        return 0
    return _PIECE_TOKENS * len(_within(sequence.extras.media, sequence.planned, sequence.planned + count))


def _within(pieces: list[Piece], start: int, end: int) -> list[Piece]:
    return pieces[
        bisect_right(pieces, start, key=attrgetter("end")) : bisect_left(pieces, end, key=attrgetter("start"))
    ]
