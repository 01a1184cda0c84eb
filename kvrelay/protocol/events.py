"""What goes into a node's role and what comes out of it. None of it leaves the node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvrelay.protocol.commands import Command
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.extras import Grammar
from kvrelay.protocol.keys import Keys
from kvrelay.protocol.messages import Message
from kvrelay.protocol.wishes import Wishes

Pages = NDArray[np.int32]
Tier = Literal["GPU", "CPU_PINNED", "DISK", "EXTERNAL"]  # SGLang's names. The first is a node's pool, on a CPU too.
NO_PAGES: Pages = np.empty(0, np.int32)


class PageSet(Struct, frozen=True, array_like=True):
    """Some of a sequence's pages, in each pool."""

    main: Pages
    tail: Pages = NO_PAGES

    def size_on(self, node: NodeRecord) -> int:
        """In bytes."""
        return len(self.main) * node.page_bytes + len(self.tail) * node.tail_page_bytes

    @staticmethod
    def joined(sets: Sequence["PageSet"]) -> "PageSet":
        return PageSet(np.concatenate([each.main for each in sets]), np.concatenate([each.tail for each in sets]))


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
    """A node of the other role, with our fingerprint, is in the directory."""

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
class Guide:
    """One sequence's place in its grammar."""

    grammar: Grammar
    stop_ids: frozenset[int]  # the tokens that end the sequence, which a mask allows once the answer is complete
    request: int = 0  # grammar workers are shared fairly among the requests of each priority
    priority: int = 0
    matcher: Any = None  # opaque to all but whoever finds masks
    dropped: bool = False  # nobody waits for a mask any more


@dataclass(eq=False, slots=True)
class FindMask:
    room: int
    guide: Guide
    tokens: list[int]  # of the output, since its last mask


@dataclass(frozen=True, slots=True)
class MaskFound:
    room: int
    guide: Guide
    mask: bytes | None
    error: str = ""


# A task is carried out by every rank of the node, each for its own heads.


class Push(Struct, frozen=True, tag=True):
    """Copy our `source` pages into the peer's `destination` pages, each band as soon as a step has stored it."""

    peer: str
    rooms: list[int]
    source: PageSet
    destination: PageSet


class Firsts(Struct, frozen=True):
    """The first token of each choice."""

    tokens: list[int]
    rows: list[bytes] = []  # of logprobs, if they are wanted


class Seal(Struct, frozen=True, tag=True):
    """Fill the peer's metadata slot."""

    peer: str
    room: int
    token_count: int
    cached_tokens: int
    firsts: Firsts
    slot: int
    summed: PageSet | None  # the pages that were sent, if a checksum is wanted
    tests_link: bool = False  # the test pattern is written first


class Check(Struct, frozen=True, tag=True):
    """See that the slot is this room's, and that the pages match its checksum if it has one."""

    room: int
    token_count: int
    slot: int
    pages: PageSet
    needs_checksum: bool
    tests_link: bool = False  # the test pattern must have arrived


class Copy(Struct, frozen=True, tag=True):
    """Between cache tiers: `load` and `save` are between host memory and the pool, and the others ask storage."""

    kind: Literal["load", "save", "count", "get", "put", "clear"]
    host: Pages
    pages: Pages
    digests: list[bytes] = []


class Perform(Struct, frozen=True, tag=True):
    sender: str | None  # None is the node's own step loop
    command: Command


Task = Push | Seal | Check | Copy | Perform


@dataclass(frozen=True, slots=True)
class Outcome:
    """What the ranks have agreed of a task. One that has failed on some rank is told before it is over on all."""

    task: Task
    error: str | None = None
    over: bool = True
    may_still_land: bool = False
    pages: int = 0  # of a copy: how many of its first pages all ranks have done
    dropped: Sequence[bytes] = ()  # digests that this rank's storage has lost meanwhile
    result: bytes = b""  # of a command, on this rank


Event = Received | Disconnected | PeerJoined | PeerLeft | PeerForgotten | Stopping | Outcome | MaskFound | Wishes


@dataclass(frozen=True, slots=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class CacheChange:
    """Of a removed page only the digest need be set. `cleared` is for all tiers, and has no keys."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Tier
    keys: Keys


Action = Send | Seal | Check | FindMask
