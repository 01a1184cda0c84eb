"""The status of a hand-off, and the progress of a task on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum


class TransferStatus(IntEnum):
    """The status of a hand-off. The order makes the status over several ranks the minimum of theirs."""

    FAILED = 0
    BOOTSTRAPPING = 1  # the peer is not in our copy of the directory yet
    WAITING_FOR_INPUT = 2  # for pages to be reserved or computed
    TRANSFERRING = 3
    SUCCESS = 4


@dataclass(slots=True)
class TaskProgress:
    """One rank's progress with a task. A worker thread writes it, `over` last, and the step loop polls it."""

    error: str | None = None
    pages: int = 0  # as in `Outcome`
    dropped: Sequence[bytes] = ()
    result: bytes = b""
    may_still_land: bool = False
    over: bool = False


# Seconds for which a peer that another part has named may be missing from our copy of the directory.
BOOTSTRAP_TIMEOUT = 3.0
