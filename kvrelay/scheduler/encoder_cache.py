"""The multimodal encoder cache, and what media mean for the cost, the cuts and the positions of a step."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from operator import attrgetter

from kvrelay.checkpoint.media_encoders import MediaEncoderConfig
from kvrelay.protocol.sampling_params import MediaPiece, SequenceOptions
from kvrelay.scheduler.sequence import Sequence
from kvrelay.scheduler.step import MediaSlice

_PIECE_TOKENS = 64  # of a step's budget, on top of its rows: however short a piece is, it costs a pass of the encoder


class EncoderCache:
    """The multimodal encoder cache: decides which media a step encodes, and where the engine keeps the output.

    It is an LRU map from pieces to blocks of the engine's buffer, so a piece that two chunks share is encoded once.
    """

    def __init__(self, encoder: MediaEncoderConfig | None) -> None:
        self._capacity, self._block_rows = (encoder.cache_blocks, encoder.block_rows) if encoder else (0, 1)
        self._blocks: OrderedDict[tuple[str, bytes, int], tuple[int, ...]] = OrderedDict()
        self._free = list(range(self._capacity))

    def flush(self) -> None:
        self._blocks.clear()
        self._free = list(range(self._capacity))

    def slices(self, options: SequenceOptions, start: int, end: int) -> tuple[MediaSlice, ...]:
        """The media rows of one span. Call it in the order in which the engine will see the spans."""
        found = []
        for piece in _within(options.media, start, end):
            key = options.salt, piece.digest, piece.rows
            if is_new := key not in self._blocks:
                self._blocks[key] = self._allocate(-(-piece.features // self._block_rows))
            self._blocks.move_to_end(key)
            first, last, sent = max(start, piece.start), min(end, piece.end), piece if is_new else piece.blank()
            found.append(MediaSlice(first - start, self._blocks[key], first - piece.start, last - first, sent))
        return tuple(found)

    def _allocate(self, count: int) -> tuple[int, ...]:
        while len(self._free) < count:
            self._free += self._blocks.popitem(last=False)[1]
        return tuple(self._free.pop() for _ in range(count))


def rope_shift(pieces: list[MediaPiece], position: int) -> int:
    """How far M-RoPE sets the text at `position` back: an image takes only as many positions as its longer side."""
    return sum(piece.rows - max(piece.grid) for piece in pieces if piece.grid and piece.end <= position)


def image_cut_by(sequence: Sequence, count: int) -> MediaPiece | None:
    """The piece within which a chunk of the sequence's next `count` tokens would end."""
    end = sequence.num_scheduled + count
    return next(iter(_within(sequence.options.media, end, end)), None) if sequence.options else None


def encoding_cost(sequence: Sequence, count: int) -> int:
    """What encoding the media in the sequence's next `count` tokens costs, in tokens of a step's budget."""
    pieces = sequence.options.media if sequence.options else []
    return _PIECE_TOKENS * len(_within(pieces, sequence.num_scheduled, sequence.num_scheduled + count))


def _within(pieces: list[MediaPiece], start: int, end: int) -> list[MediaPiece]:
    return pieces[
        bisect_right(pieces, start, key=attrgetter("end")) : bisect_left(pieces, end, key=attrgetter("start"))
    ]
