"""The two halves of a plain layer."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.checkpoint.config import Kind
from kvrelay.checkpoint.rope import Rope
from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.experts import USUAL, Names, sparse_mlp
from kvrelay.engine.layers.fp8 import FP8, Matrix
from kvrelay.engine.layers.ops import Adding, Norm
from kvrelay.engine.layers.parts import Parts, Split
from kvrelay.engine.layers.rope import HeadNorm
from kvrelay.protocol.errors import StartupError

_MAX_FP8_KEY_BIAS = 16  # above this, FP8 has steps of 2 or more, about all that a token adds to its key


class SelfAttention:
    """Multi-head or grouped-query attention, with a fused QKV projection, optional QK norm, and RoPE."""

    def __init__(
        self, factory: Parts, name: str, kind: Kind, rope: Rope, qkv_bias: bool, qk_norm: HeadNorm | None = None
    ) -> None:
        config, dim = factory.config, factory.config.head_dim
        if config.num_attention_heads % config.num_key_value_heads:
            heads = f"{config.num_key_value_heads} does not divide {config.num_attention_heads}"
            raise StartupError(f"`num_key_value_heads` must divide `num_attention_heads`, and {heads}")
        kv_heads = factory.ranks.shard.kv_heads(config.num_key_value_heads)
        queries = factory.split(config.num_attention_heads * dim)
        keys = config.num_key_value_heads * dim, range(kv_heads.start * dim, kv_heads.stop * dim)
        self._ops, self._head_dim, self._qk_norm = factory.ops, dim, qk_norm
        self._qkv = factory.linear(name, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        if qkv_bias and not qk_norm and factory.sizes.precision.kv_dtype == FP8:
            _check_key_bias(factory, f"{name}.k_proj.bias", keys)
        self._attention, self.rotations = factory.attention(kind), factory.rotations(rope, dim)
        self.output = factory.adding(f"{name}.o_proj", config.attention_bias, queries)

    def mix(self, x: Matrix, batch: Batch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        qkv = self._qkv(x).unflatten(1, (-1, self._head_dim))
        self._ops.rope_and_store(qkv, self.rotations, batch.positions, cache, self._attention.kv_rows, self._qk_norm)
        on_stored()
        return self._attention.attend(qkv, cache).flatten(1)


def _check_key_bias(factory: Parts, name: str, keys: Split) -> None:
    """Refuses an FP8 KV cache if the key bias is large. Qwen2's is, also when converted to another family."""
    size, local = keys
    bias, _ = factory.weights.source.read(name, (size,), (slice(local.start, local.stop),))
    if (largest := float(bias.abs().max())) > _MAX_FP8_KEY_BIAS:
        raise StartupError(f"--kv-dtype fp8 would drown this model's keys in their bias: {name} reaches {largest:.0f}")


def normed_mlp(factory: Parts, layer: str, number: int, names: Names = USUAL) -> tuple[Norm, Adding]:
    """The post-attention norm and the MLP, or the MoE block if this layer has one. MoE routing takes no FP8 input."""
    norm = factory.norm(f"{layer}.post_attention_layernorm")
    if factory.config.has_experts(number):
        return norm._replace(before_fp8=False), sparse_mlp(factory, layer, number, names)
    return norm, dense_mlp(factory, f"{layer}.mlp", factory.config.intermediate_size)


def dense_mlp(factory: Parts, name: str, width: int) -> Adding:
    """A gated MLP (SwiGLU or GeGLU): column-parallel gate and up projections, then a row-parallel down projection."""
    inner, bias = factory.split(width), factory.config.mlp_bias
    gate_up = factory.gated(name, bias, gate_proj=inner, up_proj=inner)
    down = factory.adding(f"{name}.down_proj", bias, inner)
    return lambda x, residual: down(gate_up(x), residual)
