"""The metadata slot: the last thing that a hand-off writes, and the first that the decode node checks."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LAYOUT = struct.Struct("<QiiiQ")
SLOT_BYTES = -(-_LAYOUT.size // 64) * 64  # whole cache lines, so that no two writers ever share one


class Metadata(NamedTuple):
    room: int
    token_count: int  # whose KV the pages now hold
    cached_tokens: int  # of those, how many the prefill node did not compute
    first_token: int
    checksum: int = 0  # of this head's pages; 0 is none


class SlotTable:
    """A slot has a copy for each KV head. So a rank hears from every rank that sends to it, without knowing them."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory  # [head, slot, SLOT_BYTES], registered with the transfer backend
        self.heads = len(memory)

    def read(self, slot: int, head: int) -> Metadata:
        return Metadata(*_LAYOUT.unpack_from(self._memory[head, slot].data))

    def objection(self, slot: int, room: int, token_count: int) -> str | None:
        """Why the slot is not that of this room, from every sender."""
        copies = (self.read(slot, head) for head in range(self.heads))
        wrong = next((copy for copy in copies if (copy.room, copy.token_count) != (room, token_count)), None)
        return wrong and f"the metadata slot holds {wrong}"

    def write(self, slot: int, head: int, metadata: Metadata) -> None:
        _LAYOUT.pack_into(self._memory[head, slot].data, 0, *metadata)
