"""How a rank's KV pool is laid out: [band, KV head, page, layer of the band, token, key or value, head_dim].

A band is a few consecutive layers. Each head of each band is one region, so a run of pages is one byte range in it
whatever the peer's number of ranks, and a band can be sent while the next is computed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.sizing import Sizes
from kvrelay.protocol.directory import Region

Allocate = Callable[[int, torch.device], Tensor]  # bytes that a transfer backend can reach


@dataclass(frozen=True, slots=True)
class KvMemory:
    pages: Tensor  # bytes, as [band, KV head, page, byte]
    layers: list[Tensor]  # each [KV head, row, key or value, head_dim]; page `p` starts at row `p * page_rows`

    @classmethod
    def allocate(cls, config: ModelConfig, sizes: Sizes, allocate: Allocate) -> "KvMemory":
        """`config` is the shape of this rank's shard."""
        heads, tokens = config.num_key_value_heads, sizes.pages * sizes.page_size
        memory = allocate(tokens * config.kv_values_per_token * sizes.precision.kv_dtype.itemsize, sizes.device)
        bands = memory.view(sizes.precision.kv_dtype).view(-1, heads, sizes.pages * sizes.page_rows, 2, config.head_dim)
        layers = [band[:, layer * sizes.page_size :] for band in bands for layer in range(sizes.band_layers)]
        return cls(memory.view(len(bands), heads, sizes.pages, -1), layers)

    @property
    def regions(self) -> tuple[tuple[Region, ...], ...]:
        return tuple(regions_of(band) for band in self.pages)


def regions_of(memory: Tensor) -> tuple[Region, ...]:
    """memory: [region, page, byte]"""
    return tuple(Region(region.data_ptr(), region.shape[1], len(region)) for region in memory)
