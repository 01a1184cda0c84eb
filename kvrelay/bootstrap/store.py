"""Leases in memory."""

import secrets

from kvrelay.protocol.directory import NodeRecord

LEASE_SECONDS = 5.0
MAX_NODES = 10_000


class MemoryStore:
    def __init__(self, now: float) -> None:
        self.records: dict[str, NodeRecord] = {}  # by incarnation
        self.complete = False
        self._complete_at = now + LEASE_SECONDS
        self._expiries: dict[str, float] = {}
        self._note_change()

    def put(self, record: NodeRecord, now: float) -> bool:
        """Starts or renews a lease. False if the directory is full."""
        if record.incarnation not in self.records:
            if len(self.records) >= MAX_NODES:
                return False
            self.records[record.incarnation] = record
            self._note_change()
        self._expiries[record.incarnation] = now + LEASE_SECONDS
        return True

    def remove(self, incarnation: str) -> None:
        if self.records.pop(incarnation, None):
            del self._expiries[incarnation]
            self._note_change()

    def expire(self, now: float) -> None:
        for incarnation in [incarnation for incarnation, expiry in self._expiries.items() if expiry <= now]:
            self.remove(incarnation)
        if not self.complete and now >= self._complete_at:
            self.complete = True
            self._note_change()

    def _note_change(self) -> None:
        self.version = secrets.token_hex(8)  # not a counter, which would start again with the server
