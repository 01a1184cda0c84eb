"""Decodes video and audio files with FFmpeg (PyAV), and refuses those that are truncated."""

import re
from collections.abc import Iterator
from io import BytesIO
from itertools import chain, groupby, islice
from math import inf
from typing import TYPE_CHECKING

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from kvrelay.router.media.jobs import MAX_FILE_FRAMES, MAX_PIXELS, InvalidMedia

if TYPE_CHECKING:
    from PIL.Image import Image

# Other formats, such as playlists, have FFmpeg open the files and URLs that they name.
_VIDEO_FORMATS, _AUDIO_FORMATS = "mp4,matroska,avi", "wav,flac,mp3,ogg,aac,aiff,mp4,matroska"
_SLACK_FRAMES = 1.5  # timestamps are rounded, and a last frame may have no duration
_SLACK_BYTES = 128  # some writers count a header twice, or a tag that has since been removed
_UNKNOWN_SIZE = 2**30  # a writer that cannot seek back puts a size above this in the header
_EBML, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")  # Matroska's element ids
_OGG_PAGE = b"OggS\0"
_XING = re.compile(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")  # flags, frames and bytes


def measure_video(file: bytes) -> tuple[int, float]:
    """The video's frame count and frame rate, from its packets. Decodes nothing, and does not trust the header."""
    with _open_container(file, _VIDEO_FORMATS, "an animated image, or a video") as container:
        if not container.streams.video:
            raise InvalidMedia("has no video track")
        stream = container.streams.video[0]
        if stream.width * stream.height > MAX_PIXELS:
            raise InvalidMedia(f"has over {MAX_PIXELS} pixels in a frame")
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        count, start, end = 0, inf, -inf
        for packet in islice(packets, MAX_FILE_FRAMES + 1):
            count += 1
            if (at := packet.dts if packet.pts is None else packet.pts) is not None:
                start, end = min(start, at), max(end, at + (packet.duration or 0))
        seconds = max(0, end - start) * float(stream.time_base or 0)
        claimed = float(stream.average_rate or stream.guessed_rate or 0)  # for a browser's recording, 1,000
        # A header that agrees with the timestamps is the more exact of the two.
        is_plausible = not seconds or abs(claimed * seconds - count) <= _SLACK_FRAMES
        return count, claimed if is_plausible else count / seconds


def decode_frames(file: bytes, indices: list[int]) -> Iterator["Image"]:
    """The frames with these indices, rotated upright: a phone leaves that to the player."""
    with _open_container(file, _VIDEO_FORMATS, "a video") as container:
        container.streams.video[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        for index, frame in enumerate(islice(container.decode(video=0), indices[-1] + 1)):
            if index in indices:
                yield frame.to_image().rotate(frame.rotation, expand=True)


def decode_audio(file: bytes, rate: int, max_samples: int) -> NDArray[np.float32]:
    """The audio as mono samples at `rate`. Refuses a file that has more than `max_samples`."""
    with _open_container(file, _AUDIO_FORMATS, "a sound") as container:
        if not container.streams.audio:
            raise InvalidMedia("has no sound track")
        parts, count = [np.zeros(0, np.float32)], 0
        for frame in _resampled(_audio_frames(container), rate):
            parts.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
            if (count := count + frame.samples) > max_samples + rate // 10:  # lossy formats pad their last block
                raise InvalidMedia(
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


def _open_container(file: bytes, formats: str, what: str) -> InputContainer:
    limits = {"format_whitelist": formats, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        container = av.open(BytesIO(file), "r", options=limits, metadata_errors="ignore")
    except av.FFmpegError:
        raise InvalidMedia(f"is not {what} in one of the formats {formats.replace(',', ', ')}") from None
    if _is_truncated(file):
        container.close()
        raise InvalidMedia("is cut short: its header announces more than the file holds")
    return container


def _is_truncated(file: bytes) -> bool:
    """Whether a file ends before its container says it should. FFmpeg would silently decode as much as there is."""
    if file.startswith((b"RIFF", b"FORM")):  # WAV and AVI, or AIFF
        size = int.from_bytes(file[4:8], "little" if file.startswith(b"RIFF") else "big")
        return len(file) + _SLACK_BYTES < size < _UNKNOWN_SIZE
    if file.startswith(_EBML):
        return _end_of_segment(file) > len(file)
    if file.startswith(_OGG_PAGE):
        return _end_of_last_page(file) > len(file)
    if file[4:8] == b"ftyp":
        return _end_of_media_boxes(file) > len(file)
    return _size_of_mp3(file) > len(file) + _SLACK_BYTES


def _end_of_segment(file: bytes) -> int:
    """The end of a Matroska segment, or 0 for a live recording, whose size is all ones.

    The size field has one more byte than it has leading zero bits.
    """
    at = file.index(_SEGMENT) + len(_SEGMENT)
    width = 9 - file[at].bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(file[at : at + width]) & unknown
    return 0 if size == unknown else at + width + size


def _end_of_last_page(file: bytes) -> int:
    """The end of the last Ogg page. Its 27-byte header ends in the number of its segments, whose sizes follow."""
    table = file.rindex(_OGG_PAGE) + 27
    segments = int.from_bytes(file[table - 1 : table])
    return table + segments + sum(file[table : table + segments])


def _end_of_media_boxes(file: bytes) -> int:
    """The end of an MP4's last media box. Other boxes do not count, as some cameras append data of their own."""
    at = end = 0
    while at < len(file):
        size, kind = int.from_bytes(file[at : at + 4]), file[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(file[at + 8 : at + 16])
        if size < 8:  # 0 stands for the rest of the file
            break
        at += size
        if kind in (b"mdat", b"moof", b"moov"):
            end = at
    return end


def _size_of_mp3(file: bytes) -> int:
    """The size in an MP3's Xing header, or 0. An ID3 tag may come first, whose size has 7 bits to a byte."""
    tag = 10 + sum(byte << 7 * at for at, byte in enumerate(file[9:5:-1])) if file.startswith(b"ID3") else 0
    header = _XING.match(file, tag)
    return int.from_bytes(header[1]) if header else 0
