"""The metadata slot: the last thing that a hand-off writes, and the first that the decode node checks."""

import struct
from typing import NamedTuple

_LAYOUT = struct.Struct("<Qiii")
SLOT_BYTES = -(-_LAYOUT.size // 64) * 64  # whole cache lines, so that no two writers ever share one


class Metadata(NamedTuple):
    room: int
    token_count: int  # whose KV the pages now hold
    cached_tokens: int  # of those, how many the prefill node did not compute
    first_token: int


class SlotTable:
    """Slots side by side in host memory that a transfer backend has registered."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def read(self, slot: int) -> Metadata:
        return Metadata(*_LAYOUT.unpack_from(self._memory, slot * SLOT_BYTES))

    def write(self, slot: int, metadata: Metadata) -> None:
        _LAYOUT.pack_into(self._memory, slot * SLOT_BYTES, *metadata)

    def clear(self, slot: int) -> None:
        self.write(slot, Metadata(0, 0, 0, 0))
