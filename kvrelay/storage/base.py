"""What a rank asks of its storage."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvrelay.protocol.events import Tier

Page = NDArray[np.uint8]  # one rank's bytes of one page, contiguous


class Storage(Protocol):
    """A page is named by its key's digest. Calls block, and raise nothing: whatever fails is a page that is not there.

    `count` and `get` come from one thread, and at the same time `put` and `clear` from another.
    """

    tier: Tier

    def count(self, digests: list[bytes]) -> int:
        """How many pages seem to be there, from the first until one is missing. `get` and `put` count alike."""
        ...

    def get(self, digests: list[bytes], into: list[Page]) -> int:
        """How many have been read, whole and checked. The rest of `into` may hold anything."""
        ...

    def put(self, digests: list[bytes], pages: list[Page]) -> int:
        """How many are there now. They are the pages of one prefix, whose end is evicted before its start."""
        ...

    def clear(self) -> bool:
        """Removes the model's pages, of every version of its weights and every layout. Returns whether all are gone."""
        ...

    def rename(self, identity: bytes) -> None:
        """From now on the pages are another version's. No other call is under way, except perhaps `clear`."""
        ...

    def take_evicted(self) -> list[bytes]:
        """The pages that it has dropped, or found broken, since the last call, as far as it knows. Any thread."""
        ...
