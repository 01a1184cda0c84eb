"""The storage interface, and what its implementations share: the header of a stored page, and the error log."""

import logging
import struct
import threading
import time
from collections import deque
from hashlib import sha256
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from kvrelay.protocol.pages import Tier

log = logging.getLogger(__name__)

PageBytes = NDArray[np.uint8]  # one rank's bytes of one page, contiguous

FORMAT_VERSION = 1

_HEADER = struct.Struct("<8sQ32s32sQQ")  # magic, version, identity, digest, the page's bytes, its checksum

HEADER_BYTES = _HEADER.size

_QUIET_SECONDS = 60.0
_MAX_LOST_PAGES = 2**18  # kept until somebody takes them


class Storage(Protocol):
    """The storage tier as one rank uses it. A page is named by the digest of its key.

    Calls block, and raise nothing: any failure is a cache miss. `count`, `contains` and `get` come from one thread, and
    at the same time `put` and `clear` from another.
    """

    tier: Tier

    def count(self, digests: list[bytes]) -> int:
        """How many leading pages seem to be stored. `get` and `put` also count up to the first missing page."""
        ...

    def contains(self, digests: list[bytes]) -> list[bool]:
        """Whether each page seems to be stored."""
        ...

    def get(self, digests: list[bytes], into: list[PageBytes]) -> int:
        """Reads and checks pages, and returns how many. The rest of `into` may hold anything."""
        ...

    def put(self, digests: list[bytes], pages: list[PageBytes]) -> int:
        """Stores the pages of one prefix, and returns how many are there now. Its end is evicted before its start."""
        ...

    def clear(self) -> bool:
        """Removes the model's pages, of every version of its weights and every layout. Returns whether all are gone."""
        ...

    def set_identity(self, identity: bytes) -> None:
        """Switches to the pages of another version of the weights. No other call but `clear` may be under way."""
        ...

    def take_evicted(self) -> list[bytes]:
        """The digests that are known to have been evicted or damaged since the last call. Any thread may call it."""
        ...


class PageHeaders:
    """Makes the header of each stored page, which shows whether it is the page that was asked for, and intact."""

    def __init__(self, identity: bytes, page_bytes: int) -> None:
        self._identity, self._page_bytes = sha256(identity).digest(), page_bytes
        # The prefix of each page's name, so that other models, heads and formats can keep their pages beside ours.
        self.namespace = sha256(struct.pack("<QQ", FORMAT_VERSION, page_bytes) + identity).hexdigest()[:16]

    def of(self, digest: bytes, page: PageBytes) -> bytes:
        checksum = xxh3_64()
        checksum.update(page.data)  # which releases the GIL
        return _HEADER.pack(
            b"KVRELAY\0", FORMAT_VERSION, self._identity, digest, self._page_bytes, checksum.intdigest()
        )


class ErrorLog:
    """A storage's rate-limited warnings, and the digests of the pages that it has lost."""

    def __init__(self, store: str) -> None:
        self._store, self._lock = store, threading.Lock()
        self._quiet_until: dict[str, float] = {}
        self._lost: deque[bytes] = deque(maxlen=_MAX_LOST_PAGES)

    def warn(self, kind: str, cause: object) -> None:
        """Logs at most one line a minute for each `kind`."""
        with self._lock:
            if (now := time.monotonic()) < self._quiet_until.get(kind, 0):
                return
            self._quiet_until[kind] = now + _QUIET_SECONDS
        log.warning("%s %s (%s): what it lacks is recomputed", self._store, kind, cause)

    def note_lost(self, digest: bytes) -> None:
        self._lost.append(digest)

    def take_lost(self) -> list[bytes]:
        with self._lock:
            return [self._lost.popleft() for _ in range(len(self._lost))]
