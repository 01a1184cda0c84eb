"""What a router asks of the processes that decode media, and what they may spend on it."""

from typing import Literal

from msgspec import Struct

from kvrelay.protocol.media import Piece
from kvrelay.router.media.items import Item, Kind
from kvrelay.router.media.recipes import Recipe

MAX_PIXELS = 2**26  # of an image or a frame, as its header says
MAX_FILE_FRAMES = 2**15  # of a video, before it is sampled
JOB_SECONDS = 30
MEMORY_GIB = 2

Form = Literal["file", "frames", "features"]


class Job(Struct, frozen=True):
    """One media item for a worker process to decode."""

    recipe: Recipe
    kind: Kind
    form: Form
    files: list[str | int]  # base64, or an index into `fetched`
    fetched: list[bytes]
    options: Item  # without its files
    salt: str  # part of the cache key, so that a quick answer does not tell one tenant what another has sent


class Decoded(Struct, frozen=True):
    """A worker's answer: the encoder's inputs for one media item, or an error."""

    pieces: list[Piece] = []  # not yet placed in the prompt: all start at 0
    text: str | None = None  # the placeholders that replace the item's tag, if known
    error: str = ""  # what is wrong with the item, worded to follow its field's name

    @property
    def size(self) -> int:
        return sum(len(piece.data) for piece in self.pieces)


class Unfit(Exception):
    """A media item cannot be used. The message is worded to follow its field's name, like `DecodedMedia.error`."""
