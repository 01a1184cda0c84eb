"""The messages between routers and nodes. They hold token ids, never text."""

from bisect import bisect_left
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.errands import Errand
from kvrelay.protocol.extras import MAX_CHOICES, Count, Details, Extras

Seed = Annotated[int, Meta(ge=0)]
Room = Annotated[int, Meta(ge=1)]  # 0 marks an empty metadata slot
Tokens = Annotated[list[Count], Meta(min_length=1)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]  # the higher is served first
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
FinishReason = Literal["stop", "length"]

TRANSFER_BOUNDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10  # seconds


class Sampling(Struct, frozen=True):
    """How a sequence picks its tokens and when it ends."""

    max_new_tokens: Count  # with 0, only the prompt is computed, for what is wanted of it
    temperature: Annotated[float, Meta(ge=0)] = 0.0  # 0 is greedy
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0  # 0 is off
    seed: Seed = 0
    stop_ids: frozenset[int] = frozenset()
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Sibling(Struct, frozen=True, array_like=True):
    """Another choice from the same prompt. From its first token on, it is a sequence of its own."""

    room: Room
    seed: Seed


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


# Router to decode node


class Submit(_Message, frozen=True):
    """Generate a sequence."""

    room: Room
    prompt: Tokens
    sampling: Sampling
    prefill: str | None  # the incarnation that should compute the prompt, if any
    priority: Priority = 0
    admitted: bool = False  # by a node before: it goes ahead of its equals, and no full queue turns it away
    extras: Extras | None = None
    siblings: Annotated[list[Sibling], Meta(max_length=MAX_CHOICES - 1)] = []
    local_below: Count = 0  # with fewer uncached tokens, the router expects a hand-off to cost more than it saves


class Abort(_Message, frozen=True):
    """Nobody wants this sequence any more."""

    room: Room


# Decode node to router


class Timing(Struct, frozen=True, array_like=True):
    """What an attempt did, in this order, from its arrival on the decode node to its first token.

    Each part is measured on one node's clock, so the nodes' clocks need not agree.
    """

    queue: Seconds  # for pages on the decode node
    prefill_queue: Seconds  # for its turn on the prefill node
    prefill: Seconds
    transfer: Seconds  # the rest of the hand-off: what computing did not hide
    handed_off: bool  # or the decode node computed the prompt


class Update(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One sequence's news."""

    room: Room
    tokens: list[Count]
    cached_tokens: Count
    finish: FinishReason | None
    timing: Timing | None = None  # with an attempt's first tokens
    details: Details | None = None  # if any are wanted


class Updates(_Message, frozen=True):
    """One step's news for one router."""

    updates: list[Update]


class Refused(_Message, frozen=True):
    """A sequence ended without its answer."""

    room: Room
    reason: str
    # HTTP. 400: no attempt could do better. 502: this one has failed. The others cost no attempt, and say that the
    # node is full (429), is leaving or spent (503), or has the pages that it needs in quarantine (507).
    status: int
    by_prefill: bool = False  # it is the prefill node that is leaving


# Decode node to prefill node


class Prefill(_Message, frozen=True):
    """Compute `tokens`, write the pages from `first_page` on into `pages`, then fill the metadata slot."""

    room: Room
    tokens: Tokens
    sampling: Sampling
    first_page: Count
    pages: list[Count]
    slot: Count
    checksum: bool = False
    priority: Priority = 0
    extras: Extras | None = None
    siblings: Annotated[list[Sibling], Meta(max_length=MAX_CHOICES - 1)] = []
    mask: bytes | None = None  # a bit for each token that the grammar allows next


class Cancel(_Message, frozen=True):
    """Stop writing. Always answered by `RoomClosed`, also for an unknown room, so it is safe to repeat."""

    room: Room


# Prefill node to decode node


class Read(_Message, frozen=True):
    """What was wanted of one chunk of the prompt."""

    room: Room
    details: Details


class RoomFailed(_Message, frozen=True):
    """The hand-off will not complete. Writes may still be under way."""

    room: Room
    reason: str
    declined: bool = False  # nothing has gone wrong: the node is leaving
    hopeless: bool = False  # it is the request's own fault


class RoomClosed(_Message, frozen=True):
    """No more bytes will land for this room."""

    room: Room
    complete: bool
    queued: Seconds = 0.0
    computing: Seconds = 0.0


# To any node, and back


class Drain(_Message, frozen=True):
    """Finish what is under way, and exit. Answered like a `Probe`."""

    if_spent: bool = False


class ChangeRole(_Message, frozen=True):
    """Drain, and join again as a new incarnation in this role. Answered like a `Probe`."""

    role: RoleName


class Flush(_Message, frozen=True):
    """Forget all that is cached, in every tier. What is under way goes on. Answered like a `Probe`."""


class Probe(_Message, frozen=True):
    """Asks for a `Report`."""


class PageCounts(Struct, frozen=True):
    """A pool's pages by state. The four states add up to `total`."""

    total: int
    free: int
    cached: int
    held: int
    quarantined: int

    @property
    def usage(self) -> float:
        return (self.held + self.quarantined) / max(1, self.total)


class Counters(Struct):
    """Totals since the incarnation started. Warming up is not counted."""

    prompt_tokens_computed: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    retractions: int = 0
    fallbacks: int = 0  # prompts that were meant for a prefill node, but were computed on the decode node
    failed_handoffs: int = 0
    tokens_generated: int = 0
    cache_query_tokens: int = 0
    cache_hit_tokens: int = 0
    host_hit_tokens: int = 0  # of those, the ones that were loaded from host memory
    storage_hit_tokens: int = 0  # tokens that were fetched from storage into host memory
    flushes: int = 0


class Queues(Struct, frozen=True):
    """A node's sequences by what they wait for."""

    arrival: int = 0  # pages, on a decode node; on a prefill node, their decode node's entry in the directory
    prefill: int = 0  # their turn to be computed here
    running: int = 0
    transfer: int = 0  # writes


class Transfers(Struct):
    """A histogram of `Timing.transfer`, with a count up to each of `TRANSFER_BOUNDS` and one beyond."""

    counts: Annotated[list[int], Meta(min_length=len(TRANSFER_BOUNDS) + 1, max_length=len(TRANSFER_BOUNDS) + 1)] = (
        field(default_factory=lambda: [0] * (len(TRANSFER_BOUNDS) + 1))
    )
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(TRANSFER_BOUNDS, seconds)] += 1
        self.seconds += seconds


class Speeds(Struct, frozen=True):
    """Seconds, as measured of late. 0 is not known yet."""

    decode_step: Seconds = 0.0
    prefill_token: Seconds = 0.0
    host_token: Seconds = 0.0  # to load one from host memory
    storage_token: Seconds = 0.0  # and from storage into that


class Report(_Message, frozen=True):
    """A node's load at this moment."""

    draining: bool
    sequences: int
    queued_tokens: int  # waiting to be prefilled
    pages: PageCounts
    counters: Counters
    spent: bool = False  # it has lost so much to quarantine that it should start afresh
    queues: Queues = Queues()
    transfers: Transfers = field(default_factory=Transfers)
    partners: int = 0
    tokens_per_second: float = 0.0
    speeds: Speeds = Speeds()


Question = Probe | Drain | ChangeRole | Flush
Message = (
    Submit | Abort | Updates | Refused | Prefill | Cancel | Read | RoomFailed | RoomClosed | Question | Report | Errand
)
