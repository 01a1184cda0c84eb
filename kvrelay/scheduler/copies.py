"""The copies between cache tiers that are under way."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.kvcache.host import HostCache
from kvrelay.protocol.events import Copy, Outcome

Then = Callable[[int, float], None]  # is called with the number of pages that were copied, and the time


@dataclass(slots=True)
class _Pending:
    copy: Copy
    on_copied: Then | None


class Copies:
    """The copies between cache tiers that are under way."""

    def __init__(self, host: HostCache) -> None:
        self.outbox: list[Copy] = []
        self._host = host
        self._pending: dict[int, _Pending] = {}  # by the copy's id

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, copy: Copy) -> bool:
        return id(copy) in self._pending

    @property
    def pinned_pages(self) -> int:
        return sum(len(pending.copy.host) for pending in self._pending.values())

    def of_kind(self, kind: str) -> list[Copy]:
        return [pending.copy for pending in self._pending.values() if pending.copy.kind == kind]

    def start(self, copy: Copy, on_copied: Then | None = None) -> None:
        """Queues a copy, which takes over the caller's pin on its host pages."""
        self._pending[id(copy)] = _Pending(copy, on_copied)
        self.outbox.append(copy)

    def finish(self, outcome: Outcome, now: float) -> None:
        pending = self._pending.pop(id(outcome.task))
        if pending.on_copied:
            pending.on_copied(outcome.pages, now)
        self._host.unpin(pending.copy.host)

    def void(self) -> None:
        """Drops the callbacks of all pending copies, so that their results are ignored."""
        for pending in self._pending.values():
            pending.on_copied = None
