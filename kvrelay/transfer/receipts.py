"""Receipts, which verify a hand-off to or from pipeline stages.

A rank may then get a head's layers from several senders, and the metadata slot has room for only one's checksums. So
each sender also writes a receipt for its own part: which layers it has sent, their checksum, and that of its share of
the link test's pattern. The receiver checks that the parts cover its layers, and need not know who has sent them.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.directory import MAX_STAGES

RECEIPT_BYTES = 64  # a cache line, so that no two writers share one

_FIELDS = struct.Struct("<QiQQQQ")
_PATTERN_ALIGNMENT = 64  # bytes, so that a quarter of a share is aligned as the copy kernel of a GPU needs


class Receipt(NamedTuple):
    room: int
    token_count: int
    first_byte: int  # this and the next are the bounds of a `Route.extent`
    end_byte: int
    checksum: int  # of these layers of the head's pages; 0 is none
    pattern_checksum: int

    @property
    def extent(self) -> range:
        return range(self.first_byte, self.end_byte)


class Receipts:
    """The receipts of one store on one rank: for each head and slot, a place for each stage of the sender."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory  # [head, place, RECEIPT_BYTES], registered with the transfer backend

    def write(self, slot: int, head: int, part: int, receipt: Receipt) -> None:
        _FIELDS.pack_into(self._memory[head, receipt_place(slot, part)].data, 0, *receipt)

    def of_room(self, slot: int, head: int, room: int, token_count: int) -> list[Receipt]:
        places = self._memory[head, receipt_place(slot, 0) :][:MAX_STAGES]
        receipts = (Receipt(*_FIELDS.unpack_from(place.data)) for place in places)
        return [each for each in receipts if (each.room, each.token_count) == (room, token_count)]


def receipt_place(slot: int, part: int) -> int:
    return slot * MAX_STAGES + part


def pattern_share(part: range, whole: range, pattern_bytes: int) -> slice:
    """The bytes of a receiver's test pattern that come from the sender of `part` of its layers."""
    units = pattern_bytes // _PATTERN_ALIGNMENT
    start, stop = ((edge - whole.start) * units // len(whole) for edge in (part.start, part.stop))
    return slice(start * _PATTERN_ALIGNMENT, stop * _PATTERN_ALIGNMENT)
