"""Hashes pages where they lie."""

import torch
import xxhash
from torch import Tensor

from kvrelay.engine.kv_memory import Store
from kvrelay.protocol.events import Pages, PageSet

_CHUNK_BYTES = 32 * 2**20


def head_checksums(stores: list[Store], pages: PageSet) -> list[int]:
    """The checksum of the pages for each head of each store, never 0. It blocks, so it is not for the step loop."""
    return [checksum for store in stores for checksum in region_checksums(store.pages, store.among(pages))]


def region_checksums(memory: Tensor, pages: Pages) -> list[int]:
    """The checksum of the pages for each head of `memory`, which is [band, head, page, byte]."""
    hashers = [xxhash.xxh3_64() for _ in range(memory.shape[1])]
    # On a stream of its own: the pages are complete, and the steps in flight need not be waited for.
    stream = torch.cuda.Stream(memory.device, priority=-1) if memory.is_cuda else None
    if stream:
        stream.wait_stream(torch.cuda.default_stream(memory.device))  # where a transfer library's last copy may be
    with torch.cuda.stream(stream):
        indices = torch.from_numpy(pages.astype("int64")).to(memory.device)
        chunks = indices.split(max(1, _CHUNK_BYTES // memory.shape[3]))
        for band in memory:
            for hasher, region in zip(hashers, band, strict=True):
                for chunk in chunks:
                    hasher.update(region.index_select(0, chunk).cpu().numpy().data)
    return [hasher.intdigest() | 1 for hasher in hashers]
