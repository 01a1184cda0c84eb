"""A node's scheduling limits, and the validation of a sequence against them."""

from dataclasses import dataclass, replace
from typing import Protocol

from kvrelay.checkpoint.layer_configs import MediaEncoderConfig
from kvrelay.protocol.commands import Adjustments
from kvrelay.protocol.desired_state import NodeState, WeightsVersion
from kvrelay.protocol.errors import CommandError
from kvrelay.protocol.sampling_params import SequenceOptions


@dataclass(frozen=True, slots=True)
class SpecConfig:
    """The settings of speculative decoding."""

    tokens: int  # draft tokens for one sequence in one step
    batch: int  # with more decoding sequences than this, a step has no time to spare for drafts
    uses_draft_model: bool  # or else n-gram lookup


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    vocab_size: int
    max_tokens: int  # of one sequence, prompt and output together
    step_tokens: int  # the token budget of a step, and so the chunk size of chunked prefill
    reserved_tokens: int  # room to grow, taken with each reservation
    hidden_size: int = 1
    head: str = "tokens"  # as in `ModelConfig`
    processors: tuple[str, ...] = ()  # the logit processors that are installed
    spec_config: SpecConfig | None = None
    media_encoder: MediaEncoderConfig | None = None

    @property
    def mask_bytes(self) -> int:
        return -(-self.vocab_size // 32) * 4

    def adjusted(self, flags: Adjustments, first: "SchedulerLimits") -> "SchedulerLimits":
        """These limits with changed flags.

        None may exceed the `first` limits, for which the engine's buffers were made.
        """
        most = first.spec_config or SpecConfig(0, 0, False)
        bounds = {"step_tokens": first.step_tokens, "draft_tokens": most.tokens, "draft_batch": most.batch}
        for name, bound in bounds.items():
            if (getattr(flags, name) or 0) > bound:
                raise CommandError(f"`{name}` can be at most what the node was started with, which is {bound}")
        spec_config = self.spec_config and replace(
            self.spec_config,
            tokens=flags.draft_tokens or self.spec_config.tokens,
            batch=self.spec_config.batch if flags.draft_batch is None else flags.draft_batch,
        )
        reserved = self.reserved_tokens if flags.reserved_decode_tokens is None else flags.reserved_decode_tokens
        return replace(
            self, step_tokens=flags.step_tokens or self.step_tokens, reserved_tokens=reserved, spec_config=spec_config
        )

    def embedded_tokens(self, options: SequenceOptions | None) -> int:
        return len(options.embeds) // (4 * self.hidden_size) if options else 0

    def rejection_reason(self, tokens: list[int], new_tokens: int, options: SequenceOptions | None) -> str | None:
        """Why a sequence could never run here, or None. An id beyond the vocabulary would crash the device for all."""
        if len(tokens) + new_tokens > self.max_tokens:
            return f"{len(tokens)} + {new_tokens} tokens exceed the node's limit of {self.max_tokens}"
        if new_tokens and self.head != "tokens":
            return "this model does not generate"
        highest = max(tokens[self.embedded_tokens(options) :] if options else tokens, default=0)
        if options:
            named = (
                *(options.logits_params.bias if options.logits_params else ()),
                *(options.outputs.ids if options.outputs else ()),
            )
            highest = max([highest, *named])
        if highest >= self.vocab_size:
            return f"token id {highest} is outside the vocabulary of {self.vocab_size}"
        return self._invalid_options(options, tokens) if options else None

    def _invalid_options(self, options: SequenceOptions, tokens: list[int]) -> str | None:
        embedded, wanted = self.embedded_tokens(options), options.outputs
        if options.output_start > len(tokens):
            return "the output starts after the end of the tokens"
        if len(options.embeds) % (4 * self.hidden_size) or embedded > options.output_start:
            return f"`input_embeds` must have a row of {self.hidden_size} values for each token"
        if embedded and (min(tokens[:embedded]) < self.vocab_size or (wanted and wanted.prompt_from)):
            return "`input_embeds` cannot be scored, or be cached as tokens"
        encoder = None if embedded else self.media_encoder
        if options.media and not (encoder and encoder.accepts(options.media, options.output_start)):
            return "the media do not fit the prompt or this node's model"
        if wanted and wanted.prompt_from and self.head != "tokens":
            return "this model does not score tokens"
        if wanted and wanted.states == "classified" and self.head != "classes":
            return "this model has no classification head"
        if wanted and wanted.top > self.vocab_size:
            return f"the vocabulary has fewer tokens than the {wanted.top} likeliest that are asked for"
        if (
            options.logits_params
            and (name := options.logits_params.processor) is not None
            and name not in self.processors
        ):
            return f"`custom_logit_processor` is the name of a plug-in, one of {', '.join(self.processors)}"
        return None


class AdmissionState(Protocol):
    """What a role must know of its node's state to admit work. `NodeReconciler` provides it."""

    weights: WeightsVersion | None
    interrupted: set[str]  # the routers that have been given sequences back during a pause

    @property
    def is_frozen(self) -> bool: ...
    @property
    def digest(self) -> str | None: ...

    def rejection_reason(self, has_the_weights: bool, despite: NodeState | None = None) -> str | None: ...
    def has_adapter_for(self, options: SequenceOptions | None) -> bool: ...
