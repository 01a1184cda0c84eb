"""The GPU attention backend: it divides a step between the decode kernel, the prefill kernel and cuDNN."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvrelay.engine.batch import GraphSize, HostBatch, Ints, Patch, StepMetadata, TableCapacity
from kvrelay.engine.devices import HOPPER, compute_capability_major
from kvrelay.engine.kernels.attention.decode import DecodeAttention
from kvrelay.engine.kernels.attention.overlap import MAX_OVERLAP_ROWS, AttentionOverlap
from kvrelay.engine.kernels.attention.prefill import PrefillAttention
from kvrelay.engine.kernels.attention.prefill_hopper import suits_hopper_kernel
from kvrelay.engine.kernels.attention.prefill_tiles import MERGE_COLUMNS, TILE_COLUMNS
from kvrelay.engine.kernels.attention.verify import VerifyAttention, verify_tiling
from kvrelay.engine.layers.attention import PLAIN_QKV, AttentionBackend, AttentionShape
from kvrelay.engine.sizing import EngineSizes
from kvrelay.protocol.errors import StartupError

CUDNN_LENGTH_STEP = 1024  # cuDNN compiles a plan for each length, so it gets only multiples of this
CUDNN_MIN_LENGTH = 2048  # below this, the paged kernel is faster
CUDNN_MIN_LENGTH_WITH_GLUON = 8192  # the same for Hopper's own kernel, with heads of size 128

_NO_TILES = {"tiles": np.empty(0, np.int32), "merges": np.empty(0, np.int32)}


class TritonAttention(AttentionBackend):
    """Paged attention on a GPU. Decodes, drafts, prefill tiles and the start of long prompts each have a kernel."""

    padding = {"slot_mapping": -1}
    is_movable = True

    def __init__(self, shape: AttentionShape, sizes: EngineSizes) -> None:
        super().__init__(shape, sizes)
        if shape.head_dim > 256 and shape.head_dim != 512:
            raise StartupError(f"on a GPU, head_dim must be at most 256, or 512, not {shape.head_dim}")
        # cuDNN's attention is tuned for 16-bit types on Hopper and later.
        is_plain = shape.qkv_layout == PLAIN_QKV and not shape.softcap and not shape.has_sinks
        cudnn_supports = shape.head_dim <= 128 and shape.head_dim % 8 == 0 and is_plain
        self._uses_cudnn = (
            compute_capability_major(sizes.device) >= HOPPER and cudnn_supports and sizes.precision.dtype.itemsize == 2
        )
        uses_gluon = suits_hopper_kernel(shape, sizes.precision.dtype, sizes.precision.kv_dtype, sizes.device)
        self._min_cudnn = CUDNN_MIN_LENGTH_WITH_GLUON if uses_gluon and shape.head_dim == 128 else CUDNN_MIN_LENGTH
        self._decode = DecodeAttention(shape, sizes)
        self._verify: VerifyAttention | None = None
        if sizes.spec_config:
            tiling = verify_tiling(shape, sizes, sizes.spec_config.rows)
            is_useful = tiling.queries >= 2 * shape.heads // shape.kv_heads
            self._verify = VerifyAttention(shape, tiling, sizes.device) if is_useful else None
        self._prefill = PrefillAttention(shape, sizes.precision.dtype, sizes.device)
        self._overlap = AttentionOverlap(sizes.device) if uses_gluon and sizes.device.type == "cuda" else None

    def capacities(self, size: GraphSize) -> list[TableCapacity]:
        """A mixed step is long enough to launch the shared pass even if it is empty, which saves capturing graphs."""
        decode = self._decode.capacities(size.spans)
        if self.sizes.spec_config and size.spans > 1:  # the last fits whichever kernels other kinds of layer choose
            verify = self._verify.tiles.capacity(size.spans, size.rows) if self._verify else decode[0]
            decode = [decode[0], verify, decode[-1] | verify]
        others = {"slot_mapping": size.rows} | self._prefill.tiler.capacity(size)
        if size.tiles and self._may_overlap(size.rows):
            others["prefill_sms"] = 1
        return [others | each for each in (decode[-1:] if size.tiles else decode)]

    def build(self, host_batch: HostBatch) -> StepMetadata:
        tables = {"slot_mapping": host_batch.slot_mapping(self.shape.page_layout)} | self._decode_tables(host_batch)
        if host_batch.only_single_tokens:
            return StepMetadata(tables | _NO_TILES)
        if (horizons := self.shape.horizons(host_batch)) is not None:
            tiles = self._prefill.tiler.tables(host_batch, np.zeros_like(host_batch.counts), horizons)
            return StepMetadata(tables | tiles | {"horizons": horizons})
        lengths = cudnn_lengths(host_batch, self.shape.window, self._min_cudnn) * self._uses_cudnn
        cudnn_rows = [
            slice(int(host_batch.first_rows[i]), int(host_batch.first_rows[i] + lengths[i]))
            for i in lengths.nonzero()[0]
        ]
        beside = self._decode.cost(tables) if "splits" in tables and self._may_overlap(len(host_batch.tokens)) else 0
        tiles = self._prefill.tiler.tables(host_batch, skipped=lengths, beside=beside)
        return StepMetadata(tables | tiles, eager_data=cudnn_rows or None)

    def _may_overlap(self, rows: int) -> bool:
        return self._overlap is not None and rows <= MAX_OVERLAP_ROWS

    def _decode_tables(self, batch: HostBatch) -> dict[str, Ints]:
        """The shared pass reads a sequence's KV once for its draft tokens too, and shares it with other sequences."""
        if self._verify and self._verify.is_worthwhile(batch) and not self._decode.has_shared_prefixes(batch):
            return self._verify.tiles.tables(batch)
        return self._decode.tables(batch)

    def patches(self, host_batch: HostBatch, tables: dict[str, Ints]) -> dict[str, Patch]:
        slots = {"slot_mapping": host_batch.slot_patch(self.shape.page_layout)}
        if self._verify and "verify_splits" in tables:
            return slots | self._verify.tiles.patches(host_batch)
        return slots | {"splits": self._decode.patch(host_batch, tables["splits"])}

    def bind(self, tables: dict[str, Tensor], pages: Tensor, eager_data: Any) -> None:
        self.slot_mapping, self._pages, self._cudnn_rows = tables["slot_mapping"], pages, eager_data or []
        self._tables = tables
        self._tiles = tables["tiles"].view(-1, TILE_COLUMNS.value)
        self._merges = tables["merges"].view(-1, MERGE_COLUMNS.value)

    def attend(self, qkv: Tensor, cache: Tensor, scales: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
        out = qkv.new_empty(len(qkv), self.shape.heads, self.shape.head_dim)
        tables, pages = self._tables, self._pages

        def decode() -> None:
            if len(tables.get("splits", ())):
                self._decode(qkv, cache, out, tables, pages, scales, sinks)
            if self._verify and "verify_splits" in tables:
                self._verify(qkv, cache, out, tables, pages, scales, sinks)

        def prefill() -> None:
            if len(self._tiles):
                optional = tables.get("horizons"), tables.get("prefill_sms")
                self._prefill(qkv, cache, out, self._tiles, self._merges, pages, scales, sinks, *optional)

        if self._overlap and "prefill_sms" in tables:
            self._overlap.run(prefill, decode)
        else:
            decode()
            prefill()
        for rows in self._cudnn_rows:
            cudnn_attention(qkv[rows], out[rows], self.shape.scale)
        return out

    def warm_up(self, max_rows: int) -> None:
        """Runs each length that cuDNN can get, because it builds a plan for each, and the kernel for images."""
        if self.shape.bidirectional_images:
            self._prefill.compile_for_horizons(self.sizes.precision.dtype, self.sizes.precision.kv_dtype)
        if not self._uses_cudnn:
            return
        heads, kv_heads, head_dim = self.shape.heads, self.shape.kv_heads, self.shape.head_dim
        like = torch.empty(0, dtype=self.sizes.precision.dtype, device=self.sizes.device)
        for rows in range(self._min_cudnn, min(max_rows, self.shape.window or max_rows) + 1, CUDNN_LENGTH_STEP):
            qkv = like.new_zeros(rows, heads + 2 * kv_heads, head_dim)
            cudnn_attention(qkv, like.new_empty(rows, heads, head_dim), self.shape.scale)


def cudnn_lengths(batch: HostBatch, window: int | None, min_length: int) -> Ints:
    """How many of each span's tokens go to cuDNN: the start of a long prompt, where no key has to come from a page."""
    counts = np.minimum(batch.counts, window or batch.counts)
    return np.where((batch.starts == 0) & (counts >= min_length), counts // CUDNN_LENGTH_STEP * CUDNN_LENGTH_STEP, 0)


def cudnn_attention(qkv: Tensor, out: Tensor, scale: float) -> None:
    """Causal attention over a sequence's first tokens.

    qkv: [tokens, heads + 2 * kv_heads, head_dim]; out: [tokens, heads, head_dim]
    """
    heads = out.shape[1]
    kv_heads = (qkv.shape[1] - heads) // 2
    query, key, value = qkv[None].transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        result = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    out.copy_(result[0].transpose(0, 1))
