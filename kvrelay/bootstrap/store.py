"""The bootstrap server's store of leases and the desired state: the interface, and the one in memory."""

import asyncio
import hashlib
import logging
import time
from abc import ABC, abstractmethod
from collections import deque

from kvrelay.bootstrap.state_file import NEW_CLUSTER, StateFile
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import LeaseHolder, LeaseHolders, NodeRecord

log = logging.getLogger(__name__)

LEASE_SECONDS = 5.0
MAX_NODES = 10_000

MAX_DEPARTURES = 256

_TICK_SECONDS = 0.5
_STOP_SECONDS = 0.2  # for the clients that are between two polls


class StoreUnavailableError(Exception):
    """The store cannot be reached or cannot do what was asked. The message says why."""


class MembershipHistory:
    """The decode nodes in the directory, and those that left lately.

    A node that has left may be the only one that saw a session close.
    """

    def __init__(self, now: float) -> None:
        self.complete_since = now  # a store that may have missed a change resets it
        self._members: dict[str, LeaseHolder] = {}
        self._departed = deque[tuple[LeaseHolder, float]]()

    def note(self, records: dict[str, NodeRecord], now: float) -> None:
        """Takes the whole directory, after each change."""
        self._departed += [(self._members.pop(name), now) for name in self._members.keys() - records.keys()]
        for name in records.keys() - self._members.keys():
            if records[name].role == "decode":
                self._members[name] = LeaseHolder(name, "decode", records[name].fingerprint)
        while len(self._departed) > MAX_DEPARTURES:
            self.complete_since = max(self.complete_since, self._departed.popleft()[1])

    def members(self, complete: bool, now: float) -> LeaseHolders:
        departed = [(member, now - time) for member, time in self._departed]
        return LeaseHolders(list(self._members.values()), complete, departed, now - self.complete_since)


class LeaseStore(ABC):
    """Where a bootstrap server keeps the nodes' leases and the desired state."""

    def __init__(self) -> None:
        self.records: dict[str, NodeRecord] = {}  # by incarnation
        self.desired_state = DesiredState()
        self.history = MembershipHistory(time.monotonic())
        self.has_stopped = False  # as `Directory.is_last`
        self._changed = asyncio.Event()
        self._note_change()

    @property
    @abstractmethod
    def ready(self) -> bool:
        """Whether `records` is current, and leases can be taken."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether every live node has had a whole lease in which to renew."""

    @abstractmethod
    async def run(self) -> None:
        """Keeps `records` current until it is cancelled."""

    @abstractmethod
    async def put(self, record: NodeRecord) -> None:
        """Starts or renews a lease."""

    @abstractmethod
    async def remove(self, incarnation: str) -> None:
        """Ends a lease, if there is one."""

    @abstractmethod
    async def replace_desired_state(self, desired_state: DesiredState) -> bool:
        """Stores the desired state, unless another replica has changed it meanwhile. Returns whether it was stored."""

    async def stop(self) -> None:  # noqa: B027
        """Called before the server's orderly exit, while it still answers."""

    async def is_current(self) -> bool:
        """Whether `records` has every node that had a lease when this call began."""
        return True

    @property
    def version(self) -> str:
        """The directory's version. It depends only on the contents, so replicas and restarts agree on it."""
        return f"{self._digest}{self.ready:d}{self.complete:d}{self.desired_state.version}"

    async def wait_for_change(self, version: str | None) -> None:
        while self.version == version:
            await self._changed.wait()

    def _note_change(self) -> None:
        self._digest = hashlib.blake2b("".join(sorted(self.records)).encode(), digest_size=8).hexdigest()
        self.history.note(self.records, time.monotonic())
        self._changed.set()
        self._changed.clear()


class MemoryStore(LeaseStore):
    """Keeps leases in memory, and the desired state also in a file."""

    def __init__(self, file: StateFile | None = None) -> None:
        super().__init__()
        self._file = file
        if file:
            self.desired_state = file.read()
            if self.desired_state.version > NEW_CLUSTER.version:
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

    async def replace_desired_state(self, desired_state: DesiredState) -> bool:
        if self._file:
            try:
                self._file.write(desired_state)
            except OSError as error:
                raise StoreUnavailableError(f"cannot write {self._file.path}: {error}") from error
        self.desired_state = desired_state
        self._note_change()
        return True

    async def remove(self, incarnation: str) -> None:
        if self.records.pop(incarnation, None):
            del self._expiries[incarnation]
            self._note_change()
