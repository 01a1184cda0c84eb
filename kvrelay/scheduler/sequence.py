"""A sequence, which is one generation as a node sees it, and the limits by which a node admits or rejects it."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import msgspec

from kvrelay.checkpoint.media_encoders import ImageEncoderConfig, MediaEncoderConfig
from kvrelay.kvcache.pool import KvAllocation
from kvrelay.protocol.commands import Adjustments
from kvrelay.protocol.desired_state import NodeState, WeightsVersion
from kvrelay.protocol.errors import CommandError
from kvrelay.protocol.messages import FinishReason, Sibling
from kvrelay.protocol.pages import PageKeyChain, PageKeys, chain_of
from kvrelay.protocol.sampling_params import AuxOutputs, SamplingParams, SequenceOptions
from kvrelay.protocol.stats import SpecStats
from kvrelay.scheduler.draft_length import AcceptanceEstimate, DraftCosts, ProposerKind
from kvrelay.scheduler.step import NON_FINITE, OutputRows

_NEVER = 2**62


@dataclass(slots=True)
class Draft:
    """The draft tokens of one sequence in one step."""

    tokens: list[int]  # placeholders, until a result has a proposer's
    end: int  # the sequence's tokens before them
    index: int  # of the span before them, in their step
    imposed: int | None  # for benchmarks: how many are accepted
    masks: list[bytes] | None = None  # of a grammar: after each token, for as long as it allows them

    @property
    def is_known(self) -> bool:
        return self.tokens[0] >= 0

    def read(self, by_span: list[int]) -> None:
        self.tokens = by_span[self.index + 1 :][: len(self.tokens)]

    def outcome(self, number: int) -> bool | None:
        """Whether the token at this index is accepted, if that is imposed."""
        return None if self.imposed is None else number < self.imposed


@dataclass(eq=False, slots=True)
class Sequence:
    room: int
    client: str  # who gets its output: a router, or a decode node
    tokens: list[int]  # the prompt, then the accepted output
    sampling: SamplingParams
    age: int  # order of arrival
    priority: int = 0
    admitted: bool = False  # by another node, so it is older than its age here says
    options: SequenceOptions | None = None
    siblings: list[Sibling] = field(default_factory=list)  # until its first token
    request: int = 0  # the API call that it belongs to, by which a node is shared fairly
    is_for_peer: bool = False  # only its prompt is computed here, and handed off
    offered_tokens: int = 0  # its first, whose KV that peer has cached and can send
    prompt_length: int = field(init=False)
    max_kv_length: int = field(init=False)  # the last token is sampled but never computed
    cached_tokens: int = 0  # of the prompt, that nobody had to compute
    finish: FinishReason | None = None
    error: str | None = None  # that has ended it
    aux_outputs: AuxOutputs = field(default_factory=AuxOutputs)  # not sent yet
    forks: list["Sequence"] = field(default_factory=list)  # what its siblings have become, for the role to take

    mask: bytes | None = None  # of the tokens that its grammar allows next
    mask_asked_at: float = 0.0
    num_history_sent: int = 0  # tokens that the logits processor of its slot has seen

    drafts: list[Draft] = field(default_factory=list)  # not verified yet: of a step, and of the one queued behind it
    moved_by: int = 0  # positions, for its step in flight, since that was planned
    spec_stats: SpecStats | None = None  # not sent yet
    acceptance: AcceptanceEstimate | None = None  # once it has been given draft tokens

    is_looked_up: bool = False  # in storage
    is_fetching: bool = False  # from storage, so others may pass it in the queue
    shared_pages: int = 0  # of its first, that a lower tier is known to have
    # While it waits, `FairShare` sets these three.
    offset: float = 0.0  # the share of the node that its request has before it, if that sends it behind others
    preempt_above: float | None = None  # it may preempt the sequences whose offset is higher than this
    place: float = field(init=False)  # queue order: by arrival, and at the back once its request has had a turn
    # The scheduler sets these two as it joins the queue.
    setback: int = 0  # places that it gives up, so that shorter prompts can pass
    queued_at_step: int = 0

    allocation: KvAllocation | None = None
    reserved_at: float = 0.0
    reserved_length: int = 0  # its tokens at that time
    denied_at: int = -1  # the pool's version when it last had no room for it
    num_computed: int = 0  # tokens whose KV is in its pages
    num_scheduled: int = 0  # the same, once the steps in flight are over
    pending: int = 0  # where the device has the token that it last sampled; see `Span`
    pins: int = 0  # steps and transfers that may still touch its pages
    ended: bool = False
    _chain: PageKeyChain | None = None

    def __post_init__(self) -> None:
        self.request, self.place = self.request or self.room, self.age
        self.prompt_length = len(self.tokens)
        self.max_kv_length = self.prompt_length + max(1, self.sampling.max_new_tokens) - 1

    @property
    def is_prefilling(self) -> bool:
        """Whether it has more than one token left to schedule, so that its next span is a prefill chunk."""
        return self.num_scheduled < len(self.tokens) - 1

    @property
    def has_permanent_error(self) -> bool:
        """Whether a retry would fail in the same way. Output that is not finite may be one node's fault."""
        return self.error != NON_FINITE

    @property
    def lacks_mask(self) -> bool:
        """Whether the sequence has a grammar whose next mask, or those for its draft, have not been computed yet."""
        if not (self.options and self.options.grammar):
            return False
        return not self.mask or ((draft := self.draft) is not None and draft.masks is None)

    @property
    def draft(self) -> Draft | None:
        """The draft that follows the token that is sampled next."""
        return self.drafts[0] if self.drafts and self.drafts[0].end == len(self.tokens) else None

    def chain(self, page_size: int) -> PageKeyChain:
        self._chain = self._chain or chain_of(self.tokens, page_size, self.options)
        return self._chain

    def accept(self, token: int) -> None:
        """Appends an output token, whichever node sampled it, and checks whether the sequence has finished."""
        if self.sampling.max_new_tokens:
            self.tokens.append(token)
            self.mask = None
            if token in self.sampling.stop_ids:
                self.finish = "stop"
            elif len(self.tokens) > self.max_kv_length:
                self.finish = "length"
        else:
            self.finish = "length"

    def fork(self, sibling: Sibling) -> "Sequence":
        """A copy for another choice, made before the first token. It holds no memory yet."""
        sampling = msgspec.structs.replace(self.sampling, seed=sibling.seed)
        fork = Sequence(
            room=sibling.room,
            client=self.client,
            tokens=list(self.tokens),
            sampling=sampling,
            age=self.age,
            priority=self.priority,
            admitted=self.admitted,
            options=self.options,
            request=self.request,
        )
        fork.cached_tokens, fork.reserved_at = self.cached_tokens, self.reserved_at
        fork._chain = self._chain and self._chain.branched(fork.tokens)
        fork.aux_outputs.extend(self.aux_outputs)
        return fork

    def note_cached(self, tokens: int) -> None:
        """Records a prefix cache hit. Only the first prefill counts: one after a preemption finds its own work."""
        if len(self.tokens) == self.prompt_length:
            self.cached_tokens = tokens

    def take_aux_outputs(self) -> AuxOutputs | None:
        if not (self.options and self.options.outputs):
            return None
        aux_outputs, self.aux_outputs = self.aux_outputs, AuxOutputs()
        return aux_outputs


