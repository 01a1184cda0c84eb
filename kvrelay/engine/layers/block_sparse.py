"""Qwen sparse attention (QSA): the backend interface, and the torch backend.

A context is cut into blocks of a few tokens. An indexer scores each complete block, and a query attends only to the
`top_k` best and to the tokens after the last complete one. A block's score is the sum, over the indexer's heads, of
`relu(query . key)`. Its key is the mean of its tokens' index keys, normalized and rotated as at its first token.

A layer's index cache is [slots, head_dim]. A token's slot has its raw key, but the last slot of a complete block has
the block's key. So a block can be completed after a hand-off, and its last token can be a draft that is rejected.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.batch import HostBatch, Ints, StepMetadata
from kvrelay.engine.layers.attention import AttentionBackend, AttentionShape, TorchAttention
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

_PRODUCTS_AT_ONCE = 2**22  # of a query head and a key


class BlockIndexerShape(NamedTuple):
    """The parameters of an indexer. Every tensor-parallel rank has all its heads, and so selects the same blocks."""

    heads: int
    head_dim: int
    block_size: int  # tokens
    top_k: int  # blocks


class BlockSparseBackend(AttentionBackend):
    """Attention in which `attend` follows the step's last `select`."""

    needs_selection: bool  # whether any context of this step has more than `top_k` blocks. If not, attention is dense.
    blocks: Tensor  # [rows], the first slot of each token's block, divided by the block size
    block_starts: Tensor  # [rows], the position of the block's first token
    block_slots: Tensor  # [rows], the token's slot if it completes its block, and otherwise -1

    def __init__(self, indexer: BlockIndexerShape, shape: AttentionShape, sizes: EngineSizes) -> None:
        if sizes.page_size % indexer.block_size:
            raise StartupError(f"--page-size must be a multiple of `indexer_compress_ratio`, {indexer.block_size}")
        super().__init__(shape, sizes)
        self.indexer = indexer

    @abstractmethod
    def store(self, keys: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Writes each row of `keys` to its slot, unless that is -1."""

    @abstractmethod
    def select(self, queries: Tensor, block_keys: Tensor) -> None:
        """Selects each row's blocks. `queries` is [rows, heads, head_dim], and `block_keys` is indexed like `blocks`.

        To be called only if `needs_selection`.
        """

    def _block_tables(self, batch: HostBatch, slots: Ints) -> dict[str, Ints]:
        size, within = self.indexer.block_size, batch.positions % self.indexer.block_size
        block_slots = np.where(within == size - 1, slots, np.int32(-1))
        return {"blocks": slots // size, "block_starts": batch.positions - within, "block_slots": block_slots}

    def _bind_blocks(self, tables: dict[str, Tensor]) -> None:
        self.blocks, self.block_starts, self.block_slots = (
            tables["blocks"],
            tables["block_starts"],
            tables["block_slots"],
        )

    def _is_dense(self, context: int) -> bool:
        return context // self.indexer.block_size <= self.indexer.top_k


class TorchBlockSparse(BlockSparseBackend, TorchAttention):
    """It masks the tokens that are not selected."""

    def build(self, host_batch: HostBatch) -> StepMetadata:
        tables, batch = super().build(host_batch)
        return StepMetadata(tables | self._block_tables(host_batch, tables["slot_mapping"]), batch)

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        super().bind(tables, pages, eager_data)
        self._bind_blocks(tables)
        self.needs_selection, self._selected = not self._is_dense(int(self._batch.ends.max())), None

    def store(self, keys: Tensor, cache: Tensor, slots: Tensor) -> None:
        cache[slots[slots >= 0]] = keys[slots >= 0]

    def select(self, queries: Tensor, block_keys: Tensor) -> None:
        batch, (heads, _, size, top_k) = self._batch, self.indexer
        complete = torch.from_numpy((batch.positions + 1) // size)[:, None]
        selected = torch.arange(int(complete.max()) + 1) >= complete  # the causal mask then leaves the incomplete block
        for span, end in enumerate(batch.ends.tolist()):
            starts = np.arange(0, end - size + 1, size, dtype=np.int32)
            slots = batch.cache_slots(self.shape.page_layout, np.full_like(starts, span), starts)
            keys = block_keys[torch.from_numpy(slots // size)].float().T
            rows, at_once = slice(batch.first_rows[span], batch.last_rows[span] + 1), _PRODUCTS_AT_ONCE // (heads * end)
            parts = (each[rows].split(max(1, at_once)) for each in (queries, selected[:, : len(starts)]))
            for query, chosen in zip(*parts, strict=True):
                scores = (query.float() @ keys).relu_().sum(1).masked_fill_(chosen, -torch.inf)
                chosen.scatter_(1, scores.topk(min(top_k, len(starts)), sorted=False).indices, True)
        self._selected = selected.repeat_interleave(size, dim=1)
