"""What a node registers with the bootstrap server, and what the server hands out."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

PROTOCOL_VERSION = 1

RoleName = Literal["prefill", "decode"]

# A random name for one start of one process. It also names that process on sockets.
Incarnation = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
SocketAddress = Annotated[str, Meta(pattern=r"^tcp://[\[a-zA-Z0-9][\w.:\]-]*:\d{1,5}$")]


class Fingerprint(Struct, frozen=True):
    """All that two nodes must share for one to continue from the other's KV."""

    weights: str
    tokenizer: str
    kv_dtype: str  # and every other type that the KV was computed with
    page_size: int
    transfer: str  # the backend, and how far it reaches
    protocol: int = PROTOCOL_VERSION

    def differences(self, other: "Fingerprint") -> str:
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return ", ".join(f"{name} is {ours[name]} and {theirs[name]}" for name in ours if ours[name] != theirs[name])


class Region(Struct, frozen=True, array_like=True):
    """Registered memory made of equal pages: page `i` starts at `address + i * page_bytes`."""

    address: Annotated[int, Meta(ge=0, le=2**60)]
    page_bytes: Annotated[int, Meta(ge=1, le=2**30)]
    pages: Annotated[int, Meta(ge=1, le=2**31 - 1)]


class RankAddress(Struct, frozen=True):
    """Where a rank's memory is, and how a transfer backend reaches it."""

    pid: int
    endpoint: bytes  # opaque to all but the backend
    first_head: int  # of the model's KV heads
    kv: tuple[tuple[Region, ...], ...]  # by band of layers, then by head
    slots: tuple[Region, ...]  # by head

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + len(self.slots))


class EventsAddress(Struct, frozen=True):
    """Where routers get a node's KV events."""

    live: SocketAddress
    replay: SocketAddress


class NodeRecord(Struct, frozen=True):
    """What stays the same for as long as a node's incarnation lives."""

    id: Annotated[str, Meta(min_length=1, max_length=128)]
    incarnation: Incarnation
    role: RoleName
    address: SocketAddress  # of its ZeroMQ socket
    url: str  # of its HTTP port
    fingerprint: Fingerprint
    max_tokens: int  # the longest sequence that fits, prompt and output together
    ranks: Annotated[tuple[RankAddress, ...], Meta(min_length=1)]
    capacity: int  # the most sequences that it takes from routers, running and waiting
    faults: str = ""  # that it injects
    local_prefill_below: int | None = 0  # a decode node's fixed rule, or None if it goes by `Submit.local_below`
    events: EventsAddress | None = None

    @property
    def page_bytes(self) -> int:
        """Over all ranks and regions."""
        return sum(region.page_bytes for rank in self.ranks for band in rank.kv for region in band)

    def misfit(self, other: "NodeRecord") -> str | None:
        """Why pages cannot go between the two nodes' pools."""
        if differences := self.fingerprint.differences(other.fingerprint):
            return differences
        if self._layout() != other._layout():
            return "its pool is laid out differently"
        return None

    def _layout(self) -> object:
        heads = {head for rank in self.ranks for head in rank.heads}
        bands = {(len(rank.kv), len(band) - len(rank.slots)) for rank in self.ranks for band in rank.kv or [()]}
        kv = {(region.page_bytes, region.pages) for rank in self.ranks for band in rank.kv for region in band}
        slots = {(region.page_bytes, region.pages) for rank in self.ranks for region in rank.slots}
        has_heads = all(rank.slots for rank in self.ranks)
        return heads, has_heads, bands, [size for size, _ in kv], [size for size, _ in slots]


class Directory(Struct, frozen=True):
    """The nodes whose leases are alive."""

    version: str
    nodes: tuple[NodeRecord, ...]
    complete: bool  # false until a new server has been up for one lease: an absent node may yet renew
    pid: int
