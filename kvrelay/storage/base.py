"""What a rank asks of its storage."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.events import Tier

Page = NDArray[np.uint8]  # one rank's bytes of one page, contiguous


class Storage(Protocol):
    """The storage tier as one rank uses it. A page is named by the digest of its key.

    Calls block, and raise nothing: any failure is a cache miss. `count` and `get` come from one thread, and at the same
    time `put` and `clear` from another.
    """

    tier: Tier

    def count(self, digests: list[bytes]) -> int:
        """How many leading pages seem to be stored. `get` and `put` also count up to the first missing page."""
        ...

    def get(self, digests: list[bytes], into: list[Page]) -> int:
        """Reads and checks pages, and returns how many. The rest of `into` may hold anything."""
        ...

    def put(self, digests: list[bytes], pages: list[Page]) -> int:
        """Stores the pages of one prefix, and returns how many are there now. Its end is evicted before its start."""
        ...

    def clear(self) -> bool:
        """Removes the model's pages, of every version of its weights and every layout. Returns whether all are gone."""
        ...

    def rename(self, identity: bytes) -> None:
        """Switches to the pages of another version of the weights. No other call but `clear` may be under way."""
        ...

    def take_evicted(self) -> list[bytes]:
        """The digests that are known to have been evicted or damaged since the last call. Any thread may call it."""
        ...
