"""The interface between the scheduler and the engine: what a step computes, and what it returns."""

from dataclasses import dataclass, field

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
DEFERRED_BASE, DRAFT_BASE = 2**13, 2**14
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


@dataclass(slots=True)
class Span:
    """The consecutive tokens of one sequence that a step computes: a prefill chunk, a decode or a draft token.

    A token that is still being sampled stands as `~i`, and the device fills it in, so the host can plan one step
    ahead. `i` is the index of its span in the step before; or for a deferred sample, `DEFERRED_BASE` plus its slot; or
    for a proposer's draft token, `DRAFT_BASE` plus the index of its own span.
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
    # The rest is for the engine's `Proposer`, and is set only on a node that speculates.
    draft_round: int = 0  # if the proposer is to fill in its token: which of its sequence's draft tokens that is
    slot: int = 0  # of its sequence
    next_token: int | None = None  # that follows a chunk within a prompt
    block: int = 0  # of a draft token: the positions that a block head has room for, from the newest token's on


StepPlan = list[Span]


@dataclass(slots=True)
class TokenHistory:
    """The tokens that a slot's logits processor has not seen yet. With `logits_params`, the slot starts afresh."""

    tokens: list[int]
    output_start: int
    logits_params: LogitsProcessorParams | None


@dataclass(slots=True)
class DeferredSample:
    """Sampling from a row of saved logits: one token for each of `samplings`."""

    slot: int
    logits_row: int
    position: int
    samplings: list[SamplingParams]
    history: TokenHistory | None  # if it has penalties or another logits processor
    mask: bytes | None
    outputs: OutputOptions | None  # if logprobs are wanted


@dataclass(slots=True)
class InterStepOps:
    """Device work between two steps: deferred sampling, and page copies for forks."""

    samples: list[DeferredSample]
    copies: list[tuple[int, int, int]]  # (cache group, source page, destination page)


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # one for each span, or for each sampling of each deferred sample
    aux_outputs: dict[int, AuxOutputs] = field(default_factory=dict)  # by index in `tokens`
    errors: dict[int, str] = field(default_factory=dict)
    draft_tokens: list[int] = field(default_factory=list)  # by span: its token, if the proposer has filled that in
