"""The messages between routers and nodes. They hold token ids; nodes never read text."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kvrelay.protocol.commands import Command, CommandResult
from kvrelay.protocol.desired_state import AdapterReport, Digest, NodeLock, NodeStatus, SetDesiredState, WeightsVersion
from kvrelay.protocol.directory import AssignedRole, RoleName
from kvrelay.protocol.sampling_params import MAX_CHOICES, AuxOutputs, Count, SamplingParams, Seed, SequenceOptions
from kvrelay.protocol.sessions import ListReplicas, ReplicaList, RevalidateReplicas, SyncSession, SyncSessionReply
from kvrelay.protocol.stats import (
    Amount,
    Counters,
    HostCacheTokens,
    PageCounts,
    QueueLengths,
    Seconds,
    SpecStats,
    Speeds,
    TransferHistogram,
    Utilization,
)
from kvrelay.protocol.stored_responses import GetResponse, PutResponses, ResponseReply

Room = Annotated[int, Meta(ge=1)]  # 0 marks an empty metadata slot
RequestKey = Annotated[int, Meta(ge=0)]  # the same for all sequences of one API call; 0 if a sequence is on its own
Tokens = Annotated[list[Count], Meta(min_length=1)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]  # the higher is served first
FinishReason = Literal["stop", "length"]


class Sibling(Struct, frozen=True, array_like=True):
    """Another choice from the same prompt (`n` > 1). From its first token on, it is a sequence of its own."""

    room: Room
    seed: Seed


class _Message(Struct, frozen=True, array_like=True):
    pass


# Router to decode node


class Submit(_Message, frozen=True, tag="Submit"):
    """Generate a sequence."""

    room: Room
    prompt: Tokens
    sampling: SamplingParams
    prefill: str | None  # the incarnation that should compute the prompt, if any
    priority: Priority = 0
    admitted: bool = False  # by a node before, so it goes ahead of its equals, and a full queue does not refuse it
    options: SequenceOptions | None = None
    siblings: Annotated[list[Sibling], Meta(max_length=MAX_CHOICES - 1)] = []
    local_below: Count = 0  # with fewer uncached tokens, the router expects a hand-off to cost more than it saves
    weights: WeightsVersion | None = None  # the version that the router expects the node to have
    request: RequestKey = 0


class Abort(_Message, frozen=True, tag="Abort"):
    """Nobody wants this sequence any more."""

    room: Room


class AbortByRid(_Message, frozen=True, tag="Recall"):
    """Abort a client's request, or with None all of them. A node forwards this to the routers of its sequences."""

    rid: str | None


# Decode node to router


class AttemptTiming(Struct, frozen=True, array_like=True):
    """Where an attempt's time to first token went, in order, from its arrival on the decode node.

    Each part is measured on one node's clock, so the nodes' clocks need not agree.
    """

    queue: Seconds  # for pages on the decode node
    prefill_queue: Seconds  # for its turn on the prefill node
    prefill: Seconds
    transfer: Seconds  # the rest of the hand-off: what computing did not hide
    handed_off: bool  # false if the decode node computed the prompt itself


