"""Decodes video and sound files with FFmpeg."""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain, groupby, islice
from math import inf
from typing import TYPE_CHECKING

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from kvrelay.router.media.jobs import MAX_FILE_FRAMES, MAX_PIXELS, Unfit
from kvrelay.router.media.truncation import is_cut_short

if TYPE_CHECKING:
    from PIL.Image import Image

# Other formats, such as playlists, have FFmpeg open the files and URLs that they name.
_VIDEO_FORMATS, _AUDIO_FORMATS = "mp4,matroska,avi", "wav,flac,mp3,ogg,aac,aiff,mp4,matroska"
_SLACK_FRAMES = 1.5  # timestamps are rounded, and a last frame may have no duration


def _open_container(file: bytes, formats: str, what: str) -> InputContainer:
    limits = {"format_whitelist": formats, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        container = av.open(BytesIO(file), "r", options=limits, metadata_errors="ignore")
    except av.FFmpegError:
        raise Unfit(f"is not {what} in one of the formats {formats.replace(',', ', ')}") from None
    if is_cut_short(file):
        container.close()
        raise Unfit("is cut short: its header announces more than the file holds")
    return container


def measure_video(file: bytes) -> tuple[int, float]:
    """The video's frame count and frame rate, from its packets. Decodes nothing, and does not trust the header."""
    with _open_container(file, _VIDEO_FORMATS, "an animated image, or a video") as container:
        if not container.streams.video:
            raise Unfit("has no video track")
        stream = container.streams.video[0]
        if stream.width * stream.height > MAX_PIXELS:
            raise Unfit(f"has over {MAX_PIXELS} pixels in a frame")
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        count, start, end = 0, inf, -inf
        for packet in islice(packets, MAX_FILE_FRAMES + 1):
            count += 1
            if (at := packet.dts if packet.pts is None else packet.pts) is not None:
                start, end = min(start, at), max(end, at + (packet.duration or 0))
        seconds = max(0, end - start) * float(stream.time_base or 0)
        claimed = float(stream.average_rate or stream.guessed_rate or 0)  # for a browser's recording, 1,000
        is_plausible = (
            not seconds or abs(claimed * seconds - count) <= _SLACK_FRAMES
        )  # then the header is the more exact
        return count, claimed if is_plausible else count / seconds


def frames_of(file: bytes, indices: list[int]) -> Iterator["Image"]:
    """The frames with these indices, rotated upright: a phone leaves that to the player."""
    with _open_container(file, _VIDEO_FORMATS, "a video") as container:
        container.streams.video[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        for index, frame in enumerate(islice(container.decode(video=0), indices[-1] + 1)):
            if index in indices:
                yield frame.to_image().rotate(frame.rotation, expand=True)


def samples_of(file: bytes, rate: int, max_samples: int) -> NDArray[np.float32]:
    """The audio as mono samples at `rate`. Refuses a file that has more than `max_samples`."""
    with _open_container(file, _AUDIO_FORMATS, "a sound") as container:
        if not container.streams.audio:
            raise Unfit("has no sound track")
        parts, count = [np.zeros(0, np.float32)], 0
        for frame in _resampled(_audio_frames(container), rate):
            parts.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
            if (count := count + frame.samples) > max_samples + rate // 10:  # lossy formats pad their last block
                raise Unfit(
                    f"is longer than the {max_samples / rate:g} seconds that the model takes; cut it into several"
                )
    return np.concatenate(parts)[:max_samples]


def _audio_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            data = bytes(packet)  # MP3 files that were joined have a tag between them, and some end in padding
            if container.format.name != "mp3" or (any(data) and not data.startswith((b"ID3", b"TAG"))):
                raise


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Resamples each run of like frames apart, as a stream may change its rate or its channels on the way."""
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(run, [None]):
            yield from resampler.resample(frame)
