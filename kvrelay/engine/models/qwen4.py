"""Qwen4: the layers of Qwen3.5 on several gated residual streams, with an indexer that makes attention sparse."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

from torch import Tensor

from kvrelay.checkpoint.families.qwen4 import Qwen4Config, Qwen4NGramConfig
from kvrelay.engine.batch import ForwardBatch
from kvrelay.engine.layers.attention import QKVLayout
from kvrelay.engine.layers.block_sparse import BlockIndexerShape, BlockSparseBackend, TorchBlockSparse
from kvrelay.engine.layers.decoder import Decoder, DecoderLayer, Mixer, SelfAttention, dense_mlp
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.gated_delta_net import GatedDeltaNet
from kvrelay.engine.layers.gated_residual import BlockOutput, GatedResidual
from kvrelay.engine.layers.moe_block import moe_block
from kvrelay.engine.layers.ngram_embedding import NGramEmbedding
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.models.qwen3_5 import MOE_NAMES
from kvrelay.engine.weights.loader import ShardSpec


class Qwen4(Decoder):
    def __init__(self, factory: LayerFactory, config: Qwen4Config) -> None:
        layers, self._residuals = [], []
        for number in factory.stage.layers:
            name = f"model.layers.{number}"
            first, second = (GatedResidual(factory, f"{name}.{x}_hyper_connection", config) for x in ("attn", "mlp"))
            mixer: Mixer = (
                GatedDeltaNet(factory, f"{name}.linear_attn", config.mamba, gate=config.output_gate_type)
                if config.kind_of(number) == "recurrent"
                else IndexedAttention(factory, name, first.norm, config)
            )
            mlp = (
                moe_block(factory, name, number, MOE_NAMES)
                if config.experts
                else dense_mlp(factory, f"{name}.mlp", config.intermediate_size)
            )
            layers.append(DecoderLayer(first.norm, mixer, second.norm, mlp))
            self._residuals.append((first, second, mlp))
        self._last = GatedResidual(factory, "model.hyper_connection_mixer", config, has_block=False)
        self._ngrams = (
            {
                number: NGramEmbedding(factory, f"model.layers.{number}.ple", config, table)
                for table, number in enumerate(config.ngram_layers)
                if number in factory.stage.layers
            }
            if isinstance(config, Qwen4NGramConfig)
            else {}
        )
        super().__init__(factory, layers, self._last.norm)

    def forward(
        self, tokens: Tensor, batch: ForwardBatch, caches: list[Tensor], on_stored: Callable[[int], None]
    ) -> Tensor:
        streams, before = self.first_streams(tokens, batch), None
        by_number = dict(zip(self.cache_numbers, caches, strict=True))
        for number, layer, (first, second, mlp) in zip(self.stage.layers, self.layers, self._residuals, strict=True):
            index_cache, ngram_cache = (number + n * self.config.num_hidden_layers for n in (1, 2))
            if number in self._ngrams:
                self._ngrams[number].add_to(streams, before, tokens, by_number[ngram_cache][0])
                on_stored(ngram_cache)
                before = None
            x, rates = first.read(streams, before)
            if isinstance(layer.mixer, IndexedAttention):
                layer.mixer.select(x, batch, by_number[index_cache][0])
                on_stored(index_cache)
            x = layer.mixer.forward(x, batch, by_number[number], partial(on_stored, number))
            x, rates = second.read(streams, BlockOutput(layer.mixer.output(x, None), rates))
            before = BlockOutput(mlp(x, None), rates)
        states, _ = self._last.read(streams, before)
        return self.output_of_streams(states, streams, batch)


class IndexedAttention(SelfAttention):
    """Gated attention to the blocks that `select` has chosen. `layers/block_sparse.py` describes the indexer."""

    _attention: BlockSparseBackend

    def __init__(self, factory: LayerFactory, layer: str, input_norm: RMSNorm, config: Qwen4Config) -> None:
        qk_norm = factory.qk_norm(f"{layer}.self_attn", zero_centered=True)
        super().__init__(
            factory,
            layer,
            input_norm,
            "full",
            config.rope,
            config.attention_bias,
            qk_norm,
            rotary_dim=config.rotary_dim,
            layout=QKVLayout(gated=True),
        )
        name, dim, weights = f"{layer}.self_attn.indexer", config.indexer_head_dim, factory.weights
        rows = range((config.indexer_n_heads + 1) * dim)
        whole = ShardSpec(f"{name}.index_qk_proj.weight", (len(rows), config.hidden_size))
        self._index_queries, self._index_key = (
            factory.ops.linear(weights.load_projection([whole._replace(ranges=(part,))]))
            for part in (rows[:-dim], rows[-dim:])
        )
        self._index_norms = [factory.one_plus(weights.load(f"{name}.{x}_layernorm.weight", (dim,))) for x in "qk"]
        self._eps = config.rms_norm_eps

    def select(self, x: Tensor, batch: ForwardBatch, cache: Tensor) -> None:
        """Stores the index keys of the tokens and of the blocks that they complete, and selects each row's blocks."""
        backend, (query_norm, key_norm) = self._attention, self._index_norms
        by_block = cache.unflatten(0, (-1, backend.indexer.block_size))

        def norm_and_rotate(heads: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
            norm, slots, unstored = QKNorm(weight, weight, self._eps), backend.slot_mapping, QKVLayout("q")
            self._ops.rope_and_store(heads, self.cos_sin_cache, positions, cache[None], slots, norm, None, unstored)
            return heads

        backend.store(self._index_key(x), cache, backend.slot_mapping)
        means = by_block.index_select(0, backend.blocks).mean(1, keepdim=True)
        backend.store(norm_and_rotate(means, key_norm, backend.block_starts)[:, 0], cache, backend.block_slots)
        if backend.needs_selection:
            queries = self._index_queries(x).unflatten(1, (backend.indexer.heads, -1))
            backend.select(norm_and_rotate(queries, query_norm, batch.positions), by_block[:, -1])


def build(factory: LayerFactory) -> Qwen4:
    config, sparse = factory.config, copy(factory)
    assert isinstance(config, Qwen4Config)
    factory.weights.registry.ignored_patterns.append(r"mtp\..*")
    size = config.indexer_compress_ratio
    indexer = BlockIndexerShape(config.indexer_n_heads, config.indexer_head_dim, size, config.indexer_budget // size)
    sparse.ops = replace(factory.ops, attention=partial(_backend_class(factory), indexer))
    return Qwen4(sparse, config)


def _backend_class(factory: LayerFactory) -> type[BlockSparseBackend]:
    if not factory.has_kernels:
        return TorchBlockSparse
    from kvrelay.engine.kernels.attention.block_sparse import TritonBlockSparse

    return TritonBlockSparse
