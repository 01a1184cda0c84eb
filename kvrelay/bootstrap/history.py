"""The decode nodes that have recently left the directory. One of them alone may have seen a session close."""

from collections import deque

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.leases import Member, Members

MAX_DEPARTURES = 256


class History:
    """The decode nodes in the directory, and those that left lately.

    A node that has left may be the only one that saw a session close.
    """

    def __init__(self, now: float) -> None:
        self.complete_since = now  # a store that may have missed a change resets it
        self._members: dict[str, Member] = {}
        self._departed = deque[tuple[Member, float]]()

    def note(self, records: dict[str, NodeRecord], now: float) -> None:
        """Takes the whole directory, after each change."""
        self._departed += [(self._members.pop(name), now) for name in self._members.keys() - records.keys()]
        for name in records.keys() - self._members.keys():
            if records[name].role == "decode":
                self._members[name] = Member(name, "decode", records[name].fingerprint)
        while len(self._departed) > MAX_DEPARTURES:
            self.complete_since = max(self.complete_since, self._departed.popleft()[1])

    def members(self, complete: bool, now: float) -> Members:
        departed = [(member, now - time) for member, time in self._departed]
        return Members(list(self._members.values()), complete, departed, now - self.complete_since)
