"""The link test, which finds a link that reports success but loses or garbles what is written.

Each sending rank has a random pattern for each of its heads. Until a hand-off between two nodes has passed, each one
also writes the patterns into the receivers' pools, and its metadata slot carries their checksums.
"""

import os

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.kv_memory import Store
from kvrelay.protocol.directory import Region
from kvrelay.transfer.backend import TransferError
from kvrelay.transfer.checksum import region_checksums
from kvrelay.transfer.runs import Ranges, byte_ranges

_RANGES_PER_PATTERN = 4  # as pages also go in batches of several ranges


def draw_patterns(stores: list[Store]) -> list[int]:
    """Fills this rank's own test patterns, which lie after those of the slots, and returns their checksums."""
    checksums = []
    for own in (store.patterns[:, -1:] for store in stores if store.patterns is not None):
        drawn = torch.frombuffer(bytearray(os.urandom(own.numel())), dtype=torch.uint8).view(own.shape)
        own.copy_(drawn)
        checksums += _checksums(drawn, 0)
    return checksums


def received_checksums(stores: list[Store], slot: int) -> list[int]:
    """The checksum of the slot's pattern for each head of each store. It blocks, so it is not for the step loop."""
    return [each for store in stores if store.patterns is not None for each in _checksums(store.patterns, slot)]


def pattern_ranges(sources: tuple[Region, ...], destinations: tuple[Region, ...], slot: int) -> Ranges:
    """The byte ranges that write each source's own pattern to the slot's place in its destination."""
    size = sources[0].page_bytes
    if len(sources) != len(destinations) or any(d.page_bytes != size or slot >= d.pages - 1 for d in destinations):
        raise TransferError("the peer asks for a test pattern, but has no place for it")
    whole = byte_ranges(np.array([(sources[0].pages - 1, slot, 1)], np.int64), sources, destinations)
    parts = np.arange(_RANGES_PER_PATTERN)[:, None] * (size // _RANGES_PER_PATTERN) * (1, 1, 0)
    ranges: Ranges = (whole // (1, 1, _RANGES_PER_PATTERN))[:, None] + parts
    return ranges.reshape(-1, 3)


def _checksums(patterns: Tensor, slot: int) -> list[int]:
    return region_checksums(patterns[None], np.array([slot], np.int32))
