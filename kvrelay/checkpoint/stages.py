"""Pipeline stages: the layers of a model that each has, and its part of each cache store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kvrelay.checkpoint.config import CacheShape, ModelConfig
from kvrelay.checkpoint.draft_heads import DraftHeadConfig
from kvrelay.checkpoint.families.deepseek_sparse import SparseMLAConfig
from kvrelay.checkpoint.families.gemma4 import Gemma4Config
from kvrelay.checkpoint.hf_config import TransformersBackendConfig
from kvrelay.protocol.errors import StartupError


@dataclass(frozen=True, slots=True)
class Stage:
    """Consecutive layers of a model. The last stage also has the LM head, and any draft model or draft head."""

    layers: range
    model_layers: int
    has_embedding: bool = True
    tapped_layers: tuple[int, ...] = ()  # of any stage, whose inputs a draft head reads

    @classmethod
    def of(cls, config: ModelConfig, index: int = 0, count: int = 1, draft: ModelConfig | None = None) -> Self:
        layers, head = split_layers(config, count)[index], draft if isinstance(draft, DraftHeadConfig) else None
        is_shared = config.tie_word_embeddings or bool(head and not head.has_embedding)
        return cls(
            layers=layers,
            model_layers=config.num_hidden_layers,
            has_embedding=index == 0 or (index == count - 1 and is_shared),
            tapped_layers=head.target_layers if head else (),
        )

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.model_layers

    def part(self, shape: CacheShape) -> CacheShape:
        """This stage's layers of a cache store, which may be none."""
        if self.is_first and self.is_last:
            return shape
        # A layer with several caches has a number in each, and they are a multiple of the model's layers apart.
        own = tuple(layer for layer in shape.layers if layer % self.model_layers in self.layers)
        return shape._replace(layers=own, whole_layers=shape.layers)

    def parameter_share(self, config: ModelConfig) -> float:
        """The share of `config.layer_parameters` that is in this stage, if layers differ only by their experts."""
        share = len(self.layers) / self.model_layers
        if not (experts := config.experts) or not experts.layers:
            return share
        of_experts = sum(map(config.has_experts, config.saved_range(self.layers))) / len(experts.layers)
        return share + (of_experts - share) * experts.parameters(config.hidden_size) / config.layer_parameters


def split_layers(config: ModelConfig, stages: int) -> list[range]:
    """Divides the layers as evenly as the family allows. The last stages get fewer, as the very last has the head."""
    total, (allowed, reason) = config.num_hidden_layers, _allowed_starts(config)
    if stages > len(allowed):
        raise StartupError(f"--pp {stages} does not work with {config.model_type}: {reason}")
    starts = [0]
    for left in reversed(range(1, stages)):  # stages yet to begin
        even = starts[-1] + -(-(total - starts[-1]) // (left + 1))
        candidates = (start for start in allowed[: len(allowed) - left + 1] if start > starts[-1])
        starts.append(min((abs(start - even), start) for start in candidates)[1])
    return [*map(range, starts, [*starts[1:], total])]


def _allowed_starts(config: ModelConfig) -> tuple[Sequence[int], str]:
    """The layers that need only the residual from those before them, and why there are no more."""
    if isinstance(config, TransformersBackendConfig):
        return [0], "the Transformers backend runs a model whole; use --tp"
    if isinstance(config, Gemma4Config) and (config.num_kv_shared_layers or config.hidden_size_per_layer_input):
        return [0], "its layers have embeddings of their own, or read the KV of earlier ones; use --tp"
    if isinstance(config, SparseMLAConfig):
        return config.indexer_layers, f"a stage must begin with an indexer, and it has {len(config.indexer_layers)}"
    return range(config.num_hidden_layers), f"it has only {config.num_hidden_layers} layers"
