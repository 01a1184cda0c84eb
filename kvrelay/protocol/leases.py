"""A node's lease in the directory, and the bootstrap server's account of the leases of all decode nodes."""

from math import inf
from typing import NamedTuple

from msgspec import Struct

from kvrelay.protocol.directory import Fingerprint, RoleName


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


class Member(Struct, frozen=True):
    """The part of a `NodeRecord` that says whether the node may hold a router's sessions."""

    incarnation: str
    role: RoleName
    fingerprint: Fingerprint


class Members(Struct, frozen=True):
    """The decode nodes that are in the directory at this moment, and those that have recently left it."""

    nodes: list[Member]
    complete: bool  # as in `Directory`
    departed: list[tuple[Member, float]] = []  # with the seconds since each has left
    history_seconds: float = 0.0  # for which `departed` is complete
