"""What an operator has every rank of a node do, between two steps."""

from typing import Literal

from msgspec import Struct

from kvrelay.protocol.standing import Seconds
from kvrelay.protocol.tuning import Natural, Tuning
from kvrelay.protocol.wishes import Digest, Tag, Weights

MAX_PARCEL_BYTES = 2**32

Spec = tuple[str, str, tuple[Natural, ...]]  # a tensor's name, dtype and shape


class _Tagged(Struct, frozen=True, array_like=True):
    pass


class RecordExperts(_Tagged, frozen=True, tag="RecordExperts"):
    """Start, stop or dump the count of tokens that are routed to each MoE expert."""

    action: Literal["start", "stop", "dump"]


class CheckAdapter(_Tagged, frozen=True, tag="CheckAdapter"):
    """Validate a LoRA adapter without loading it. The result is its digest."""

    path: str
    is_local: bool  # the operator is on this host, and so may name any folder unless there is a `--lora-root`


class LoadAdapter(_Tagged, frozen=True, tag="LoadAdapter"):
    """Load a LoRA adapter into a slot. Only the node's own reconciler sends this, as it assigns the slots."""

    path: str
    digest: str
    slot: int


class CheckWeights(_Tagged, frozen=True, tag="CheckWeights"):
    """Validate a checkpoint without loading it. The result is its digest."""

    path: str
    is_local: bool  # as in `CheckAdapter`


class LoadWeights(_Tagged, frozen=True, tag="LoadWeights"):
    """Load a version from disk. Only the node's own reconciler sends this. The result is a `WeightWriteResult`."""

    weights: Weights


class AddToParcel(_Tagged, frozen=True, tag="AddToParcel"):
    """The next bytes of an uploaded safetensors file, which is kept in host memory. Offset 0 starts a new upload."""

    offset: Natural
    data: bytes


class Parcel(_Tagged, frozen=True, tag="Parcel"):
    """Update source: the file that `AppendToUpload` has delivered."""

    size: Natural


class Broadcast(_Tagged, frozen=True, tag="Broadcast"):
    """Update source: a broadcast in a process group."""

    group: str
    specs: list[Spec] | None  # None if the sender announces them


class Handles(_Tagged, frozen=True, tag="Handles"):
    """Update source: IPC handles, which the sender serves at these addresses."""

    addresses: dict[str, str]
    node: str  # the receiver's id


class Announced(_Tagged, frozen=True, tag="Announced"):
    """Update source that can only be checked: the specs of tensors that come later."""

    specs: list[Spec]


Source = Parcel | Broadcast | Handles | Announced


class CheckSource(_Tagged, frozen=True, tag="CheckSource"):
    """Check that a source's tensors would fit the model, as far as that is known before they arrive."""

    source: Source


class DropSource(_Tagged, frozen=True, tag="DropSource"):
    """Discard a source that will not be read. The node leaves its group, as the sender would stay out of step."""

    source: Source


class TakeWeights(_Tagged, frozen=True, tag="TakeWeights"):
    """Overwrite weights from a source, under a lock that blocks admission. The result is a `WeightWriteResult`."""

    source: Source
    ticket: Digest
    digest: Digest  # of the version that the tensors make
    base: Digest | None  # of the version before the update, which has the tensors that are never sent
    previous: Digest | None  # of the update's call before this one
    seconds: Seconds


class Taken(Struct, frozen=True):
    """The result of overwriting weights, on all ranks together."""

    error: str | None
    is_begun: bool  # something has been overwritten
    is_complete: bool  # every tensor has arrived under this lock
    has_backup: bool = False  # of all that has been overwritten under this lock


class EndUpdate(_Tagged, frozen=True, tag="EndUpdate"):
    """Free an update's backup. Only the node's own reconciler sends this. The result is a `WeightWriteResult`."""

    roll_back_to: Weights | None  # the version in the backup, if it is to be restored first


class ReadWeight(_Tagged, frozen=True, tag="ReadWeight"):
    """Read the first rows of a tensor. The result is JSON."""

    name: str
    rows: Natural


class FindPort(_Tagged, frozen=True, tag="FindPort"):
    """Find a free port for a process group that this node will lead. The result is its number."""


class JoinGroup(_Tagged, frozen=True, tag="JoinGroup"):
    """Join a process group, with consecutive ranks from `rank` on.

    A sending node joins with its first rank only, as 0.
    """

    name: str
    address: str
    port: int
    rank: Natural
    world_size: int
    backend: Literal["nccl", "gloo"]
    seconds: Seconds
    is_internal: bool = False  # all its ranks are nodes of this cluster


class LeaveGroup(_Tagged, frozen=True, tag="LeaveGroup"):
    name: str


class SendWeights(_Tagged, frozen=True, tag="SendWeights"):
    """Announce and broadcast all weights to a group."""

    group: str
    seconds: Seconds


class Occupy(_Tagged, frozen=True, tag="Occupy"):
    """Release this device memory, and restore the rest. Only the node's own reconciler sends this."""

    released: frozenset[Tag]


OfGroups = FindPort | JoinGroup | LeaveGroup
_OfUpdates = CheckWeights | LoadWeights | AddToParcel | CheckSource | DropSource | TakeWeights | EndUpdate
OfWeights = _OfUpdates | ReadWeight | SendWeights
Deed = RecordExperts | CheckAdapter | LoadAdapter | OfWeights | OfGroups | Occupy | Tuning


class Command(_Tagged, frozen=True, tag="Command"):
    """The message that carries a `RankCommand` to a node. Answered by a `CommandResult` with the same `call`."""

    call: int
    deed: Deed


class Done(_Tagged, frozen=True, tag="Done"):
    call: int
    error: str | None  # on any rank
    result: bytes = b""  # the first rank's
