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

_LARGEST_FP8_KEY_BIAS = 16  # above it, FP8 has steps of 2 or more, which is about all that a token adds to its key


class SelfAttention:
    def __init__(
        self, parts: Parts, name: str, kind: Kind, rope: Rope, qkv_bias: bool, head_norm: HeadNorm | None = None
    ) -> None:
        config, dim = parts.config, parts.config.head_dim
        if config.num_attention_heads % config.num_key_value_heads:
            heads = f"{config.num_key_value_heads} does not divide {config.num_attention_heads}"
            raise StartupError(f"`num_key_value_heads` must divide `num_attention_heads`, and {heads}")
        kv_heads = parts.ranks.shard.kv_heads(config.num_key_value_heads)
        queries = parts.split(config.num_attention_heads * dim)
        keys = config.num_key_value_heads * dim, range(kv_heads.start * dim, kv_heads.stop * dim)
        self._ops, self._head_dim, self._head_norm = parts.ops, dim, head_norm
        self._qkv = parts.linear(name, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        if qkv_bias and not head_norm and parts.sizes.precision.kv_dtype == FP8:
            _check_key_bias(parts, f"{name}.k_proj.bias", keys)
        self._attention, self.rotations = parts.attention(kind), parts.rotations(rope, dim)
        self.output = parts.adding(f"{name}.o_proj", config.attention_bias, queries)

    def mix(self, x: Matrix, batch: Batch, cache: Tensor, stored: Callable[[], None]) -> Tensor:
        qkv = self._qkv(x).unflatten(1, (-1, self._head_dim))
        self._ops.rope_and_store(qkv, self.rotations, batch.positions, cache, self._attention.kv_rows, self._head_norm)
        stored()
        return self._attention.attend(qkv, cache).flatten(1)


def _check_key_bias(parts: Parts, name: str, keys: Split) -> None:
    """Qwen2's keys have such a bias, and keep it when the model is converted to another family."""
    size, ours = keys
    bias, _ = parts.weights.source.read(name, (size,), (slice(ours.start, ours.stop),))
    if (largest := float(bias.abs().max())) > _LARGEST_FP8_KEY_BIAS:
        raise StartupError(f"--kv-dtype fp8 would drown this model's keys in their bias: {name} reaches {largest:.0f}")


def normed_mlp(parts: Parts, layer: str, number: int, names: Names = USUAL) -> tuple[Norm, Adding]:
    """With experts, if that layer has them. Their router takes its input unrounded."""
    norm = parts.norm(f"{layer}.post_attention_layernorm")
    if parts.config.has_experts(number):
        return norm._replace(before_fp8=False), sparse_mlp(parts, layer, number, names)
    return norm, dense_mlp(parts, f"{layer}.mlp", parts.config.intermediate_size)


def dense_mlp(parts: Parts, name: str, width: int) -> Adding:
    inner, bias = parts.split(width), parts.config.mlp_bias
    gated = parts.gated(name, bias, gate_proj=inner, up_proj=inner)
    down = parts.adding(f"{name}.down_proj", bias, inner)
    return lambda x, residual: down(gated(x), residual)
