"""What an operator has every rank of a node do, between two steps."""

from typing import Literal

from msgspec import Struct

from kvrelay.protocol.standing import Seconds
from kvrelay.protocol.tuning import Natural, Tuning
from kvrelay.protocol.wishes import Digest, Tag, Weights

MAX_PARCEL_BYTES = 2**32

Spec = tuple[str, str, tuple[Natural, ...]]  # a tensor's name, dtype and shape


class _Tagged(Struct, frozen=True, tag=True, array_like=True):
    pass


class RecordExperts(_Tagged, frozen=True):
    """Count the tokens that go to each expert."""

    action: Literal["start", "stop", "dump"]


class CheckAdapter(_Tagged, frozen=True):
    """Read an adapter, and see that it could be loaded. The result is its digest."""

    path: str
    is_local: bool  # the operator is on this host, and so may name any folder unless there is a `--lora-root`


class LoadAdapter(_Tagged, frozen=True):
    """Only from the node's own step loop, which knows the slots."""

    path: str
    digest: str
    slot: int


class CheckWeights(_Tagged, frozen=True):
    """See that a checkpoint could be loaded. The result is its digest."""

    path: str
    is_local: bool  # as for an adapter


class LoadWeights(_Tagged, frozen=True):
    """Only from the node's own step loop. The result is `Taken`."""

    weights: Weights


class AddToParcel(_Tagged, frozen=True):
    """The next bytes of a safetensors file, which is kept in host memory. The first drop any other."""

    offset: Natural
    data: bytes


class Parcel(_Tagged, frozen=True):
    size: Natural


class Broadcast(_Tagged, frozen=True):
    group: str
    specs: list[Spec] | None  # None if the sender announces them


class Handles(_Tagged, frozen=True):
    addresses: dict[str, str]
    node: str  # the receiver's id


class Announced(_Tagged, frozen=True):
    """Only to be checked. The tensors come later."""

    specs: list[Spec]


Source = Parcel | Broadcast | Handles | Announced


class CheckSource(_Tagged, frozen=True):
    """See that its tensors would fit, as far as that is known before they come."""

    source: Source


class DropSource(_Tagged, frozen=True):
    """It will not be taken. A group is left, as its sender would stay out of step with it."""

    source: Source


class TakeWeights(_Tagged, frozen=True):
    """Under a claim that holds the node. The result is `Taken`."""

    source: Source
    ticket: Digest
    digest: Digest  # of the version that the tensors make
    base: Digest | None  # of the version before the update, which has the tensors that are never sent
    previous: Digest | None  # of the update's call before this one
    seconds: Seconds


class Taken(Struct, frozen=True):
    """On all ranks together."""

    error: str | None
    is_begun: bool  # something has been overwritten
    is_complete: bool  # every tensor has come, under this ticket
    has_backup: bool = False  # of all that has been overwritten under this ticket


class EndUpdate(_Tagged, frozen=True):
    """Frees the backup of an update. Only from the node's own step loop. The result is `Taken`."""

    roll_back_to: Weights | None  # the version in the backup, if it is to be restored first


class ReadWeight(_Tagged, frozen=True):
    """The result is JSON."""

    name: str
    rows: Natural


class FindPort(_Tagged, frozen=True):
    """For a group that the node is to lead. The result is the number."""


class JoinGroup(_Tagged, frozen=True):
    """The node's ranks follow each other from `rank` on. Of a node that is to send, only the first joins, as 0."""

    name: str
    address: str
    port: int
    rank: Natural
    world_size: int
    backend: Literal["nccl", "gloo"]
    seconds: Seconds
    is_internal: bool = False  # all its ranks are nodes of this cluster


class LeaveGroup(_Tagged, frozen=True):
    name: str


class SendWeights(_Tagged, frozen=True):
    """Announce and broadcast them all."""

    group: str
    seconds: Seconds


class Occupy(_Tagged, frozen=True):
    """Hold all device memory but this. Only from the node's own step loop."""

    released: frozenset[Tag]


OfGroups = FindPort | JoinGroup | LeaveGroup
_OfUpdates = CheckWeights | LoadWeights | AddToParcel | CheckSource | DropSource | TakeWeights | EndUpdate
OfWeights = _OfUpdates | ReadWeight | SendWeights
Deed = RecordExperts | CheckAdapter | LoadAdapter | OfWeights | OfGroups | Occupy | Tuning


class Command(_Tagged, frozen=True):
    """Answered by `Done`."""

    call: int
    deed: Deed


class Done(_Tagged, frozen=True):
    call: int
    error: str | None  # on any rank
    result: bytes = b""  # the first rank's
