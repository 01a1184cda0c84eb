"""What goes into a node's role and what comes out of it. Neither leaves the process."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.messages import Message

Pages = NDArray[np.int32]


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
class Written:
    """A `Write` is over: its bytes have landed, or it failed and no more will."""

    peer: str
    room: int
    kv_bytes: int
    error: str | None = None


Event = Received | Disconnected | PeerJoined | PeerLeft | Written


@dataclass(frozen=True, slots=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class Write:
    """Copy our `source` pages into the peer's `destination` pages; once they have landed, copy the slot."""

    peer: str
    room: int
    source: Pages
    destination: Pages
    slots: tuple[int, int] | None  # (ours, the peer's), with a room's last pages


Action = Send | Write
