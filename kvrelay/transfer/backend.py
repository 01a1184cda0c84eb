"""What a transfer backend provides. It moves bytes between registered memory, and knows nothing of pages or rooms."""

from typing import Protocol

import torch
from torch import Tensor

from kvrelay.transfer.runs import Ranges


class TransferError(Exception):
    """A connection or a write has failed, and no more of its bytes will land."""


class Connection(Protocol):
    """A way into one incarnation's memory. Only one thread ever uses it, and never the step loop's."""

    def write(self, ranges: Ranges) -> None:
        """Returns once every byte is visible to the peer. Ranges may land in any order.

        It must not return or raise while a byte may still land, however long that takes: the pages are reused after
        it. Deadlines are the roles' job.
        """
        ...

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def reach(self) -> str:
        """Goes into the fingerprint: two nodes can connect only if theirs are equal."""
        ...

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """`size` bytes that stay registered, as source and as destination, for the life of the process."""
        ...

    def endpoint(self) -> bytes:
        """What a peer needs to connect. It is taken after the last `allocate`."""
        ...

    def connect(self, endpoint: bytes) -> Connection:
        """May block. It does all the set-up, so that the first write is as quick as any."""
        ...

    def has_exited(self, endpoint: bytes) -> bool:
        """True only with proof that the process behind `endpoint` will never write again."""
        ...
