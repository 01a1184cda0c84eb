"""DeepSeek-V2 and V3: latent attention, a few dense layers, and then mixtures of experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.checkpoint.families.deepseek import LatentConfig
from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.blocks import normed_mlp
from kvrelay.engine.layers.decoder import Decoder, Layer
from kvrelay.engine.layers.fp8 import Matrix
from kvrelay.engine.layers.latent import GatheredLatents, LatentAttention, LatentShape
from kvrelay.engine.layers.ops import Norm
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.layers.rows import Projection
from kvrelay.engine.weights import Read
from kvrelay.protocol.errors import StartupError

_LATENT_EPS = 1e-6  # whatever `rms_norm_eps` is


def build(parts: Parts) -> Decoder:
    assert isinstance(parts.config, LatentConfig)
    parts.weights.places.unused.append(rf"layers\.{parts.config.num_hidden_layers}\..*")  # it predicts further tokens
    return Decoder(parts, [_layer(parts, parts.config, number) for number in range(parts.config.num_hidden_layers)])


def _layer(parts: Parts, config: LatentConfig, number: int) -> Layer:
    name = f"model.layers.{number}"
    norm, mixer = parts.norm(f"{name}.input_layernorm"), _Mixer(parts, config, f"{name}.self_attn")
    return Layer(norm, mixer, *normed_mlp(parts, name, number))


class _Mixer:
    """Ranks share out the heads, and each works out the whole latent."""

    def __init__(self, parts: Parts, config: LatentConfig, name: str) -> None:
        weights, ops, heads = parts.weights, parts.ops, config.num_attention_heads
        rank, query_rank, queries = config.kv_lora_rank, config.q_lora_rank, parts.split(heads * config.head_dim)
        self._ops, self._latent_size = ops, config.latent_size
        self._attention = parts.planner(LatentAttention, partial(_attention, parts, config))
        self._down = ops.adding(_down(parts, config, name))  # for its parts, as it has few outputs
        self._norm = Norm(weights.take(f"{name}.kv_a_layernorm.weight", (rank,)), _LATENT_EPS)
        self._query_up = None
        if query_rank:
            norm = Norm(weights.take(f"{name}.q_a_layernorm.weight", (query_rank,)), _LATENT_EPS, weights.fp8)
            up = Read(f"{name}.q_b_proj.weight", (queries[0], query_rank), (queries[1],))
            self._query_up = norm, ops.linear(weights.projection([up]))
        # Never in FP8: it is used both ways round, and a scale for each row suits only one.
        size, ours = parts.split(heads * (config.qk_nope_head_dim + config.v_head_dim))
        expansion = weights.take(f"{name}.kv_b_proj.weight", (size, rank), ours)
        self._expansion = expansion.view(self._attention.shape.heads, -1, rank)
        self.output = parts.adding(f"{name}.o_proj", config.attention_bias, parts.split(heads * config.v_head_dim))

    def mix(self, x: Matrix, batch: Batch, cache: Tensor, stored: Callable[[], None]) -> Tensor:
        queries, latents = self._down(x, None).tensor_split([-self._latent_size], dim=2)
        if self._query_up:
            norm, up = self._query_up
            queries = up(self._ops.add_rms_norm(queries[:0], queries.sum(0), norm))[None]
        queries = self._attention.store(queries, latents, self._norm, batch.positions, cache[0])
        stored()
        return self._attention.attend(queries, self._expansion, cache[0]).flatten(1)


def _down(parts: Parts, config: LatentConfig, name: str) -> Projection:
    """It gives the queries, or their latent, and after that the latent of keys and values."""
    weights, query_rank, size = parts.weights, config.q_lora_rank, config.latent_size
    queries = parts.split(config.num_attention_heads * config.head_dim)
    first = ("q_a_proj", query_rank, range(query_rank)) if query_rank else ("q_proj", *queries)
    both = first, ("kv_a_proj_with_mqa", size, range(size))
    matrices = [Read(f"{name}.{part}.weight", (n, config.hidden_size), (ours,)) for part, n, ours in both]
    if not config.attention_bias:
        return weights.projection(matrices)
    none = torch.zeros(len(first[2]), dtype=weights.dtype, device=weights.device)
    bias = Read(f"{name}.q_a_proj.bias", (query_rank,)) if query_rank else none
    return weights.projection(matrices, [bias, Read(f"{name}.kv_a_proj_with_mqa.bias", (size,))])


def _attention(parts: Parts, config: LatentConfig) -> LatentAttention:
    shape = LatentShape(
        heads=config.sharded(parts.ranks.shard).num_attention_heads,
        rank=config.kv_lora_rank,
        plain=config.qk_nope_head_dim,
        rotated=config.qk_rope_head_dim,
        value=config.v_head_dim,
        interleaved=config.rope_interleave,
        scale=config.score_scale,
        place=parts.sizes.place(config.caches["full"]),
    )
    rotations = parts.rotations(config.rope, shape.rotated)
    if not parts.has_kernels:
        return GatheredLatents(shape, rotations)
    if parts.weights.fp8 and (config.q_lora_rank or 0) % 16:
        raise StartupError(f"--quantization fp8 needs a q_lora_rank that is a multiple of 16, not {config.q_lora_rank}")
    from kvrelay.engine.kernels.latent_attention import PagedLatents  # Triton is slow to import

    return PagedLatents(shape, rotations, parts.sizes)