class SequenceUpdate(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One sequence's new tokens and other outputs."""

    room: Room
    tokens: list[Count]
    cached_tokens: Count
    finish: FinishReason | None
    timing: AttemptTiming | None = None  # with an attempt's first tokens
    aux_outputs: AuxOutputs | None = None  # if any are wanted
    spec_stats: SpecStats | None = None  # since the last update, if there were any


class SequenceUpdates(_Message, frozen=True, tag="Updates"):
    """One step's updates for one router."""

    updates: list[SequenceUpdate]


class RefusalStatus(IntEnum):
    """Why a node refuses a sequence, as an HTTP status. Only `FAILED` counts against the sequence's attempts."""

    INVALID = 400  # the request is at fault, so no retry can succeed
    HELD = 423  # the node is paused or updating, or has other weights than the router thought
    QUEUE_FULL = 429
    FAILED = 502  # this attempt has failed
    LEAVING = 503  # the node is draining or needs a restart, or lacks the adapter
    QUARANTINED = 507  # the pages that the sequence needs are in quarantine


class Refused(_Message, frozen=True, tag="Refused"):
    """A sequence was not accepted, or has ended without its answer."""

    room: Room
    reason: str
    status: int  # a `RefusalStatus`, or any other HTTP status
    by_prefill: bool = False  # it is the prefill node that is leaving


# Decode node to prefill node


class Prefill(_Message, frozen=True, tag="Prefill"):
    """Compute `tokens`, write the pages from `first_page` on into `pages`, then fill the metadata slot."""

    room: Room
    tokens: Tokens
    sampling: SamplingParams
    first_page: Count
    pages: list[Count]
    slot: Count
    checksum: bool = False
    priority: Priority = 0
    options: SequenceOptions | None = None
    siblings: Annotated[list[Sibling], Meta(max_length=MAX_CHOICES - 1)] = []
    mask: bytes | None = None  # a bit for each token that the grammar allows next
    # The pages of the state pools to write, by their index in the sequence. Each pool's indices follow the last one's.
    state_pages: dict[Count, Count] = {}
    weights: Digest | None = None  # the decode node's `kv_digest`
    request: RequestKey = 0
    tests_link: bool = False  # also write the test pattern, as this link has not yet shown that it works
    offered_pages: Count = 0  # the first pages of `tokens`, which the decode node has cached and sends on a `Fetch`


# Prefill node to decode node


class Fetch(_Message, frozen=True, tag="Fetch"):
    """Write the cached pages of a job's prefix, from `first_page` on, into `pages`, then fill the metadata slot.

    It opens a room of its own, with the roles of writer and receiver swapped. Only a job that offers pages gets one.
    """

    room: Room
    job: Room
    first_page: Count
    pages: list[Count]  # none if only pages of state pools are lacking
    state_pages: dict[Count, Count]  # as in `Prefill`
    slot: Count
    weights: Digest | None
    checksum: bool
    tests_link: bool


# A room's receiver to its writer


class Cancel(_Message, frozen=True, tag="Cancel"):
    """Stop writing. Always answered by `RoomClosed`, also for an unknown room, so it is safe to repeat."""

    room: Room


# A room's writer to its receiver


class PromptOutputs(_Message, frozen=True, tag="Read"):
    """The logprobs and hidden states of one chunk of the prompt."""

    room: Room
    aux_outputs: AuxOutputs


class RoomFailed(_Message, frozen=True, tag="RoomFailed"):
    """The hand-off will not complete. Writes may still be under way."""

    room: Room
    reason: str
    declined: bool = False  # nothing has gone wrong: the node is leaving
    is_permanent: bool = False  # the request itself is at fault, so no retry can succeed


class RoomClosed(_Message, frozen=True, tag="RoomClosed"):
    """No more bytes will land for this room."""

    room: Room
    complete: bool
    queued: Seconds = 0.0
    computing: Seconds = 0.0


# To any node, and back


class Drain(_Message, frozen=True, tag="Drain"):
    """Finish the sequences that are under way, and exit. Answered like a `Probe`."""

    only_if_needed: bool = False  # only if the node still needs a restart


class ChangeRole(_Message, frozen=True, tag="ChangeRole"):
    """Drain, and join again as a new incarnation in this role. Answered like a `Probe`."""

    role: RoleName


class AssignRole(_Message, frozen=True, tag="AssignRole"):
    """Report this role from now on, so that all routers ask the same of the node. Work under way goes on."""

    role: AssignedRole = "shared"
    number: Count = 0  # of the node's assignments; it takes only the next, so a late or repeated one does nothing


class Flush(_Message, frozen=True, tag="Flush"):
    """Empty the prefix cache, in every tier. Running sequences go on. Answered like a `Probe`."""


class Probe(_Message, frozen=True, tag="Probe"):
    """Asks for a `NodeReport`."""


class NodeReport(_Message, frozen=True, tag="Report"):
    """A node's load and status at this moment."""

    draining: bool
    sequences: int
    queued_tokens: int  # waiting to be prefilled
    pages: PageCounts
    counters: Counters
    needs_restart: bool = False  # too much of its pool is stuck in quarantine
    queues: QueueLengths = QueueLengths()
    transfers: TransferHistogram = field(default_factory=TransferHistogram)
    partners: int = 0
    tokens_per_second: Amount = 0.0
    speeds: Speeds = Speeds()
    tail_pages: PageCounts | None = None  # of the state pool with the highest usage
    matched: int = 0  # the last version of the desired state whose adapters it has loaded, or failed to load
    adapters: AdapterReport = AdapterReport()
    status: NodeStatus = NodeStatus()
    adapters_in_use: frozenset[str] = frozenset()  # digests
    revision: int = 0  # its `OPTIONS_REVISION`; not in its record, as an older bootstrap server would drop it there
    stores_responses: bool = False  # it knows the RPCs for stored responses
    assignment: AssignRole = AssignRole()  # the last that it has taken
    utilization: Utilization | None = None  # if it has an ITL target
    fetches: bool = False  # it offers cached prefixes to prefill nodes, and takes such offers
    only_peers: frozenset[str] | None = None  # if it writes to no others for now, as its writes have timed out
    host_cache: HostCacheTokens = HostCacheTokens()


RpcReply = SyncSessionReply | ReplicaList | ResponseReply
RpcMessage = AbortByRid | SyncSession | ListReplicas | RevalidateReplicas | PutResponses | GetResponse | RpcReply
ReportRequest = Probe | AssignRole | Drain | ChangeRole | Flush | NodeLock
HandoffMessage = Prefill | Fetch | Cancel | PromptOutputs | RoomFailed | RoomClosed
_SequenceMessage = Submit | Abort | SequenceUpdates | Refused | HandoffMessage
Message = _SequenceMessage | ReportRequest | NodeReport | RpcMessage | Command | CommandResult | SetDesiredState
