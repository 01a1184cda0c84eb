"""What all families share: an embedding, layers that each mix tokens and then transform them, and a head."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from kvrelay.engine.batch import Batch
from kvrelay.engine.layers.fp8 import Matrix, values_of
from kvrelay.engine.layers.ops import Adding, Norm
from kvrelay.engine.layers.parts import Parts
from kvrelay.engine.layers.rows import Projection
from kvrelay.engine.layers.tying import check_tied_head
from kvrelay.engine.weights import Read


class Mixer(Protocol):
    """The block of a layer that mixes tokens and owns a cache: attention, MLA or Mamba-2."""

    output: Adding

    def mix(self, x: Matrix, batch: Batch, cache: Tensor, on_stored: Callable[[], None]) -> Tensor:
        """Returns the input of the `output` projection. Calls `on_stored` as soon as the cache has been written."""
        ...


class Layer(NamedTuple):
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Adding


class Decoder:
    """A pre-norm decoder: embedding, layers, final norm, and an LM head or a classification head."""

    def __init__(self, factory: Parts, layers: list[Layer], norm: Norm | None = None) -> None:
        config, weights, tp_group = factory.config, factory.weights, factory.ranks
        self.config, self.ops, self.ranks, self.layers = config, factory.ops, tp_group, layers
        self.planners, self.can_be_captured = list(factory.planners.values()), tp_group.can_be_captured
        shape, local_vocab = (config.vocab_size, config.hidden_size), tp_group.shard.part(config.vocab_size)
        self.embedding = weights.take("model.embed_tokens.weight", shape, local_vocab)
        self.norm = (norm or factory.norm("model.norm"))._replace(before_fp8=False)
        if config.tie_word_embeddings:
            weights.places.unused.append(r"lm_head\.weight")
            check_tied_head(factory.saved, weights.source, weights.places.shapes)
        if config.head == "tokens":
            head_specs = [Read("lm_head.weight", shape, (local_vocab,))]
            head = weights.tied(self.embedding) if config.tie_word_embeddings else weights.stacked(head_specs)
            self.head = factory.ops.linear(Projection(head))
        elif config.head == "classes":
            self.classes = weights.take("score.weight", (len(config.labels), config.hidden_size))

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.ranks.embed(tokens, self.embedding, self.config.vocab_size)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        embedded = batch.with_embeds(self.look_up(tokens))
        factor = self.config.embedding_multiplier / self.config.residual_multiplier  # see `LayerFactory.norm`
        return embedded if factor == 1 else embedded.mul_(factor)

    def states(self, tokens: Tensor, batch: Batch, caches: list[Tensor], on_stored: Callable[[int], None]) -> Tensor:
        residual, add_norm = self.embed(tokens, batch), self.ops.add_rms_norm
        x = residual[None][:0]  # the previous block's partial sums, which the next norm adds to the residual
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            x = layer.mixer.mix(add_norm(x, residual, layer.mixer_norm), batch, cache, partial(on_stored, number))
            if layer is self.layers[-1] and batch.last_rows is not None and not batch.all_rows:
                # The last layer's KV is stored, so only the rows that are sampled from need to go on.
                x, residual = x.index_select(0, batch.last_rows), residual.index_select(0, batch.last_rows)
                for planner in self.planners:
                    planner.narrow()
            x = layer.mlp(add_norm(layer.mixer.output(x, residual), residual, layer.mlp_norm), residual)
        return values_of(add_norm(x, residual, self.norm))

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.head(hidden_states)
        if self.config.logits_scaling != 1:
            logits.div_(self.config.logits_scaling)
        if cap := self.config.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return self.ranks.gather_logits(logits, self.config.vocab_size)
