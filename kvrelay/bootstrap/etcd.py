"""The bootstrap server's store in etcd, and the client of etcd's JSON gateway that it uses."""

import asyncio
import hashlib
import logging
import ssl
import time
from base64 import b64decode
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
import msgspec

from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.bootstrap.store import LEASE_SECONDS, LeaseStore, StoreUnavailableError
from kvrelay.net.tls import client_context, load_certificate
from kvrelay.protocol.addresses import http_urls
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import UNNAMED, NodeRecord
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

_Json = dict[str, Any]

# gRPC's status codes
_INVALID_ARGUMENT, NOT_FOUND, _PERMISSION_DENIED, FAILED_PRECONDITION, _UNAUTHENTICATED = 3, 5, 7, 9, 16
_DENIALS = (_INVALID_ARGUMENT, _PERMISSION_DENIED, _UNAUTHENTICATED)

_CALL_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=1, sock_read=1)
_LOGIN_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=1, sock_read=3)  # etcd hashes the password, slowly by design
_STREAM_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=1)

_PROBE_SECONDS = 0.5
_SILENCE_SECONDS = 2.0  # any longer without an answer, and a live node's lease may have run out
_PROBES_PER_LISTING = 120  # bounds the harm of a watch that a firewall has dropped silently
_RETRY_SECONDS = 0.25
_DESIRED_STATE_KEY = "wishes"  # among the nodes' keys, so that one watch follows both
# A named model's keys end in this and its name. A replica that knows no named models skips them, and so cannot list
# their nodes to routers that would take them for their own.
_NAME_MARK = "@"


class EtcdError(StoreUnavailableError):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class EtcdDeniedError(EtcdError):
    """An error that a retry will not fix: the certificates, the credentials or the URL are wrong."""


