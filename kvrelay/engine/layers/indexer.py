"""One layer's indexer for sparse MLA, built from the checkpoint. `sparse_mla.py` has the selection itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.families.deepseek_sparse import SparseMLAConfig
from kvrelay.engine.layers.factory import LayerFactory
from kvrelay.engine.layers.kv_bounds import rope_growth
from kvrelay.engine.layers.mla import MLABackend
from kvrelay.engine.layers.sparse_mla import LayerNorm, SparseMLABackend
from kvrelay.engine.quantization import FP8, FP8_MAX, MIN_AMAX, Matrix, values_of
from kvrelay.engine.weights.loader import ShardSpec

_KEY_EPS = 1e-6


class Indexer:
    """Every rank holds the whole indexer. Its `key_projection` is left to be fused into MLA's down projection."""

    def __init__(self, factory: LayerFactory, config: SparseMLAConfig, name: str, backend: MLABackend) -> None:
        assert isinstance(backend, SparseMLABackend) and config.q_lora_rank
        weights, heads, dim = factory.weights, config.index_n_heads, config.index_head_dim
        queries = ShardSpec(f"{name}.wq_b.weight", (heads * dim, config.q_lora_rank))
        self.key_projection = ShardSpec(f"{name}.wk.weight", (dim, config.hidden_size))
        self.takes_fp8 = weights.takes_fp8(weights.scheme_of(queries))  # of the query latents
        self._backend, self._queries = backend, factory.ops.linear(weights.load_projection([queries]))
        self._head_weights = weights.load(f"{name}.weights_proj.weight", (heads, config.hidden_size))
        self._key_norm = _load_key_norm(factory, config, f"{name}.k_norm")

    def store(self, keys: Tensor, positions: Tensor, cache: Tensor) -> None:
        self._backend.store_index_keys(keys, self._key_norm, positions, cache)

    def select(self, x: Matrix, query_latents: Matrix, positions: Tensor, cache: Tensor) -> None:
        """Selects the tokens that attention reads from now on. `x`, the layer's input, must not be in FP8."""
        if self._backend.needs_selection:
            queries = self._queries(query_latents).unflatten(1, (len(self._head_weights), -1))
            self._backend.select(queries, functional.linear(values_of(x), self._head_weights), positions, cache)


def _load_key_norm(factory: LayerFactory, config: SparseMLAConfig, name: str) -> LayerNorm:
    """For an FP8 cache, the norm is scaled so that the largest possible key just fits. That changes no selection."""
    weights, dim = replace(factory.weights, dtype=torch.float32), config.index_head_dim
    weight, bias = (weights.load(f"{name}.{part}", (dim,)) for part in ("weight", "bias"))
    if factory.sizes.precision.kv_dtype != FP8:
        return LayerNorm(weight, bias, _KEY_EPS)

    def scaled(weight: Tensor, bias: Tensor) -> Tensor:
        """By a power of two, found in float64, so that all devices find the same."""
        bound = (weight.double().abs() * math.sqrt(dim) + bias.abs()).max() * rope_growth(config.rope)
        return torch.stack([weight, bias]) * (FP8_MAX / bound.clamp(min=MIN_AMAX)).log2().floor().exp2().float()

    weight, bias = weights.derived(scaled, weight, bias)
    return LayerNorm(weight, bias, _KEY_EPS)
