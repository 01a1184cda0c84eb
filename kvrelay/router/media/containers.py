"""Decodes video and sound files with FFmpeg."""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain, islice
from typing import TYPE_CHECKING

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from kvrelay.router.media.jobs import MAX_FILE_FRAMES, MAX_PIXELS, Unfit

if TYPE_CHECKING:
    from PIL.Image import Image

# Other formats, such as playlists, have FFmpeg open the files and URLs that they name.
_VIDEO, _SOUND = "mp4,matroska,avi", "wav,flac,mp3,ogg,aac,aiff,mp4,matroska"


def _opened(file: bytes, formats: str, what: str) -> InputContainer:
    limits = {"format_whitelist": formats, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        return av.open(BytesIO(file), "r", options=limits, metadata_errors="ignore")
    except av.FFmpegError:
        raise Unfit(f"is not {what} in one of the formats {formats.replace(',', ', ')}") from None


def measure_video(file: bytes) -> tuple[int, float]:
    """Its frames, and how many it has a second. Nothing is decoded, and what a header says of them is not believed."""
    with _opened(file, _VIDEO, "an animated image, or a video") as container:
        if not container.streams.video:
            raise Unfit("has no video track")
        stream = container.streams.video[0]
        if stream.width * stream.height > MAX_PIXELS:
            raise Unfit(f"has over {MAX_PIXELS} pixels in a frame")
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        return sum(1 for _ in islice(packets, MAX_FILE_FRAMES + 1)), float(
            stream.average_rate or stream.guessed_rate or 0
        )


def frames_of(file: bytes, wanted: list[int]) -> Iterator["Image"]:
    """A phone leaves it to the player to turn them upright."""
    with _opened(file, _VIDEO, "a video") as container:
        container.streams.video[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        for index, frame in enumerate(islice(container.decode(video=0), wanted[-1] + 1)):
            if index in wanted:
                yield frame.to_image().rotate(frame.rotation, expand=True)


def samples_of(file: bytes, rate: int, most: int) -> NDArray[np.float32]:
    """The mean of its channels, at this rate."""
    with _opened(file, _SOUND, "a sound") as container:
        if not container.streams.audio:
            raise Unfit("has no sound track")
        resampler, parts, count = av.AudioResampler("flt", rate=rate), [np.zeros(0, np.float32)], 0
        for frame in chain.from_iterable(map(resampler.resample, chain(container.decode(audio=0), [None]))):
            parts.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
            if (count := count + frame.samples) > most + rate // 10:  # lossy formats pad their last block
                raise Unfit(f"is longer than the {most / rate:g} seconds that the model takes; cut it into several")
    return np.concatenate(parts)[:most]
