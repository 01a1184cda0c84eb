"""The Llama family: Llama, SmolLM2, Mistral, Qwen2 (biases on Q, K and V) and Qwen3 (normalised heads)."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.fp8 import Matrix, stacked, values_of
from kvrelay.engine.layers.ops import Adding, Norm, Ops
from kvrelay.engine.layers.parallel import TensorGroup
from kvrelay.engine.layers.rope import HeadNorm, rotation_table
from kvrelay.engine.weights import Weights


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, ranks: TensorGroup, max_positions: int) -> None:
        self.config, self.ops, self.ranks = config, ops, ranks
        shape, ours = (config.vocab_size, config.hidden_size), ranks.shard.part(config.vocab_size)
        self.embedding = weights.take("model.embed_tokens.weight", shape, ours)
        self.layers = [Layer(config, weights, ops, ranks, f"model.layers.{n}") for n in range(config.num_hidden_layers)]
        self.norm = Norm(weights.take("model.norm.weight", (config.hidden_size,)), config.rms_norm_eps)
        if config.head == "tokens":
            head = self.embedding if config.tie_word_embeddings else weights.take("lm_head.weight", shape, ours)
            self.head = ops.linear(head, None)
        elif config.head == "classes":
            self.classes = weights.take("score.weight", (len(config.labels), config.hidden_size)).float()
        self.rotations = rotation_table(config.rope, config.head_dim, max_positions).to(self.embedding.device)

    def states(self, tokens: Tensor, batch: Batch, caches: list[Tensor], on_stored: Callable[[int], None]) -> Tensor:
        """Of each span's last token, or of all rows. `on_stored` hears how many layers have stored their KV."""
        residual = self.ranks.embed(tokens, self.embedding, self.config.vocab_size)
        if batch.embeds:
            residual.index_copy_(0, batch.embeds[0], batch.embeds[1].to(residual.dtype))
        x = residual[None][:0]  # the parts that the last block adds to the residual; the next norm does the adding
        for count, (layer, cache) in enumerate(zip(self.layers, caches, strict=True), 1):
            qkv = layer.project_and_store(x, residual, batch, self.rotations, cache)
            on_stored(count)
            x = batch.attend(qkv, cache).flatten(1)
            if count == len(self.layers) and batch.last_rows is not None and not batch.all_rows:
                x, residual = x.index_select(0, batch.last_rows), residual.index_select(0, batch.last_rows)
            x = layer.feed_forward(layer.output(x, residual), residual)
        return values_of(self.ops.add_rms_norm(x, residual, self.norm))

    def logits(self, states: Tensor) -> Tensor:
        return self.ranks.gather_logits(self.head(states), self.config.vocab_size)


Split = tuple[int, range]  # a dimension's size, and this rank's part of it


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, ranks: TensorGroup, name: str) -> None:
        self.ops, self.head_dim = ops, config.head_dim
        hidden, dim, shard = config.hidden_size, config.head_dim, ranks.shard
        kv_heads = shard.kv_heads(config.num_key_value_heads)
        queries = config.num_attention_heads * dim, shard.part(config.num_attention_heads * dim)
        keys = config.num_key_value_heads * dim, range(kv_heads.start * dim, kv_heads.stop * dim)
        inner = config.intermediate_size, shard.part(config.intermediate_size)

        def norm(part: str) -> Norm:
            return Norm(weights.take(f"{name}.{part}.weight", (hidden,)), config.rms_norm_eps, weights.fp8)

        def widening(block: str, bias: bool, **outputs: Split) -> tuple[Matrix, Tensor | None]:
            """One weight for several projections of the same input. Each rank computes its part of each."""
            parts = [(f"{name}.{block}.{part}", *split) for part, split in outputs.items()]
            weight = stacked([weights.matrix(f"{part}.weight", (size, hidden), ours) for part, size, ours in parts])
            biases = [weights.take(f"{part}.bias", (size,), ours) for part, size, ours in parts if bias]
            return weight, torch.cat(biases) if bias else None

        def narrowing(part: str, bias: bool, inputs: Split) -> Adding:
            """Each rank takes its part of the input, and the results are summed, so only one adds the bias."""
            weight = weights.matrix(f"{name}.{part}.weight", (hidden, inputs[0]), range(hidden), inputs[1])
            our_bias = weights.take(f"{name}.{part}.bias", (hidden,)) if bias and shard.rank == 0 else None
            return ranks.summed(ops.adding(weight, our_bias))

        qkv_bias = config.attention_bias or config.model_type == "qwen2"
        self.attention_norm = norm("input_layernorm")
        self.qkv = ops.linear(*widening("self_attn", qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys))
        self.output = narrowing("self_attn.o_proj", config.attention_bias, queries)
        self.mlp_norm = norm("post_attention_layernorm")
        self.gated = ops.gated(*widening("mlp", config.mlp_bias, gate_proj=inner, up_proj=inner))
        self.down = narrowing("mlp.down_proj", config.mlp_bias, inner)
        self.head_norm = None
        if config.model_type == "qwen3":
            query, key = (weights.take(f"{name}.self_attn.{x}_norm.weight", (dim,)) for x in "qk")
            self.head_norm = HeadNorm(query, key, config.rms_norm_eps)

    def project_and_store(self, x: Tensor, residual: Tensor, batch: Batch, rotations: Tensor, cache: Tensor) -> Tensor:
        qkv = self.qkv(self.ops.add_rms_norm(x, residual, self.attention_norm)).view(len(residual), -1, self.head_dim)
        self.ops.rope_and_store(qkv, rotations, batch.positions, cache, batch.kv_rows, self.head_norm)
        return qkv

    def feed_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.down(self.gated(self.ops.add_rms_norm(x, residual, self.mlp_norm)), residual)
