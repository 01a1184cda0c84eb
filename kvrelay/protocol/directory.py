"""Service discovery: the record that a node registers with the bootstrap server, its lease, and the directory."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from math import inf
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from kvrelay.protocol.desired_state import DesiredState

PROTOCOL_VERSION = 1
MAX_STAGES = 16  # of a pipeline

UNNAMED = ""  # in place of a model's name, for the nodes without `--model-name`, which serve a router's own `--model`

RoleName = Literal["prefill", "decode"]
# What routers ask of a node. A shared one computes its own prompts.
AssignedRole = Literal["prefill", "decode", "shared"]

# A random name for one start of one process. It also names that process on sockets.
Incarnation = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
SocketAddress = Annotated[str, Meta(pattern=r"^tcp://[\[a-zA-Z0-9][\w.:\]-]*:\d{1,5}$")]
ModelName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*(/[A-Za-z0-9][A-Za-z0-9_.-]*)*\Z", max_length=128)]


class Fingerprint(Struct, frozen=True):
    """KV compatibility: all that two nodes must share for a hand-off, except the weights, which can change."""

    model: str  # a digest of the config, and of any draft model
    tokenizer: str
    kv_dtype: str  # and every other type that the KV was computed with
    page_size: int
    transfer: str  # the backend, and how far it reaches
    protocol: int = PROTOCOL_VERSION

    def differences(self, other: "Fingerprint") -> str:
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return ", ".join(f"{name} is {ours[name]} and {theirs[name]}" for name in ours if ours[name] != theirs[name])


class ModelId(Struct, frozen=True):
    """The identity of a node's model. All weights with one config are versions of one model."""

    model_type: Annotated[str, Meta(max_length=128)]
    computation: str  # a digest of the config's fields that the computation depends on, so saving again keeps it
    config_file: str  # a digest of the file, which two releases agree on even if they read it differently

    def is_same_model(self, other: "ModelId") -> bool:
        return self.computation == other.computation or self.config_file == other.config_file


class ModelCard(Struct, frozen=True):
    """A named model as its nodes announce it: all that a router needs to begin serving it."""

    name: ModelName
    source: Annotated[str, Meta(max_length=1024)]  # of its tokenizer and templates: a folder, or a name on the hub
    # A JSON object of `RouterSettings`. As text, it passes a bootstrap server that lacks some of them.
    options: Annotated[str, Meta(max_length=4096)] = "{}"
    # What the router must find at `source`. A node knows these once it has loaded the model.
    tokenizer: str = ""
    model: ModelId | None = None
    publishes_checkpoints: bool = False  # a prompt can resume only where its KV events name one


class Region(Struct, frozen=True, array_like=True):
    """Registered memory made of equal pages: page `i` starts at `address + i * page_bytes`."""

    address: Annotated[int, Meta(ge=0, le=2**60)]
    page_bytes: Annotated[int, Meta(ge=1, le=2**30)]
    pages: Annotated[int, Meta(ge=1, le=2**31 - 1)]


class StoreAddress(Struct, frozen=True):
    """Where one rank keeps its part of one kind of cache: some of its heads, and on a pipeline stage some layers."""

    first_head: Annotated[int, Meta(ge=0, le=2**16)]  # its index among the model's KV heads
    bands: tuple[tuple[Region, ...], ...]  # by band of layers, then by head
    slots: tuple[Region, ...]  # by head
    is_state: bool = field(default=False, name="is_tail")  # it belongs to a state pool
    # By head: a page for each slot's link test pattern, and last the page that this rank sends its own pattern from.
    patterns: tuple[Region, ...] = ()
    state_pool: Annotated[int, Meta(ge=0, le=2**8)] = 0  # which one, if there are several
    receipts: tuple[Region, ...] = ()  # by head; see `transfer/receipts.py`
    number: Annotated[int, Meta(ge=0, le=2**8)] | None = (
        None  # among the model's stores, of which a stage may lack some
    )
    first_byte: Annotated[int, Meta(ge=0, le=2**40)] = 0  # of `extent`

    @property
    def group(self) -> int:
        """The number of its cache group."""
        return 1 + self.state_pool if self.is_state else 0

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + len(self.slots))

    @property
    def extent(self) -> range:
        """Its layers, as a range of the bytes that a page of one head has in all of the store's layers."""
        return range(self.first_byte, self.first_byte + sum(band[0].page_bytes for band in self.bands if band))


class RankAddress(Struct, frozen=True):
    """Where a rank's memory is, and how a transfer backend reaches it."""

    pid: int
    endpoint: bytes  # opaque to all but the backend
    stores: tuple[StoreAddress, ...]

    @property
    def is_stage(self) -> bool:
        return any(store.number is not None for store in self.stores)

    @property
    def stores_by_number(self) -> dict[int, StoreAddress]:
        return {position if store.number is None else store.number: store for position, store in enumerate(self.stores)}


def stores_by_stage(ranks: Iterable[RankAddress], number: int) -> dict[range, dict[int, StoreAddress]]:
    """The parts of one store of a node: by extent, in the order of their layers, and then by rank."""
    stages = defaultdict[range, dict[int, StoreAddress]](dict)
    for rank, address in enumerate(ranks):
        if store := address.stores_by_number.get(number):
            stages[store.extent][rank] = store
    return dict(sorted(stages.items(), key=lambda stage: stage[0].start))


def covers(parts: list[range], whole: range) -> bool:
    """Whether the parts, in this order, make up the whole with no gap and no overlap."""
    return [*(part.start for part in parts), whole.stop] == [whole.start, *(part.stop for part in parts)]


class EventsAddress(Struct, frozen=True):
    """Where routers get a node's KV events."""

    live: SocketAddress
    replay: SocketAddress


