"""A prompt's media travel as frames behind their message, which only ZeroMQ's own thread copies.

Within the message they would be copied four times at each hop, while a step loop or a router's streams wait.
"""

from msgspec.structs import replace

from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Message, Prefill, Submit


def detached(message: Message) -> tuple[Message, list[memoryview]]:
    """The message without its media, and the media as separate frames, which only ZeroMQ's own thread copies.

    Within the message they would be copied four times at each hop, while a step loop or a router's streams wait.
    """
    if not (isinstance(message, Submit | Prefill) and (extras := message.extras) and extras.media):
        return message, []
    blanks = [piece.blank() for piece in extras.media]
    return replace(message, extras=replace(extras, media=blanks)), [piece.data for piece in extras.media]


def attach(event: Received | Disconnected, frames: list[memoryview]) -> None:
    """Puts media frames back into their message. If their number is wrong, the node will refuse the blank media."""
    if isinstance(event, Received) and isinstance(event.message, Submit | Prefill) and event.message.extras:
        pieces = event.message.extras.media
        if len(pieces) == len(frames):
            pieces[:] = [replace(piece, data=frame) for piece, frame in zip(pieces, frames, strict=True)]
