"""The interface between the scheduler and the engine: what a step computes, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvrelay.kvcache.state_allocations import StateSpan
from kvrelay.protocol.pages import Pages
from kvrelay.protocol.sampling_params import (
    AuxOutputs,
    LogitsProcessorParams,
    MediaPiece,
    OutputOptions,
    SamplingParams,
)

# Offsets in a reference to a token that is still being sampled (see `Span`), further apart than a step has spans.
DEFERRED_BASE, DRAFT_BASE, VERIFIED_BASE = 2**13, 2 * 2**13, 3 * 2**13
ACCEPTED_BASE = 4 * 2**13  # this far after a sequence's newest token, the device has how many draft tokens preceded it
STEPS_PER_STAGE = 2  # in flight: one runs and one is queued behind it, so that the device never waits for the host
NO_TOKEN = -1  # what is sampled from logits that are not finite
NON_FINITE = "the model's output is not finite; its weights, its KV or its number type may be at fault"


@dataclass(slots=True)
class OutputRows:
    """The rows of a span that yield prompt logprobs or hidden states, counted from the span's first."""

    outputs: OutputOptions
    first_scored: int
    targets: list[int]  # the tokens that follow the scored rows
    first_state: int  # the span's length, if none is read


@dataclass(slots=True)
class MediaSlice:
    """Rows of an encoded piece of media, which stand in for some of a span's tokens."""

    row: int  # of the span
    blocks: tuple[int, ...]  # of the engine's encoder cache, which have the piece's features
    first: int  # of the piece's tokens
    count: int
    piece: MediaPiece  # without its data, unless it is still to be encoded into those blocks


class Unverified(NamedTuple):
    """A sequence's draft tokens in the step before. Its spans are to be moved by as many as that step accepts."""

    pending: int  # where the device will have the sequence's newest token
    tokens: int


@dataclass(slots=True)
class Span:
    """The consecutive tokens of one sequence that a step computes: a prefill chunk, a decode or a draft token.

    A token that is still being sampled stands as `~i`, and the device fills it in, so the host can plan one step
    ahead. `i` is the index of its span in the step before; or for a deferred sample, `DEFERRED_BASE` plus its slot; or
    after draft tokens, `VERIFIED_BASE` plus that index; or for a proposer's draft token, `DRAFT_BASE` plus the index of
    its own span.
    """

    tokens: list[int]
    start: int  # the position of tokens[0]
    pages: Pages
    sampling: SamplingParams
    logits_row: int | None = None  # where the last token's logits are saved for a `DeferredSample`
    output_rows: OutputRows | None = None
    embeds: bytes = b""  # float32 rows, in place of the first tokens'
    media: tuple[MediaSlice, ...] = ()
    rope_shift: int = 0  # under M-RoPE, how far the images that have ended before `start` set positions back
    # A table for each group of sliding windows, as long as `pages`. Only the pages that it reads or writes are valid.
    window_pages: tuple[Pages, ...] = ()
    states: StateSpan | None = None  # if the model has recurrent layers
    adapter: str = ""  # the digest of its LoRA adapter
    # The rest is set only on a node that speculates.
    draft_round: int = 0  # which of its sequence's draft tokens it is, from 1. Those follow their sequence's span.
    slot: int = 0  # of its sequence
    next_token: int | None = None  # that follows a chunk within a prompt
    unverified: Unverified | None = None
    is_accepted: bool | None = None  # a draft token's outcome, if a benchmark imposes that

    @property
    def is_proposed(self) -> bool:
        """Whether it is a draft token that the proposer fills in on the device."""
        return self.draft_round > 0 and self.tokens[0] < 0

    def moved(self, accepted: int) -> "Span":
        """The span once it is known how many of the `unverified` draft tokens have been accepted."""
        return replace(
            self, start=self.start + accepted, states=self.states and self.states.moved(accepted), unverified=None
        )


StepPlan = list[Span]


def settled(plan: StepPlan, accepted_at: Callable[[int], int]) -> StepPlan:
    """The plan at its final positions, given the number of accepted draft tokens for each `Unverified.pending`."""
    return [span.moved(accepted_at(span.unverified.pending)) if span.unverified else span for span in plan]


def is_proposed_ahead(plan: StepPlan) -> bool:
    """Whether a proposer fills in this plan's draft tokens in a launch of its own, for deferred sampling to see."""
    return any(span.is_proposed and span.logits_row is not None for span in plan)


@dataclass(slots=True)
class TokenHistory:
    """The tokens that a slot's logits processor has not seen yet. With `logits_params`, the slot starts afresh."""

    tokens: list[int]
    output_start: int
    logits_params: LogitsProcessorParams | None


class DeferredDraft(NamedTuple):
    """A draft token, and what is needed to sample the token after it."""

    token: int
    logits_row: int
    mask: bytes | None
    is_accepted: bool | None  # as in `Span`


@dataclass(slots=True)
class DeferredSample:
    """Sampling from saved logits: one token for each of `samplings`, and then one after each of `drafts`."""

    slot: int
    logits_row: int
    position: int
    samplings: list[SamplingParams]
    history: TokenHistory | None  # if it has penalties or another logits processor
    mask: bytes | None
    outputs: OutputOptions | None  # if logprobs are wanted
    drafts: tuple[DeferredDraft, ...] = ()


@dataclass(slots=True)
class InterStepOps:
    """Device work between two steps: deferred sampling and page copies for forks, or else a proposal."""

    samples: list[DeferredSample]
    copies: list[tuple[int, int, int]]  # (cache group, source page, destination page)
    proposal: StepPlan = field(default_factory=list)  # the next step, if it `is_proposed_ahead`


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # one for each span, or for each token of each deferred sample
    aux_outputs: dict[int, AuxOutputs] = field(default_factory=dict)  # by index in `tokens`
    errors: dict[int, str] = field(default_factory=dict)
    draft_tokens: list[int] = field(default_factory=list)  # by span: its token, if the proposer has filled that in
    interval: float | None = None  # seconds from the previous step's end to this one's, by CUDA events; None on a CPU