class Replica(Struct, frozen=True):
    """A data-parallel replica's place in its node. Each replica registers as if it were a node of its own."""

    node: str  # a random name that the replicas of one start share
    rank: Annotated[int, Meta(ge=0)]


class NodeRecord(Struct, frozen=True, dict=True):
    """A node's entry in the directory. It is constant for as long as the incarnation lives."""

    id: Annotated[str, Meta(min_length=1, max_length=128)]
    incarnation: Incarnation
    role: RoleName
    address: SocketAddress  # of its ZeroMQ socket
    url: str  # of its HTTP port
    fingerprint: Fingerprint
    max_tokens: int  # the longest sequence that fits, prompt and output together
    ranks: Annotated[tuple[RankAddress, ...], Meta(min_length=1)]
    capacity: int  # the most sequences that it takes from routers, running and waiting
    faults: str = ""  # the faults that it injects
    local_prefill_below: int | None = 0  # a decode node's fixed rule, or None if it goes by `Submit.local_below`
    events: EventsAddress | None = None
    model: ModelId | None = None
    publishes_checkpoints: bool = False  # a prompt can resume only where its KV events name one
    card: ModelCard | None = None
    prefills_for_peers: bool = False  # a decode node that can take any `AssignedRole`
    replica: Replica | None = None

    @property
    def model_name(self) -> str:
        return self.card.name if self.card else UNNAMED

    @property
    def whole_node(self) -> str:
        """Equal for the records that fail and are updated together."""
        return self.replica.node if self.replica else self.incarnation

    @property
    def takes_prefill_jobs(self) -> bool:
        """Such a node's peers dial it."""
        return self.role == "prefill" or self.prefills_for_peers

    def pairs_with(self, other: "NodeRecord") -> bool:
        """Whether one of the two may compute the other's prompts, if they are compatible."""
        is_pool = self.prefills_for_peers and other.prefills_for_peers and self.incarnation != other.incarnation
        return (self.role != other.role or is_pool) and self.has_pool and other.has_pool

    @property
    def has_pool(self) -> bool:
        """False while the node's memory is released."""
        return bool(self.ranks[0].stores)

    @cached_property
    def page_bytes(self) -> Counter[int]:
        """The size of a page of each cache group, summed over all ranks and regions."""
        sizes = Counter[int]()
        for store in (store for rank in self.ranks for store in rank.stores):
            sizes[store.group] += sum(region.page_bytes for band in store.bands for region in band)
        return sizes

    def incompatibility(self, other: "NodeRecord") -> str | None:
        """Why pages cannot be transferred between the two nodes' pools, or None if they can."""
        if differences := self.fingerprint.differences(other.fingerprint):
            return differences
        if self._layout() != other._layout():
            return "its pool is laid out differently"
        ranks = self.ranks + other.ranks
        if any(rank.is_stage for rank in ranks) and not all(store.receipts for rank in ranks for store in rank.stores):
            return "one has pipeline stages, and the other or the bootstrap server is of a release without them"
        return None

    def _layout(self) -> object:
        numbers = {number for rank in self.ranks for number in rank.stores_by_number}
        return {number: _layout(stores_by_stage(self.ranks, number)) for number in numbers}


def _layout(stages: dict[range, dict[int, StoreAddress]]) -> object:
    """A comparable summary of how one kind of cache is laid out over all ranks, whatever their number."""
    stores, whole = [store for stage in stages.values() for store in stage.values()], range([*stages][-1].stop)
    heads = {frozenset(head for store in stage.values() for head in store.heads) for stage in stages.values()}
    bands = {(s.is_state, bool(s.slots), len(band) - len(s.slots)) for s in stores for band in s.bands or [()]}
    page_sizes = {len({region.page_bytes for band in store.bands for region in band}) for store in stores}
    pool_sizes = len({region.pages for store in stores for band in store.bands for region in band})
    slots = {(region.page_bytes, region.pages) for store in stores for region in store.slots}
    return whole, covers([*stages], whole), heads, bands, page_sizes, pool_sizes, [size for size, _ in slots]


class Directory(Struct, frozen=True):
    """One model's nodes whose leases are alive, and its desired state. Nodes of different models never meet."""

    version: str
    nodes: tuple[NodeRecord, ...]
    complete: bool  # false until a new server has been up for one lease: an absent node may yet renew
    pid: int
    desired_state: DesiredState = field(default=DesiredState(), name="wishes")
    is_last: bool = False  # the cluster's only server is stopping, and its directory was complete until now
    cards: tuple[ModelCard, ...] = ()  # of all named models, and only in the unnamed one's directory


class Lease(NamedTuple):
    """An interval on a node's monotonic clock throughout which the node is certainly in the directory."""

    incarnation: str = ""
    since: float = -inf
    until: float = inf

    def covers(self, time: float) -> bool:
        return self.since <= time < self.until

    def renewed(self, now: float, until: float) -> "Lease":
        """A renewal that is confirmed after the lease has run out begins a new lease."""
        return Lease(self.incarnation, self.since if now < self.until else now, until)


class LeaseHolder(Struct, frozen=True):
    """The part of a `NodeRecord` that says whether the node may hold a router's sessions."""

    incarnation: str
    role: RoleName
    fingerprint: Fingerprint
    model_name: str = UNNAMED


class LeaseHolders(Struct, frozen=True):
    """The decode nodes that are in the directory at this moment, and those that have recently left it."""

    nodes: list[LeaseHolder]
    complete: bool  # as in `Directory`
    departed: list[tuple[LeaseHolder, float]] = []  # with the seconds since each has left
    history_seconds: float = 0.0  # for which `departed` is complete
