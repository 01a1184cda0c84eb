"""One generation, as a node sees it."""

from dataclasses import dataclass, field

import msgspec

from kvrelay.kvcache.holding import Holding
from kvrelay.protocol.extras import Details, Extras
from kvrelay.protocol.figures import Guesses
from kvrelay.protocol.keys import Chain, chain_of
from kvrelay.protocol.messages import FinishReason, Sampling, Sibling
from kvrelay.scheduler.step import NON_FINITE


@dataclass(eq=False, slots=True)
class Sequence:
    room: int
    client: str  # who gets its output: a router, or a decode node
    tokens: list[int]  # the prompt, then the accepted output
    sampling: Sampling
    age: int  # order of arrival
    priority: int = 0
    admitted: bool = False  # by another node, so it is older than its age here says
    extras: Extras | None = None
    siblings: list[Sibling] = field(default_factory=list)  # until its first token
    request: int = 0  # the API call that it belongs to, by which a node is shared fairly
    prompt_length: int = field(init=False)
    max_kv_length: int = field(init=False)  # the last token is sampled but never computed
    cached_tokens: int = 0  # of the prompt, that nobody had to compute
    finish: FinishReason | None = None
    error: str | None = None  # that has ended it
    details: Details = field(default_factory=Details)  # not sent yet
    forks: list["Sequence"] = field(default_factory=list)  # what its siblings have become, for the role to take

    mask: bytes | None = None  # of the tokens that its grammar allows next
    mask_asked_at: float = 0.0
    shaped: int = 0  # tokens that the logits processor of its slot has seen

    guesses: list[int] = field(default_factory=list)  # that its last step has computed too
    confirmed: int = 0  # of those
    guess_counts: Guesses | None = None  # not sent yet
    spelt: str = ""  # a character for each of its tokens, for n-gram lookup

    is_looked_up: bool = False  # in storage
    is_fetching: bool = False  # from storage, so others may pass it in the queue
    # While it waits, `FairShare` sets these three.
    offset: float = 0.0  # the share of the node that its request has before it, if that sends it behind others
    claim: float | None = None  # it may preempt the sequences whose offset is higher than this
    place: float = field(init=False)  # its age, until its request has had a turn and goes to the back

    holding: Holding | None = None
    reserved_at: float = 0.0
    denied_at: int = -1  # the pool's version when it last had no room for it
    landed: int = 0  # tokens whose KV is in its pages
    planned: int = 0  # the same, once the steps in flight are over
    pending: int = 0  # where the device has the token that it last sampled; see `Span`
    pins: int = 0  # steps and transfers that may still touch its pages
    ended: bool = False
    _chain: Chain | None = None

    def __post_init__(self) -> None:
        self.request, self.place = self.request or self.room, self.age
        self.prompt_length = len(self.tokens)
        self.max_kv_length = self.prompt_length + max(1, self.sampling.max_new_tokens) - 1

    @property
    def is_hopeless(self) -> bool:
        """Whether a retry would fail in the same way. Output that is not finite may be one node's fault."""
        return self.error != NON_FINITE

    def chain(self, page_size: int) -> Chain:
        self._chain = self._chain or chain_of(self.tokens, page_size, self.extras)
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

    def confirm_guess(self) -> bool:
        """Accepts the next draft token if it equals the token just sampled, whose KV is then computed already."""
        if self.ended or self.guesses[self.confirmed :][:1] != self.tokens[-1:]:
            self.guesses, self.confirmed = [], 0
            return False
        self.guess_counts = self.guess_counts or Guesses()
        self.confirmed, self.planned = self.confirmed + 1, self.planned + 1
        self.guess_counts.accepted += 1
        return True

    def fork(self, sibling: Sibling) -> "Sequence":
        """A copy for another choice, made before the first token. It holds no memory yet."""
        sampling = msgspec.structs.replace(self.sampling, seed=sibling.seed)
        fork = Sequence(
            sibling.room,
            self.client,
            list(self.tokens),
            sampling,
            age=self.age,
            priority=self.priority,
            admitted=self.admitted,
            extras=self.extras,
            request=self.request,
        )
        fork.cached_tokens, fork.reserved_at = self.cached_tokens, self.reserved_at
        fork._chain = self._chain and self._chain.branched(fork.tokens)
        fork.details.extend(self.details)
        return fork

    def note_cached(self, tokens: int) -> None:
        """Records a prefix cache hit. Only the first prefill counts: one after a preemption finds its own work."""
        if len(self.tokens) == self.prompt_length:
            self.cached_tokens = tokens

    def take_details(self) -> Details | None:
        if not (self.extras and self.extras.wanted):
            return None
        details, self.details = self.details, Details()
        return details


def precedence(sequence: Sequence) -> tuple[int, bool, int]:
    """The sort key by priority and age, most urgent first. Fair sharing between requests can override it."""
    return -sequence.priority, not sequence.admitted, sequence.age


def queue_order(sequence: Sequence) -> tuple[int, bool, float, bool, float, int]:
    """The sort key for admission. A sequence that may preempt others passes those that must wait for memory."""
    threshold = sequence.claim
    share = sequence.offset if threshold is None else threshold
    return -sequence.priority, threshold is None, share, not sequence.admitted, sequence.place, sequence.age
