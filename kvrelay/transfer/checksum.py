"""Hashes pages where they lie."""

import torch
import xxhash
from torch import Tensor

from kvrelay.engine.kv_memory import Store
from kvrelay.protocol.events import Pages, PageSet

_BYTES_AT_ONCE = 32 * 2**20


def head_checksums(stores: list[Store], pages: PageSet) -> list[int]:
    """One for each head of each store. None is 0. Blocks, so not for the step loop."""
    return [checksum for store in stores for checksum in region_checksums(store.pages, store.among(pages))]


def region_checksums(memory: Tensor, pages: Pages) -> list[int]:
    """One for each head of `memory`, which is [band, head, page, byte]."""
    states = [xxhash.xxh3_64() for _ in range(memory.shape[1])]
    # On a stream of its own: the pages are complete, and the steps in flight need not be waited for.
    stream = torch.cuda.Stream(memory.device, priority=-1) if memory.is_cuda else None
    if stream:
        stream.wait_stream(torch.cuda.default_stream(memory.device))  # where a transfer library's last copy may be
    with torch.cuda.stream(stream):
        parts = (
            torch.from_numpy(pages.astype("int64")).to(memory.device).split(max(1, _BYTES_AT_ONCE // memory.shape[3]))
        )
        for band in memory:
            for state, region in zip(states, band, strict=True):
                for part in parts:
                    state.update(region.index_select(0, part).cpu().numpy().data)
    return [state.intdigest() | 1 for state in states]
