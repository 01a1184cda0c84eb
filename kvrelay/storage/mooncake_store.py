"""Storage in Mooncake Store: memory that the ranks of a cluster pool, and a master that knows where each page is."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import numpy as np

from kvrelay.net.ports import resolve, split_address
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Tier
from kvrelay.settings import GIB, NodeSettings
from kvrelay.storage.base import Page
from kvrelay.storage.labels import LABEL_BYTES, Labels
from kvrelay.storage.mooncake_client import UNREACHABLE, Call, Setup
from kvrelay.storage.mooncake_lanes import Lane, open_lanes
from kvrelay.storage.troubles import Troubles

_BATCH_BYTES, _BATCH_PAGES = 2**25, 256  # of a call with values. The library queues 1024 for one peer over TCP.
_BATCH_KEYS = 1024  # of a call without: it fits a socket's buffer, so a frozen client cannot block the sender
_SLAB_BYTES = 2**24  # the least that a client can give
_CONNECT_SECONDS = 3.0
_FULL, _TOO_LARGE, _ABSENT = -200, -600, (-703, -704)  # the library's codes. One that is being written is absent.
_ADAPTERS = Path("/sys/class/infiniband")


class MooncakeStore:
    tier: Tier = "EXTERNAL"

    def __init__(self, settings: NodeSettings, model: str, identity: bytes, page_bytes: int, host: str) -> None:
        self._model = model
        self._page_bytes, self._setup = page_bytes, _setup_of(settings, LABEL_BYTES + page_bytes, host)
        self.rename(identity)
        self._troubles = Troubles(f"--mooncake-store {self._setup.master}")
        self._reading, self._writing = open_lanes(self._setup, 2)
        self._owes_clear = False
        with self._forgiving():
            self._reading.await_turn(_CONNECT_SECONDS)
            self._writing.await_turn(_CONNECT_SECONDS)

    def count(self, digests: list[bytes]) -> int:
        with self._forgiving():
            return 0 if self._owes_clear else _leading(self._find(self._reading, digests))
        return 0

    def get(self, digests: list[bytes], into: list[Page]) -> int:
        found = 0
        with self._forgiving():
            stored = [] if self._owes_clear else self._find(self._reading, digests)
            keys = [key or self._key(digest) for key, digest in zip(stored, digests, strict=False)]
            while found < len(keys) and not self._owes_clear:
                codes = self._reading.call(Call("get", keys[found : found + self._setup.slots]))
                for code, slot in zip(codes, self._reading.slots, strict=False):
                    if not self._take(digests[found], keys[found], code, slot, into[found]):
                        return found
                    found += 1
            self._use(self._reading, keys[:found])
        return found

    def put(self, digests: list[bytes], pages: list[Page]) -> int:
        lane, there = self._writing, []
        with self._forgiving():
            self._clear_if_owed()
            there = self._find(lane, digests)
            missing = [at for at, key in enumerate(there) if not key]
            for start in range(0, len(missing), len(lane.slots)):
                batch = missing[start : start + len(lane.slots)]
                for at, slot in zip(batch, lane.slots, strict=False):
                    slot[:LABEL_BYTES] = np.frombuffer(self._labels.of(digests[at], pages[at]), np.uint8)
                    slot[LABEL_BYTES:] = pages[at].reshape(-1)
                codes = lane.call(Call("put", keys := [self._key(digests[at]) for at in batch]))
                for at, key, code in zip(batch, keys, codes, strict=True):
                    there[at] = None if code else key
                if _FULL in codes:  # it evicts in the background
                    self._troubles.warn("is full", "of pages that were used in the last seconds")
                    break
                _check(codes)
            there = self._find(lane, digests)
        return _leading(there)

    def clear(self) -> bool:
        """If the store is away, its pages count as gone until a later `put` has removed them."""
        self._owes_clear = True
        with self._forgiving():
            self._clear_if_owed()
        return not self._owes_clear

    def rename(self, identity: bytes) -> None:
        self._labels = Labels(identity, self._page_bytes)

    def take_evicted(self) -> list[bytes]:
        return self._troubles.take_lost()

    def _clear_if_owed(self) -> None:
        if self._owes_clear:
            ours_or_unnamed = f"^kvrelay/({self._model}/)?[0-9a-f]{{16}}/[0-9a-f]{{64}}$"
            _check(self._writing.call(Call("remove_matching", [ours_or_unnamed])))
            self._owes_clear = False

    def _find(self, lane: Lane, digests: list[bytes]) -> list[str | None]:
        """The key of each page that is there. Stored pages may also have keys that name no model.

        A prefix is evicted from its end, so those keys are tried only if the first missing page has one.
        """
        keys = self._use(lane, [*map(self._key, digests)])
        unnamed = [f"kvrelay/{self._labels.family}/{d.hex()}" for d, key in zip(digests, keys, strict=True) if not key]
        if not any(self._use(lane, unnamed[:1])):
            return keys
        others = iter(self._use(lane, unnamed))
        return [key or next(others) for key in keys]

    def _use(self, lane: Lane, keys: list[str]) -> list[str | None]:
        """Each key that is there, else None. Asking counts as a use, so the first are asked for last."""
        codes: list[int] = []
        for start in reversed(range(0, len(keys), _BATCH_KEYS)):
            codes[:0] = _check(lane.call(Call("use", keys[start : start + _BATCH_KEYS])))
        return [key if code == 1 else None for key, code in zip(keys, codes, strict=True)]

    def _take(self, digest: bytes, key: str, code: int, slot: Page, page: Page) -> bool:
        if code == len(slot):
            page.reshape(-1)[:] = slot[LABEL_BYTES:]  # the copy is checked: a read that failed may still land in a slot
            if slot[:LABEL_BYTES].tobytes() == self._labels.of(digest, page):
                return True
        if code not in (*_ABSENT, _TOO_LARGE):
            _check([code])
        self._troubles.lose(digest)
        if code not in _ABSENT:
            self._troubles.warn("has a damaged or foreign page", digest.hex())
            self._reading.call(Call("remove", [key]))  # so that it is written again
        return False

    def _key(self, digest: bytes) -> str:
        return f"kvrelay/{self._model}/{self._labels.family}/{digest.hex()}"

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._troubles.warn("is not available", error)


def _leading(there: list[str | None]) -> int:
    return sum(takewhile(bool, map(bool, there)))


def _check(codes: list[int]) -> list[int]:
    for code in codes:
        if code < 0:
            raise OSError("its master does not answer" if code == UNREACHABLE else f"Mooncake's error {code}")
    return codes


def _setup_of(settings: NodeSettings, value_bytes: int, host: str) -> Setup:
    try:
        master, port = split_address(settings.mooncake_store or "")
    except StartupError as error:
        raise StartupError(f"--mooncake-store {error}") from error
    share = int(settings.mooncake_store_gib * GIB) // _SLAB_BYTES * _SLAB_BYTES
    if settings.mooncake_store_gib and not share:
        raise StartupError(f"--mooncake-store-gib must be 0 or at least {_SLAB_BYTES / GIB}")
    rdma = settings.transfer_protocol == "rdma" or (not settings.transfer_protocol and settings.ib_device is not None)
    return Setup(
        master=f"{_bracketed(master)}:{port}",
        host=_bracketed(resolve(host)),
        protocol="rdma" if rdma else "tcp",
        adapters=",".join(_adapters(settings.ib_device)) if rdma else "",
        share_bytes=share,
        value_bytes=value_bytes,
        slots=max(1, min(_BATCH_PAGES, _BATCH_BYTES // value_bytes)),
    )


def _adapters(typed: str | None) -> list[str]:
    """All that are named, for whichever GPU: the store's pages are in host memory."""
    present = sorted(adapter.name for adapter in _ADAPTERS.glob("*"))
    wanted = sorted({entry.rpartition("=")[2].strip() for entry in typed.split(",")}) if typed else present
    if not wanted or not set(wanted) <= set(present):
        raise StartupError(f"--mooncake-store lacks RDMA adapters: see --ib-device; this host has {present or 'none'}")
    return wanted


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
