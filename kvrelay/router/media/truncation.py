"""Finds video and sound files that end before their container says. FFmpeg would decode those as far as they go."""

import re

_SLACK_BYTES = 128  # some writers count a header twice, or a tag that has since been removed
_UNKNOWN_SIZE = 2**30  # a writer that cannot seek back puts a size above this in the header
_EBML, _SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")  # Matroska's element ids
_OGG_PAGE = b"OggS\0"
_XING = re.compile(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")  # flags, frames and bytes


def is_cut_short(file: bytes) -> bool:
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