class EtcdGateway:
    """A client of etcd's v3 JSON gateway, with TLS and credentials. It talks to one member at a time."""

    def __init__(self, settings: EtcdSettings) -> None:
        self._urls = deque(http_urls(settings.etcd or "", "--etcd"))
        if (settings.etcd_ca or settings.etcd_cert) and not all(url.startswith("https:") for url in self._urls):
            raise StartupError("--etcd-ca and --etcd-cert need https:// URLs in --etcd")
        self._tls = _tls_context(settings)
        self._credentials = settings.etcd_user and {"name": settings.etcd_user, "password": settings.etcd_password}
        self._token: str | None = None  # empty where etcd wants none
        self._logging_in = asyncio.Lock()
        self._session: aiohttp.ClientSession

    @property
    def url(self) -> str:
        return self._urls[0]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """The context for calls. The next one talks to the next member, with a new token."""
        connector = aiohttp.TCPConnector(ssl=self._tls, use_dns_cache=False)
        try:
            async with aiohttp.ClientSession(connector=connector) as self._session:
                yield
        finally:
            self._urls.rotate(-1)
            self._token = None

    async def call(self, path: str, body: _Json, unless: int | None = None) -> _Json:
        """Makes one call. An error with the gRPC code `unless` gives an empty reply."""
        headers = await self._authorization()
        try:
            return await self._post(path, body, headers, unless)
        except EtcdDeniedError:
            if not self._credentials:
                raise
        # The token has expired, or etcd's users have changed since it was issued.
        if self._token == headers.get("Authorization", ""):
            self._token = None
        return await self._post(path, body, await self._authorization(), unless)

    async def stream(self, path: str, body: _Json) -> AsyncIterator[_Json]:
        headers, pending = await self._authorization(), b""
        with _as_etcd_errors():
            async with self._request(path, body, headers, _STREAM_TIMEOUT) as response:
                async for chunk in response.content.iter_any():  # aiohttp's own lines have a length limit
                    *lines, pending = (pending + chunk).split(b"\n")
                    for line in filter(None, lines):
                        yield _parse_reply(response.status, line)

    async def _authorization(self) -> dict[str, str]:
        async with self._logging_in:
            if self._credentials and self._token is None:
                answer = await self._post(
                    "auth/authenticate", self._credentials, {}, FAILED_PRECONDITION, _LOGIN_TIMEOUT
                )
                self._token = answer.get("token", "")
                if not self._token:
                    log.warning("etcd at %s has authentication turned off", self.url)
        return {"Authorization": self._token} if self._token else {}

    async def _post(
        self,
        path: str,
        body: _Json,
        headers: dict[str, str],
        unless: int | None,
        limit: aiohttp.ClientTimeout = _CALL_TIMEOUT,
    ) -> _Json:
        try:
            with _as_etcd_errors():
                async with self._request(path, body, headers, limit) as response:
                    return _parse_reply(response.status, await response.read())
        except EtcdError as error:
            if unless is None or error.code != unless:
                raise
            return {}

    @asynccontextmanager
    async def _request(
        self, path: str, body: _Json, headers: dict[str, str], limit: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise EtcdError("the connection was given up")
        url, data = f"{self.url}/v3/{path}", msgspec.json.encode(body)  # bytes become base64, as etcd wants them
        async with self._session.post(url, data=data, headers=headers, timeout=limit, allow_redirects=False) as reply:
            yield reply


def _parse_reply(status: int, body: bytes) -> _Json:
    """Parses both of the gateway's shapes: a plain reply, and a stream's, which is wrapped in `result` or `error`."""
    try:
        answer = msgspec.json.decode(body, type=_Json)
    except ValueError:
        if status == 404:  # etcd 3.4 leaves it off when it is given a configuration file
            raise EtcdDeniedError("HTTP 404: it is not etcd, or lacks `enable-grpc-gateway: true`") from None
        kind = EtcdDeniedError if status < 500 else EtcdError
        raise kind(f"HTTP {status}: {body[:200].decode(errors='replace').strip()!r}") from None
    if status == 200 and "error" not in answer:
        result: _Json = answer.get("result", answer)
        return result
    error = answer["error"] if isinstance(answer.get("error"), dict) else answer
    code = error.get("code", error.get("grpc_code"))
    raise (EtcdDeniedError if code in _DENIALS else EtcdError)(error.get("message") or f"HTTP {status}", code)


@contextmanager
def _as_etcd_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise EtcdError("it does not answer") from error
    except (aiohttp.ClientError, OSError) as error:
        cause: BaseException | None = error
        while cause and type(cause) not in (ssl.SSLError, ssl.SSLCertVerificationError):
            cause = cause.__cause__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise EtcdDeniedError(f"its certificate is not trusted (see --etcd-ca): {cause.verify_message}") from error
        if isinstance(cause, ssl.SSLError) and "EOF" not in str(cause.reason):
            raise EtcdDeniedError(f"TLS failed (see the URL's scheme and --etcd-cert): {cause.reason}") from error
        raise EtcdError(str(error) or repr(error)) from error


def _tls_context(settings: EtcdSettings) -> ssl.SSLContext:
    context = client_context(settings.etcd_ca, "--etcd-ca") or ssl.create_default_context()
    if settings.etcd_cert:
        load_certificate(context, settings.etcd_cert, settings.etcd_key, "--etcd-cert")
    return context


class EtcdStore(LeaseStore):
    """Keeps leases and the desired state in etcd, with a local copy that follows it by a watch."""

    def __init__(self, settings: EtcdSettings) -> None:
        super().__init__()
        self._gateway = EtcdGateway(settings)
        self._prefix = f"{settings.etcd_prefix.rstrip('/')}/nodes/".encode()
        self._range = {"key": self._prefix, "range_end": self._prefix[:-1] + b"0"}  # "0" follows "/"
        self._last_probe_at: float | None = None  # None while etcd is unreachable
        self._steady_since = 0.0
        self._desired_state_revisions: dict[str, str] = {}  # by the model's name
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
                if isinstance(error, EtcdDeniedError) and not self._ever_reached:
                    raise StartupError(f"cannot use etcd at {url}: {error}") from error
                if (kind := f"{url} {type(error)}") not in self._logged_errors:
                    self._logged_errors.add(kind)
                    log.warning("cannot use etcd at %s; still trying: %s", url, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def put(self, record: NodeRecord) -> None:
        key, lease = self._key(record.incarnation, record.model_name), self._lease(record.incarnation)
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
        await self._gateway.call("lease/revoke", {"ID": self._lease(incarnation)}, NOT_FOUND)

    async def replace_desired_state(self, desired_state: DesiredState, model: str = UNNAMED) -> bool:
        key = self._key(_DESIRED_STATE_KEY, model)
        unchanged = {"key": key, "target": "MOD", "mod_revision": self._desired_state_revisions.get(model, "0")}
        put = {"request_put": {"key": key, "value": msgspec.json.encode(desired_state)}}
        return bool((await self._gateway.call("kv/txn", {"compare": [unchanged], "success": [put]})).get("succeeded"))

    async def is_current(self) -> bool:
        """Compares the copy with a fresh read, as the watch may lag behind."""
        if not self.ready:
            raise StoreUnavailableError("etcd is away")
        listing = await self._gateway.call("kv/range", self._range | {"keys_only": True})
        return all(int(entry["create_revision"]) <= self._revision for entry in listing.get("kvs", ()))

    def _key(self, name: str, model: str = UNNAMED) -> bytes:
        if not self.ready:
            raise StoreUnavailableError("etcd is away")
        return self._prefix + (name + _NAME_MARK + model if model else name).encode()

    def _lease(self, incarnation: str) -> str:
        """A node's lease ID. It follows from the incarnation, so every replica knows it without asking."""
        return str(int.from_bytes(hashlib.blake2b(self._key(incarnation), digest_size=8).digest()) >> 1 | 1)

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
            raise EtcdDeniedError("it does not answer like etcd")
        self.records, self.desired_states, self._desired_state_revisions, self._revision = {}, {}, {}, 0
        self._apply([{"kv": entry} for entry in listing.get("kvs", ())])
        return int(listing["header"]["revision"])

    async def _watch(self, revision: int) -> None:
        request = {"create_request": self._range | {"start_revision": revision + 1}}
        async for answer in self._gateway.stream("watch", request):
            if answer.get("canceled"):
                break
            self._apply(answer.get("events", ()))
        raise EtcdError("it ended the watch")

    def _apply(self, events: list[_Json]) -> None:
        for event in events:
            key, self._revision = b64decode(event["kv"]["key"]), max(self._revision, int(event["kv"]["mod_revision"]))
            name, _, model = key.removeprefix(self._prefix).decode(errors="replace").partition(_NAME_MARK)
            try:
                self._set(name, model, None if event.get("type") == "DELETE" else event["kv"])
            except (ValueError, RecursionError) as error:
                log.warning("skipping the etcd key %r: %s", key.decode(errors="replace"), error)
        self._note_change()

    def _set(self, name: str, model: str, entry: _Json | None) -> None:
        if name == _DESIRED_STATE_KEY:
            self.desired_states.pop(model, None)
            self._desired_state_revisions[model] = entry["mod_revision"] if entry else "0"
            if entry:
                self.desired_states[model] = msgspec.json.decode(b64decode(entry.get("value", "")), type=DesiredState)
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
