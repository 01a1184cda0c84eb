"""Events that go into a node's role, and the actions and rank tasks that come out. None of them leaves the node."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

from msgspec import Struct, field

from kvrelay.protocol.commands import Command
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.messages import Message
from kvrelay.protocol.pages import NO_PAGES, Pages, PageSet
from kvrelay.protocol.sampling_params import Grammar

# Seconds for which a peer that another part has named may be missing from our copy of the directory.
BOOTSTRAP_TIMEOUT = 3.0


@dataclass(frozen=True, slots=True)
class Received:
    sender: str
    message: Message


@dataclass(frozen=True, slots=True)
class Disconnected:
    """Messages to or from `peer` may have been lost. It may well be alive."""

    peer: str


@dataclass(frozen=True, slots=True)
class PeerJoined:
    """A node that we pair with is in the directory."""

    record: NodeRecord


@dataclass(frozen=True, slots=True)
class PeerLeft:
    """A peer's lease has ended. Only `exited` proves that it can no longer write."""

    peer: str
    exited: bool


@dataclass(frozen=True, slots=True)
class PeerForgotten:
    """A peer has exited, or has been gone for so long that nothing more is expected of it."""

    peer: str


@dataclass(frozen=True, slots=True)
class Stopping:
    """A signal asks the node to drain."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class GrammarHandle:
    """One sequence's state in its grammar, for structured output."""

    grammar: Grammar
    stop_ids: frozenset[int]  # the tokens that end the sequence, which a mask allows once the answer is complete
    request: int = 0  # grammar workers are shared fairly among the requests of each priority
    priority: int = 0
    matcher: Any = None  # opaque to all but the grammar worker pool
    dropped: bool = False  # nobody waits for a mask any more


@dataclass(eq=False, slots=True)
class ComputeMask:
    """Advance a grammar, and compute the bitmask of the tokens that it allows next. Answered by `MaskReady`."""

    room: int
    grammar_handle: GrammarHandle
    tokens: list[int]  # of the output, since its last mask
    draft: tuple[int, ...] = ()  # draft tokens, after each of which a mask is wanted too. They do not advance it.


@dataclass(frozen=True, slots=True)
class MaskReady:
    room: int
    grammar_handle: GrammarHandle
    mask: bytes | None
    error: str = ""
    draft_masks: tuple[bytes, ...] = ()  # up to the first draft token that the grammar does not allow


# Rank tasks: every rank of the node executes them, each for its own KV heads.


class PushPages(Struct, frozen=True, tag="Push"):
    """Copy our `source` pages into the peer's `destination` pages, each band as soon as a step has stored it.

    Without a step, the pages are cached ones, and are copied at once.
    """

    peer: str
    rooms: list[int]
    source: PageSet
    destination: PageSet


class FirstTokens(Struct, frozen=True):
    """The first token of each choice."""

    tokens: list[int]
    rows: list[bytes] = []  # of logprobs, if they are wanted


class WriteMetadata(Struct, frozen=True, tag="Seal"):
    """Fill the peer's metadata slot. This is the last write of a hand-off."""

    peer: str
    room: int
    token_count: int
    cached_tokens: int
    first_tokens: FirstTokens = field(name="firsts")
    slot: int
    checksum_pages: PageSet | None = field(name="summed")  # the pages that were sent, if a checksum is wanted
    tests_link: bool = False  # the test pattern is written first


class VerifyTransfer(Struct, frozen=True, tag="Check"):
    """Verify that the metadata slot is this room's, and that the pages match its checksum if it has one."""

    room: int
    token_count: int
    slot: int
    pages: PageSet
    needs_checksum: bool
    tests_link: bool = False  # the test pattern must have arrived


class TierCopy(Struct, frozen=True, tag="Copy"):
    """A copy between cache tiers, or a step towards one. Its outcome is a number of host pages.

    `load` and `save` are between host memory and the pools. `grow` and `trim` free all of that memory but its first
    `kept` pages, and give the number of pages that the host can afford; `grow` first tries to add some. The others go
    to storage, where `find` looks for the last `run` consecutive digests that are stored, or fewer at the start.
    """

    kind: Literal["load", "save", "grow", "trim", "count", "find", "get", "put", "clear"]
    host: Pages = NO_PAGES
    pages: PageSet = PageSet()
    digests: list[bytes] = []
    run: int = 0
    kept: int = 0


class RunCommand(Struct, frozen=True, tag="Perform"):
    """Execute an admin command on every rank."""

    sender: str | None  # None if it comes from the node's own reconciler
    command: Command


RankTask = PushPages | WriteMetadata | VerifyTransfer | TierCopy | RunCommand


@dataclass(frozen=True, slots=True)
class TaskOutcome:
    """A task's result, as all ranks have agreed on it. A failure on one rank is reported early, with `over=False`."""

    task: RankTask
    error: str | None = None
    over: bool = True
    may_still_land: bool = False
    pages: int = 0  # of a `TierCopy`: how many of its first pages all ranks have done
    dropped: Sequence[bytes] = ()  # digests that this rank's storage has lost meanwhile
    result: bytes = b""  # of a command, on this rank


NodeEvent = (
    Received | Disconnected | PeerJoined | PeerLeft | PeerForgotten | Stopping | TaskOutcome | MaskReady | DesiredState
)


@dataclass(frozen=True, slots=True)
class Send:
    peer: str
    message: Message


RoleAction = Send | PushPages | WriteMetadata | VerifyTransfer | ComputeMask


class TransferStatus(IntEnum):
    """The status of a hand-off. The order makes the status over several ranks the minimum of theirs."""

    FAILED = 0
    BOOTSTRAPPING = 1  # the peer is not in our copy of the directory yet
    WAITING_FOR_INPUT = 2  # for pages to be reserved or computed
    TRANSFERRING = 3
    SUCCESS = 4


@dataclass(slots=True)
class TaskProgress:
    """One rank's progress with a task. A worker thread writes it, `over` last, and the step loop polls it."""

    error: str | None = None
    pages: int = 0  # as in `TaskOutcome`
    dropped: Sequence[bytes] = ()
    result: bytes = b""
    may_still_land: bool = False
    over: bool = False
