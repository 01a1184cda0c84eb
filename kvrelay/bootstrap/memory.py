"""Leases in memory, and the desired state also in a file."""

import asyncio
import logging

from kvrelay.bootstrap.state_file import NEW_CLUSTER, StateFile
from kvrelay.bootstrap.store import LEASE_SECONDS, Store, StoreAway
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.wishes import Wishes

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_STOP_SECONDS = 0.2  # for the clients that are between two polls


class MemoryStore(Store):
    """Keeps leases in memory, and the desired state also in a file."""

    def __init__(self, file: StateFile | None = None) -> None:
        super().__init__()
        self._file = file
        if file:
            self.wishes = file.read()
            if self.wishes.version > NEW_CLUSTER.version:
                log.info("goes on with the desired state in %s", file.path)
        self._now = 0.0
        self._expiries: dict[str, float] = {}

    @property
    def ready(self) -> bool:
        return True

    @property
    def complete(self) -> bool:
        return self._now >= LEASE_SECONDS and not self.has_stopped

    async def run(self) -> None:
        """Expires leases by ticks and not by the clock, so that none ends while this process is stopped."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.tick(_TICK_SECONDS)

    async def tick(self, seconds: float) -> None:
        was_complete, self._now = self.complete, self._now + seconds
        if self.complete != was_complete:
            self._note_change()
        for incarnation in [incarnation for incarnation, expiry in self._expiries.items() if expiry <= self._now]:
            await self.remove(incarnation)

    async def stop(self) -> None:
        """Tells routers that the server has really stopped, and is not just unreachable."""
        if self.complete:
            self.has_stopped = True
            self._note_change()
            await asyncio.sleep(_STOP_SECONDS)

    async def put(self, record: NodeRecord) -> None:
        self._expiries[record.incarnation] = self._now + LEASE_SECONDS
        if record.incarnation not in self.records:
            self.records[record.incarnation] = record
            self._note_change()

    async def replace_wishes(self, wishes: Wishes) -> bool:
        if self._file:
            try:
                self._file.write(wishes)
            except OSError as error:
                raise StoreAway(f"cannot write {self._file.path}: {error}") from error
        self.wishes = wishes
        self._note_change()
        return True

    async def remove(self, incarnation: str) -> None:
        if self.records.pop(incarnation, None):
            del self._expiries[incarnation]
            self._note_change()
