"""The bootstrap client: holds a lease, and keeps a copy of the directory and the desired state, through any replica.

While no replica answers, the copy stays as it is.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
import msgspec
from msgspec.structs import replace

from kvrelay.bootstrap.server import LONG_POLL_SECONDS, STALE_HEADER, DirectoryUpdate
from kvrelay.bootstrap.signatures import RequestSigner
from kvrelay.bootstrap.store import LEASE_SECONDS
from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.protocol.addresses import http_urls
from kvrelay.protocol.desired_state import DesiredState
from kvrelay.protocol.directory import UNNAMED, Directory, Lease, LeaseHolders, ModelCard, NodeRecord
from kvrelay.protocol.errors import RequestError

log = logging.getLogger(__name__)

_RENEW_SECONDS = 1.0
_TIMEOUT_SECONDS = 1.5  # a renewal can wait out two frozen replicas and still be in time
_RETRY_SECONDS = 0.5
_SAFE_LEASE_SECONDS = LEASE_SECONDS - 0.6  # a server counts in ticks, and may end a lease one tick early
_MAX_POLLS_PER_SECOND = 1000  # of all nodes together, while nodes come and go
_CHANGE_SECONDS = 3 * LEASE_SECONDS  # a new server accepts no change during its first lease period
_FAILURES_BEFORE_WARNING = 10  # as parts start in any order
_REQUEST_ERRORS = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


class BootstrapClient:
    def __init__(self, urls: str, auth: ClusterAuth = NO_AUTH, model: str = UNNAMED) -> None:
        """The client sees only the nodes and the desired state of the model with this name."""
        servers = http_urls(urls, "--bootstrap")
        self._urls = deque(f"{url}/models/{model}" if model else url for url in servers)
        self._middlewares = [RequestSigner(auth, servers)] if auth.signing_key else []
        self._tls = auth.tls or True  # aiohttp's default context
        self.server_pid: int | None = None  # None while the server is unreachable
        self.server_has_stopped = False  # the last directory says so
        self.desired_state = DesiredState()  # the newest that we have seen
        # False while a new server has no desired state, and a client that has a copy may still restore it.
        self.knows_desired_state = False
        self.cards: tuple[ModelCard, ...] = ()  # as the last directory has them
        self.lease = Lease("", 0.0, 0.0)  # ours; other threads read it
        self._watch_session: aiohttp.ClientSession  # set before `server_pid` is

    @property
    def url(self) -> str:
        """The replica in use."""
        return self._urls[0]

    async def hold_lease(self, record: NodeRecord) -> None:
        """Registers the node and renews its lease until cancelled, and then gives the lease up."""
        body, failures = msgspec.json.encode(record), 0
        self.lease = Lease(record.incarnation, now := time.monotonic(), now)
        async with self._session(aiohttp.ClientTimeout(_TIMEOUT_SECONDS)) as session:
            try:
                while True:
                    sent_at = time.monotonic()
                    if not (failure := await self._request(session, "POST", "/nodes", body)):
                        self.lease = self.lease.renewed(time.monotonic(), sent_at + _SAFE_LEASE_SECONDS)
                    failures = failures + 1 if failure else 0
                    if failures == _FAILURES_BEFORE_WARNING:
                        log.warning("cannot renew our lease; still trying: %s", failure)
                    await asyncio.sleep(_RETRY_SECONDS if failure else _RENEW_SECONDS)
            finally:
                self.lease = self.lease._replace(until=min(self.lease.until, time.monotonic()))
                await self._request(session, "DELETE", f"/nodes/{record.incarnation}")

    async def watch(self, on_change: Callable[[dict[str, NodeRecord]], None]) -> None:
        """Long-polls the directory until cancelled.

        `on_change` gets all live nodes, by incarnation, after the desired state has been updated.

        A node is dropped only if a complete directory lacks it, from a replica that has answered for a whole lease:
        whatever made us leave the last replica may have delayed that node's renewal too.
        """
        nodes: dict[str, NodeRecord] = {}
        directory: Directory | None = None  # the last answer of `source`
        source, trusted_at, failures = "", 0.0, 0
        timeout = aiohttp.ClientTimeout(30, connect=_TIMEOUT_SECONDS, sock_read=LONG_POLL_SECONDS + _TIMEOUT_SECONDS)
        async with self._session(timeout) as session:
            self._watch_session = session
            while True:
                url, asked_at = self.url, time.monotonic()
                known = directory if url == source else None
                try:
                    directory, stale = await _poll(session, url, known)
                except _REQUEST_ERRORS as error:
                    source, self.server_pid, failures = "", None, failures + 1
                    if isinstance(error, aiohttp.ClientResponseError) and error.status == 401:
                        if failures % (6 * _FAILURES_BEFORE_WARNING) == 1:
                            log.error("the bootstrap server at %s does not share our --cluster-secret", url)
                    elif failures == _FAILURES_BEFORE_WARNING:
                        log.warning("the bootstrap server at %s is away; still trying: %r", url, error)
                    self._fail_over(url)
                    await asyncio.sleep(_RETRY_SECONDS / len(self._urls))
                    continue
                if url != source and nodes:
                    trusted_at = time.monotonic() + LEASE_SECONDS
                source, self.server_pid, failures = url, directory.pid, 0
                self.server_has_stopped, self.cards = directory.is_last, directory.cards
                kept = {} if directory.complete and asked_at >= trusted_at else nodes
                before, nodes = nodes, kept | {node.incarnation: node for node in directory.nodes}
                if directory.desired_state.version > self.desired_state.version:
                    self.desired_state = directory.desired_state
                self.knows_desired_state |= directory.complete or bool(self.desired_state.version)
                if directory is not known or nodes.keys() != before.keys():
                    on_change(nodes)
                if stale:
                    self._fail_over(url)
                    await asyncio.sleep(_RETRY_SECONDS)
                elif directory.desired_state.version < self.desired_state.version:
                    with suppress(*_REQUEST_ERRORS):  # the next poll tells whether it worked
                        (await session.put(f"{url}/wishes", data=msgspec.json.encode(self.desired_state))).release()
                elif nodes.keys() != before.keys():  # or a cluster's start would cost a poll for each pair of nodes
                    await asyncio.sleep(min(len(nodes) / _MAX_POLLS_PER_SECOND, LONG_POLL_SECONDS))

    async def read_members(self) -> LeaseHolders | None:
        """Reads the current membership from the server, while `watch` runs. None if the server is unreachable."""
        if self.server_pid is not None and not self._watch_session.closed:
            with suppress(*_REQUEST_ERRORS):
                async with self._watch_session.get(f"{self.url}/nodes?members=1", raise_for_status=True) as response:
                    return msgspec.json.decode(await response.read(), type=LeaseHolders)
        return None

    async def change_desired_state(self, change: Callable[[DesiredState], DesiredState]) -> int:
        """Changes the desired state by compare-and-swap, while `watch` runs. Returns the new version.

        After a conflict, `change` is called again on the newer state.
        """
        deadline, tried = time.monotonic() + _CHANGE_SECONDS, set[int]()
        async with self._session(aiohttp.ClientTimeout(_TIMEOUT_SECONDS)) as session:
            while (old := self.desired_state).version not in tried:  # an answer may be lost, though the change was made
                new = replace(change(old), version=max(old.version + 1, time.time_ns() // 1000))
                tried.add(new.version)
                failure = await self._request(session, "PUT", f"/wishes?after={old.version}", msgspec.json.encode(new))
                if not failure:
                    self.desired_state = max(self.desired_state, new, key=lambda desired_state: desired_state.version)
                    return new.version
                if time.monotonic() > deadline:
                    raise RequestError(f"the bootstrap server has not taken the change: {failure}", 503)
                await asyncio.sleep(_RETRY_SECONDS)
        return old.version

    async def _request(self, session: aiohttp.ClientSession, method: str, path: str, body: bytes = b"") -> str | None:
        """Tries the replicas in turn. Returns None on success, and else what went wrong."""
        for _ in range(len(self._urls)):
            url = self.url
            try:
                async with session.request(method, url + path, data=body) as response:
                    if response.ok:
                        return None
                    if response.status == HTTPStatus.CONFLICT:  # every replica would say the same
                        return "others keep changing the record"
                    failure = f"{url} answered {response.status}: {await response.text(errors='replace')!r:.200}"
            except _REQUEST_ERRORS as error:
                failure = f"{url} is away: {error!r}"
            self._fail_over(url)
        return failure

    def _fail_over(self, failed: str) -> None:
        """Turns to the next replica. The lease and the watch may both see one failure, which must not skip two."""
        if self.url == failed:
            self._urls.rotate(-1)

    def _session(self, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
        # aiohttp would remember the old address of a server that has moved for longer than a lease.
        connector = aiohttp.TCPConnector(use_dns_cache=False, ssl=self._tls)
        return aiohttp.ClientSession(connector=connector, timeout=timeout, middlewares=self._middlewares)


async def _poll(session: aiohttp.ClientSession, url: str, known: Directory | None) -> tuple[Directory, bool]:
    """The directory, which is `known` itself if nothing has changed, and whether the replica calls it stale."""
    async with session.get(f"{url}/nodes", params={"after": known.version, "changes": 1} if known else {}) as response:
        response.raise_for_status()
        stale = STALE_HEADER in response.headers
        if known and response.status == 304:
            return known, stale
        return msgspec.json.decode(await response.read(), type=DirectoryUpdate).applied_to(known), stale
