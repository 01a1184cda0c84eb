"""What the bootstrap server asks of the place that keeps its leases, and the operator's wishes."""

import asyncio
import hashlib
import time
from abc import ABC, abstractmethod

from kvrelay.bootstrap.history import History
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.wishes import Wishes

LEASE_SECONDS = 5.0
MAX_NODES = 10_000


class StoreAway(Exception):
    """The store cannot be reached or cannot do what was asked. The message says why."""


class Store(ABC):
    """Where a bootstrap server keeps the nodes' leases and the desired state."""

    def __init__(self) -> None:
        self.records: dict[str, NodeRecord] = {}  # by incarnation
        self.wishes = Wishes()
        self.history = History(time.monotonic())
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
    async def replace_wishes(self, wishes: Wishes) -> bool:
        """Stores the desired state, unless another replica has changed it meanwhile. Returns whether it was stored."""

    async def stop(self) -> None:  # noqa: B027
        """Called before the server's orderly exit, while it still answers."""

    async def is_current(self) -> bool:
        """Whether `records` has every node that had a lease when this call began."""
        return True

    @property
    def version(self) -> str:
        """The directory's version. It depends only on the contents, so replicas and restarts agree on it."""
        return f"{self._digest}{self.ready:d}{self.complete:d}{self.wishes.version}"

    async def wait_past(self, version: str | None) -> None:
        while self.version == version:
            await self._changed.wait()

    def _note_change(self) -> None:
        self._digest = hashlib.blake2b("".join(sorted(self.records)).encode(), digest_size=8).hexdigest()
        self.history.note(self.records, time.monotonic())
        self._changed.set()
        self._changed.clear()
