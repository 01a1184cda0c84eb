"""Images, video and audio as nodes get them: decoded, checked, and cut to what an encoder takes at once."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_PIECES = 1024  # of one prompt
MAX_MEDIA_BYTES = 128 * 2**20  # of those together
SCALES_BYTES = 24  # in front of a tile's pixels


class Piece(Struct, frozen=True, array_like=True):
    """An image tile, a video frame or an audio clip: decoded, checked, and cut to what an encoder takes at once.

    It stands for consecutive tokens of the prompt. Those keep the placeholder's id, and so are real tokens.
    """

    start: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    rows: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]  # SHA-256 of what follows, for the cache keys
    is_encoded: bool  # true if `data` is already the encoder's output, as float32 rows
    # A tile: a factor and then an offset for each colour, in float32, then its pixels as RGB bytes.
    # A sound: its log-mel spectrogram, frame by frame, in float32.
    data: memoryview

    @property
    def end(self) -> int:
        return self.start + self.rows

    def blank(self) -> "Piece":
        return replace(self, data=memoryview(b""))


Pieces = Annotated[list[Piece], Meta(max_length=MAX_PIECES)]  # in the order of their positions