def precedence(sequence: Sequence) -> tuple[int, bool, int]:
    """The sort key by priority and age, most urgent first. Fair sharing between requests can override it."""
    return -sequence.priority, not sequence.admitted, sequence.age


def queue_order(sequence: Sequence) -> tuple[int, bool, float, bool, float, int]:
    """The sort key for admission. A sequence that may preempt others passes those that must wait for memory."""
    threshold = sequence.preempt_above
    share = sequence.offset if threshold is None else threshold
    place = sequence.place + sequence.setback
    return -sequence.priority, threshold is None, share, not sequence.admitted, place, sequence.age


def matchable_tokens(sequence: Sequence) -> int:
    """How many tokens to look up in the prefix cache, which has no logits or hidden states for the rows before them.

    The last of these tokens is computed in any case.
    """
    if not (sequence.options and sequence.options.outputs):
        return len(sequence.tokens)
    scored, first_state = _unreported_rows(sequence)
    return min(len(sequence.tokens), (scored.start if scored else _NEVER) + 1, first_state + 1)


def matchable_keys(sequence: Sequence, page_size: int) -> PageKeys:
    return sequence.chain(page_size).keys((matchable_tokens(sequence) - 1) // page_size)


def output_rows(sequence: Sequence, start: int, end: int) -> OutputRows | None:
    """Which rows of a span yield prompt logprobs or hidden states. Row `p` scores token `p + 1`."""
    if not (sequence.options and sequence.options.outputs):
        return None
    scored, first_state = _unreported_rows(sequence)
    first_scored, first_state = max(start, scored.start), min(max(start, first_state), end)
    targets = sequence.tokens[first_scored + 1 : min(end, scored.stop) + 1]
    if not targets and first_state == end:
        return None
    return OutputRows(sequence.options.outputs, first_scored - start, targets, first_state - start)


def scored_tokens(sequence: Sequence) -> int:
    """How many prompt logprobs the next prefill must produce."""
    return len(_unreported_rows(sequence)[0]) if sequence.options and sequence.options.outputs else 0


def _unreported_rows(sequence: Sequence) -> tuple[range, int]:
    """The rows still to score, and the first hidden state still to read. Those before a sent token went with it."""
    assert sequence.options and sequence.options.outputs
    wanted, output_start = sequence.options.outputs, sequence.options.output_start
    first_state = _NEVER if wanted.states_from is None else wanted.states_from
    if len(sequence.tokens) > output_start:
        return range(0), max(first_state, len(sequence.tokens) - 1)
    return range((wanted.prompt_from or output_start) - 1, output_start - 1), first_state


@dataclass(frozen=True, slots=True)
class SpecConfig:
    """The settings of speculative decoding."""

    tokens: int  # draft tokens for one sequence in one step
    batch: int  # with more decoding sequences than this, a step has no time to spare for drafts
    proposer: ProposerKind
    block: int = 0  # the positions that a block head computes at once, with the newest token's
    is_adaptive: bool = True  # or else every sequence gets `tokens`
    imposed_tokens: float | None = None  # for benchmarks: the mean tokens of a step, whatever the draft tokens are
    costs: DraftCosts = DraftCosts()  # noqa: RUF009 (a tuple)

    @property
    def rows(self) -> int:
        """The most rows that one sequence decodes in a pass of the target or of a block head."""
        return max(1 + self.tokens, self.block)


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
    target_itl: float | None = None  # in seconds, on a shared node
    mixed_graph_rows: tuple[int, ...] = ()  # the sizes to which the engine pads a step with a chunk
    spread_steps: int = 1  # over which a prompt may be spread while streams decode
    spread_streams_per_prompt: int = 2  # with fewer, delaying the prompts costs about what spreading gains
    spare_rows: int = 256  # about where a GEMM's arithmetic takes as long as reading its weights, on an H100
    setback_tokens: int = 512  # on a shared node, a prompt yields one queue place per this many uncached tokens
    stages: int = 1  # of the node's pipeline
    awaited_tokens: int = (
        1024  # a shorter shared prefix is computed twice, as a wait would leave a step's budget unused
    )

    @property
    def has_mrope(self) -> bool:
        return isinstance(self.media_encoder, ImageEncoderConfig) and self.media_encoder.mrope_section is not None

    @property
    def keeps_images_whole(self) -> bool:
        """Whether an image's tokens attend to each other both ways, so that one step must compute all of them."""
        return isinstance(self.media_encoder, ImageEncoderConfig) and self.media_encoder.bidirectional is not None

    @property
    def mask_bytes(self) -> int:
        return -(-self.vocab_size // 32) * 4

    def adjusted(self, flags: Adjustments, first: "SchedulerLimits") -> "SchedulerLimits":
        """These limits with changed flags.

        None may exceed the `first` limits, for which the engine's buffers were made.
        """
        most = first.spec_config or SpecConfig(0, 0, "lookup")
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
                *(params.bias if (params := options.logits_params) else ()),
                *(map(max, params.bad_words) if params else ()),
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
        if options.media and not self.media_encoder:
            return "the media do not fit this node's model, which has no encoder or runs with --language-model-only"
        encoder = None if embedded else self.media_encoder
        if options.media and not (encoder and encoder.accepts(options.media, options.output_start)):
            return "the media do not fit the prompt or this node's model"
        rows = max((piece.rows for piece in options.media), default=0)
        if self.keeps_images_whole and rows > self.step_tokens:
            return f"this model computes an image's {rows} tokens in one step, and --step-tokens is {self.step_tokens}"
        if wanted and wanted.prompt_from and self.head != "tokens":
            return "this model does not score tokens"
        if wanted and wanted.states == "classified" and self.head != "classes":
            return "this model has no classification head"
        if wanted and wanted.top > self.vocab_size:
            return f"the vocabulary has fewer tokens than the {wanted.top} likeliest that are asked for"
        params = options.logits_params
        if params and len(params.allowed_mask) not in (0, self.mask_bytes):
            return "`allowed_token_ids` are for a vocabulary of another size"
        if params and params.processor is not None and params.processor not in self.processors:
            return f"`custom_logit_processor` is the name of a plug-in, one of {', '.join(self.processors)}"
        return None


class AdmissionState(Protocol):
    """What a role must know of its node's state to admit work. `NodeReconciler` provides it."""

    weights: WeightsVersion | None
    interrupted: set[str]  # the routers that have been given sequences back during a pause

    @property
    def is_frozen(self) -> bool: ...
    @property
    def kv_digest(self) -> str | None: ...

    def rejection_reason(self, has_the_weights: bool, despite: NodeState | None = None) -> str | None: ...
    def has_adapter_for(self, options: SequenceOptions | None) -> bool: ...
