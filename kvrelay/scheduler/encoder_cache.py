"""The multimodal encoder cache, and what encoding media costs a step."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from operator import attrgetter

from kvrelay.checkpoint.config import MediaEncoderConfig
from kvrelay.protocol.sampling_params import MediaPiece, SequenceOptions
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import MediaSlice

_PIECE_TOKENS = 64  # of a step's budget, on top of its rows: however short a piece is, it costs a pass of the encoder


class EncoderCache:
    """The multimodal encoder cache: decides which media a step encodes, and where the engine keeps the output.

    It is an LRU map from media pieces to the engine's buffers, so a piece that two chunks share is encoded once.
    """

    def __init__(self, encoder: MediaEncoderConfig | None) -> None:
        self._capacity = encoder.cache_entries if encoder else 0
        self._places: OrderedDict[tuple[str, bytes, int], int] = OrderedDict()

    def flush(self) -> None:
        self._places.clear()

    def slices(self, options: SequenceOptions, start: int, end: int) -> tuple[MediaSlice, ...]:
        """The media rows of one span. Call it in the order in which the engine will see the spans."""
        found = []
        for piece in _within(options.media, start, end):
            key = options.salt, piece.digest, piece.rows
            if is_new := key not in self._places:
                is_full = len(self._places) == self._capacity
                self._places[key] = self._places.popitem(last=False)[1] if is_full else len(self._places)
            self._places.move_to_end(key)
            first, last = max(start, piece.start), min(end, piece.end)
            place = self._places[key]
            found.append(MediaSlice(first - start, place, first - piece.start, last - first, piece if is_new else None))
        return tuple(found)


def encoding_cost(sequence: Sequence, count: int) -> int:
    """What encoding the media in the sequence's next `count` tokens costs, in tokens of a step's budget."""
    pieces = sequence.options.media if sequence.options else []
    return _PIECE_TOKENS * len(_within(pieces, sequence.num_scheduled, sequence.num_scheduled + count))


def _within(pieces: list[MediaPiece], start: int, end: int) -> list[MediaPiece]:
    return pieces[
        bisect_right(pieces, start, key=attrgetter("end")) : bisect_left(pieces, end, key=attrgetter("start"))
    ]
