"""The Llama family: Llama, SmolLM2, Mistral, Qwen2 (biases on Q, K and V) and Qwen3 (normalised heads)."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.ops import Linear, Ops
from kvrelay.engine.layers.rope import HeadNorm, rotation_table
from kvrelay.engine.weights import Weights


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, max_positions: int) -> None:
        self.config, self.ops = config, ops
        shape = config.vocab_size, config.hidden_size
        self.embedding = weights.take("model.embed_tokens.weight", *shape)
        self.layers = [Layer(config, weights, ops, f"model.layers.{n}") for n in range(config.num_hidden_layers)]
        self.norm = weights.take("model.norm.weight", config.hidden_size)
        head = self.embedding if config.tie_word_embeddings else weights.take("lm_head.weight", *shape)
        self.head = ops.linear(head, None)
        self.rotations = rotation_table(config.rope, config.head_dim, max_positions).to(self.embedding.device)

    def logits(self, tokens: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        """[spans, vocabulary], for each span's last token. Every token's KV is stored on the way."""
        residual = functional.embedding(tokens, self.embedding)
        x = torch.zeros_like(residual)  # what the last block adds to the residual; the next norm does the adding
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.attend(x, residual, batch, self.rotations, cache)
            if layer is self.layers[-1] and batch.last_rows is not None:  # nothing reads the other rows any more
                x, residual = x.index_select(0, batch.last_rows), residual.index_select(0, batch.last_rows)
            x = layer.feed_forward(layer.output(x), residual)
        return self.head(self.ops.add_rms_norm(x, residual, self.norm, self.config.rms_norm_eps))


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, name: str) -> None:
        self.ops, self.eps, self.head_dim = ops, config.rms_norm_eps, config.head_dim
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim

        def fused(block: str, inputs: int, bias: bool, **outputs: int) -> Linear:
            """One product for several projections of the same input."""
            parts = {f"{name}.{block}.{part}": size for part, size in outputs.items()}
            weight = torch.cat([weights.take(f"{part}.weight", size, inputs) for part, size in parts.items()])
            biases = torch.cat([weights.take(f"{part}.bias", size) for part, size in parts.items()]) if bias else None
            return ops.linear(weight, biases)

        qkv_bias = config.attention_bias or config.model_type == "qwen2"
        self.attention_norm = weights.take(f"{name}.input_layernorm.weight", hidden)
        self.qkv = fused("self_attn", hidden, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        self.output = fused("self_attn", queries, config.attention_bias, o_proj=hidden)
        self.mlp_norm = weights.take(f"{name}.post_attention_layernorm.weight", hidden)
        self.gate_and_up = fused("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = fused("mlp", inner, config.mlp_bias, down_proj=hidden)
        self.head_norm = None
        if config.model_type == "qwen3":
            query, key = (weights.take(f"{name}.self_attn.{x}_norm.weight", config.head_dim) for x in "qk")
            self.head_norm = HeadNorm(query, key, self.eps)

    def attend(self, x: Tensor, residual: Tensor, batch: Batch, rotations: Tensor, cache: Tensor) -> Tensor:
        x = self.ops.add_rms_norm(x, residual, self.attention_norm, self.eps)
        qkv = self.qkv(x).view(len(x), -1, self.head_dim)
        self.ops.rope_and_store(qkv, rotations, batch.positions, cache, batch.kv_rows, self.head_norm)
        return batch.attend(qkv, cache).flatten(1)

    def feed_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        x = self.ops.add_rms_norm(x, residual, self.mlp_norm, self.eps)
        return self.down(self.ops.silu_mul(self.gate_and_up(x)))
