"""Leases in etcd, and a copy of their records that follows it."""

import asyncio
import hashlib
import logging
import time
from base64 import b64decode

import msgspec

from kvrelay.bootstrap.gateway import FAILED_PRECONDITION, NOT_FOUND, Denied, EtcdError, Gateway, Json
from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.bootstrap.store import LEASE_SECONDS, Store, StoreAway
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.wishes import Wishes

log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.5
_SILENCE_SECONDS = 2.0  # any longer without an answer, and a live node's lease may have run out
_PROBES_PER_LISTING = 120  # bounds the harm of a watch that a firewall has dropped silently
_RETRY_SECONDS = 0.25
_DESIRED_STATE_KEY = "wishes"  # among the nodes' keys, so that one watch follows both


class EtcdStore(Store):
    """Keeps leases and the desired state in etcd, with a local copy that follows it by a watch."""

    def __init__(self, settings: EtcdSettings) -> None:
        super().__init__()
        self._gateway = Gateway(settings)
        self._prefix = f"{settings.etcd_prefix.rstrip('/')}/nodes/".encode()
        self._range = {"key": self._prefix, "range_end": self._prefix[:-1] + b"0"}  # "0" follows "/"
        self._last_probe_at: float | None = None  # None while etcd is unreachable
        self._steady_since, self._wishes_revision = 0.0, "0"
        self._ever_reached, self._revision = False, 0  # the newest of any entry that we have seen
        self._logged_errors: set[str] = set()  # the members and types of error that have been logged

    @property
    def ready(self) -> bool:
        """Whether etcd answered lately. By the clock, so that a process that was stopped serves no stale directory."""
        return self._last_probe_at is not None and time.monotonic() - self._last_probe_at < _SILENCE_SECONDS

    @property
    def complete(self) -> bool:
        return self.ready and time.monotonic() - self._steady_since >= LEASE_SECONDS

    async def run(self) -> None:
        while True:
            url = self._gateway.url
            try:
                async with self._gateway.connected():
                    await self._follow()
            except EtcdError as error:
                if isinstance(error, Denied) and not self._ever_reached:
                    raise StartupError(f"cannot use etcd at {url}: {error}") from error
                if (kind := f"{url} {type(error)}") not in self._logged_errors:
                    self._logged_errors.add(kind)
                    log.warning("cannot use etcd at %s; still trying: %s", url, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def put(self, record: NodeRecord) -> None:
        key, lease = self._key_and_lease(record.incarnation)
        try:
            alive = "TTL" in await self._gateway.call("lease/keepalive", {"ID": lease})
        except EtcdError:
            self._steady_since = time.monotonic()  # the node is alive, whatever becomes of its lease
            raise
        if not alive:  # another replica may grant it first
            await self._gateway.call("lease/grant", {"ID": lease, "TTL": int(LEASE_SECONDS)}, FAILED_PRECONDITION)
        if not alive or record.incarnation not in self.records:
            await self._gateway.call("kv/put", {"key": key, "value": msgspec.json.encode(record), "lease": lease})

    async def remove(self, incarnation: str) -> None:
        _, lease = self._key_and_lease(incarnation)
        await self._gateway.call("lease/revoke", {"ID": lease}, NOT_FOUND)

    async def replace_wishes(self, wishes: Wishes) -> bool:
        key, _ = self._key_and_lease(_DESIRED_STATE_KEY)
        unchanged = {"key": key, "target": "MOD", "mod_revision": self._wishes_revision}
        put = {"request_put": {"key": key, "value": msgspec.json.encode(wishes)}}
        return bool((await self._gateway.call("kv/txn", {"compare": [unchanged], "success": [put]})).get("succeeded"))

    async def is_current(self) -> bool:
        """Compares the copy with a fresh read, as the watch may lag behind."""
        if not self.ready:
            raise StoreAway("etcd is away")
        listing = await self._gateway.call("kv/range", self._range | {"keys_only": True})
        return all(int(entry["create_revision"]) <= self._revision for entry in listing.get("kvs", ()))

    def _key_and_lease(self, incarnation: str) -> tuple[bytes, str]:
        """A node's key and lease ID. The ID follows from the key, so every replica knows it without asking."""
        if not self.ready:
            raise StoreAway("etcd is away")
        key = self._prefix + incarnation.encode()
        return key, str(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 1 | 1)

    async def _follow(self) -> None:
        """Lists and watches the keys until an error. It also probes, as a watch is silent if etcd hangs."""
        try:
            while True:
                watch = asyncio.create_task(self._watch(await self._list()))
                try:
                    for _ in range(_PROBES_PER_LISTING):
                        self._note_probe()
                        if (await asyncio.wait([watch], timeout=_PROBE_SECONDS))[0]:
                            watch.result()
                        await self._gateway.call("kv/range", {"key": self._prefix})
                finally:
                    watch.cancel()
                    await asyncio.gather(watch, return_exceptions=True)
        finally:
            self._last_probe_at = None
            self._note_change()

    async def _list(self) -> int:
        """Replaces the copy with etcd's contents, and returns their revision."""
        listing = await self._gateway.call("kv/range", self._range)
        if "header" not in listing:
            raise Denied("it does not answer like etcd")
        self.records, self.wishes, self._wishes_revision, self._revision = {}, Wishes(), "0", 0
        self._apply([{"kv": entry} for entry in listing.get("kvs", ())])
        return int(listing["header"]["revision"])

    async def _watch(self, revision: int) -> None:
        request = {"create_request": self._range | {"start_revision": revision + 1}}
        async for answer in self._gateway.stream("watch", request):
            if answer.get("canceled"):
                break
            self._apply(answer.get("events", ()))
        raise EtcdError("it ended the watch")

    def _apply(self, events: list[Json]) -> None:
        for event in events:
            key, self._revision = b64decode(event["kv"]["key"]), max(self._revision, int(event["kv"]["mod_revision"]))
            name = key.removeprefix(self._prefix).decode(errors="replace")
            try:
                self._set(name, None if event.get("type") == "DELETE" else event["kv"])
            except (ValueError, RecursionError) as error:
                log.warning("skipping the etcd key %r: %s", key.decode(errors="replace"), error)
        self._note_change()

    def _set(self, name: str, entry: Json | None) -> None:
        if name == _DESIRED_STATE_KEY:
            self.wishes, self._wishes_revision = Wishes(), entry["mod_revision"] if entry else "0"
            if entry:
                self.wishes = msgspec.json.decode(b64decode(entry.get("value", "")), type=Wishes)
        else:
            self.records.pop(name, None)
            if entry:
                self.records[name] = _decode_record(name, b64decode(entry.get("value", "")))

    def _note_probe(self) -> None:
        now, was_ready = time.monotonic(), self.ready
        self._last_probe_at, self._ever_reached = now, True
        if not was_ready:
            log.info("following etcd at %s", self._gateway.url)
            self._steady_since = self.history.complete_since = now
            self._logged_errors.clear()
            self._note_change()


def _decode_record(incarnation: str, value: bytes) -> NodeRecord:
    record = msgspec.json.decode(value, type=NodeRecord)
    if record.incarnation != incarnation:
        raise ValueError("it holds the record of another incarnation")
    return record
