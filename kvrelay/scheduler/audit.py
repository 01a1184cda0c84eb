"""The run-time leak check: every sequence is in one place, and every pin, slot and page has an owner."""

from collections import Counter
from typing import NamedTuple

from kvrelay.protocol.errors import LeakError
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


class Books(NamedTuple):
    """The sequences that a role owns, for the leak check."""

    live: list[Sequence]  # that somebody waits for
    kept: list[Sequence]  # of those, the ones that the scheduler does not have
    pinned: list[Sequence]  # once for each hand-off that may touch their pages


def audit(scheduler: Scheduler, books: Books) -> None:
    """The leak check: every sequence is in one place, and every pin, slot and page has an owner.

    It holds between any two calls on the role and the scheduler, however busy they are.
    """
    rows = Counter([*books.kept, *scheduler.waiting, *scheduler.running, *scheduler.retracted])
    if misplaced := dict(rows.items() ^ Counter(books.live).items()):
        raise LeakError(f"sequence rows have leaked: rooms {[s.room for s in misplaced]} are not in exactly one place")
    pins = Counter([*books.pinned, *scheduler.in_flight])
    sequences = rows.keys() | pins.keys()
    if mispinned := [sequence.room for sequence in sequences if sequence.pins != pins[sequence]]:
        raise LeakError(f"pins have leaked in rooms {mispinned}")
    if scheduler.tiers:
        scheduler.tiers.audit()
    scheduler.pool.audit({sequence.holding for sequence in sequences if sequence.holding})
