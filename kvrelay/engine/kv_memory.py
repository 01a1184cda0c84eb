"""A rank's KV cache memory. Each kind of layer has a store: [band, head, page, layer of the band, token, ...].

A band is a few consecutive layers. Each head of each band is one region, so a run of pages is one byte range in it
whatever the peer's tensor-parallel size, and a band can be sent while the next is computed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.checkpoint.config import CacheShape, ModelConfig, Shard
from kvrelay.engine.sizing import PATTERN_BYTES, EngineSizes, band_size, page_bytes, pattern_bytes
from kvrelay.protocol.pages import Pages, PageSet

AllocateMemory = Callable[[int, torch.device], Tensor]  # allocates bytes that a transfer backend can reach

_ALIGNMENT = 256  # bytes


@dataclass(frozen=True, slots=True)
class CacheStore:
    """The cache of all layers of one kind: full attention, sliding window or recurrent."""

    pages: Tensor  # bytes, as [band, head, page, byte]
    heads: range  # which of the model's KV heads this rank holds
    bands: range  # numbered through all stores of the rank
    group: int  # the number of the cache group whose pages it has
    # By layer: [head, row, *entry]. Page `p` starts at row `p * PageLayout.page_rows`; a recurrent state is one row.
    layers: dict[int, Tensor]
    # Bytes for the link test, as [head, slot, byte]. They are in the pages' allocation, to be reached the same way.
    link_test_patterns: Tensor | None = None
    number: int | None = None  # this and the next are set on a pipeline stage, as in `StoreAddress`
    first_byte: int = 0

    @property
    def extent(self) -> range:
        """As in `StoreAddress`."""
        return range(self.first_byte, self.first_byte + len(self.bands) * self.pages.shape[3])

    def pages_by_layer(self, extent: range) -> list[Tensor]:
        """The bytes of each layer within `extent`, as [head, page, byte]."""
        size = len(self.extent) // len(self.layers)
        layers = [layer for band in self.pages for layer in band.split(size, dim=2)]
        return layers[(extent.start - self.first_byte) // size : (extent.stop - self.first_byte) // size]

    @property
    def last_layers(self) -> list[int]:
        """The last layer of each band."""
        size = len(self.layers) // len(self.bands)
        return list(self.layers)[size - 1 :: size]

    def select_pages(self, pages: PageSet) -> Pages:
        return pages.by_group[self.group]


@dataclass(frozen=True, slots=True)
class KvMemory:
    target_stores: list[CacheStore]
    draft_stores: list[CacheStore]

    @classmethod
    def allocate(
        cls,
        config: ModelConfig,
        shard: Shard,
        sizes: EngineSizes,
        allocate: AllocateMemory,
        draft: ModelConfig | None = None,
    ) -> "KvMemory":
        """Makes one allocation for all stores. A draft model is replicated, so its stores have all heads."""
        own = sizes.own_caches(config, draft)
        targets = sum(number < len(config.caches) for number in own)
        caches = [
            (shape, (shard if n < targets else Shard()).kv_heads(shape.heads)) for n, shape in enumerate(own.values())
        ]
        shapes = [shape._replace(heads=len(heads)) for shape, heads in caches]
        lengths = [sizes.pages_of(shape) * page_bytes(shape, sizes.precision, sizes.page_size) for shape in shapes]
        aligned = [-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths]
        split_sizes = aligned + [pattern_bytes(shape, sizes) for shape in shapes]
        blocks = allocate(sum(split_sizes), sizes.device).split(split_sizes)
        page_blocks, pattern_blocks = blocks[: len(caches)], blocks[len(caches) :]
        stores: list[CacheStore] = []
        for (shape, heads), length, pages, patterns in zip(caches, lengths, page_blocks, pattern_blocks, strict=True):
            store = _view_as_store(pages[:length], shape, heads, stores[-1].bands.stop if stores else 0, sizes)
            stores.append(replace(store, link_test_patterns=patterns.view(len(heads), -1, PATTERN_BYTES)))
        if sizes.stage:
            stores = [replace(store, number=number) for store, number in zip(stores, own, strict=True)]
        return cls(target_stores=stores[:targets], draft_stores=stores[targets:])

    @property
    def stores(self) -> list[CacheStore]:
        return self.target_stores + self.draft_stores


def _view_as_store(memory: Tensor, shape: CacheShape, heads: range, first_band: int, sizes: EngineSizes) -> CacheStore:
    size, pages = band_size(shape), sizes.pages_of(shape)
    values = memory.view(sizes.precision.cache_dtype(shape.kind))
    bands = values.view(len(shape.layers) // size, len(heads), -1, *shape.entry)
    if shape.kind == "recurrent":
        views = [band[:, layer::size] for band in bands for layer in range(size)]
    else:
        views = [band[:, layer * shape.entries_per_page(sizes.page_size) :] for band in bands for layer in range(size)]
    return CacheStore(
        pages=memory.view(len(bands), len(heads), pages, -1),
        heads=heads,
        bands=range(first_band, first_band + len(bands)),
        group=sizes.group_of(shape),
        layers=dict(zip(shape.layers, views, strict=True)),
        first_byte=shape.first_layer * len(memory) // (len(shape.layers) * len(heads) * pages),
    )
