"""Holds a lease and keeps a copy of the directory. While the server is away, the copy stands."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec

from kvrelay.bootstrap.server import LONG_POLL_SECONDS
from kvrelay.protocol.addresses import http_url
from kvrelay.protocol.directory import Directory, NodeRecord

log = logging.getLogger(__name__)

_RENEW_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_FAILURES = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


class BootstrapClient:
    def __init__(self, url: str) -> None:
        self.url = http_url(url)
        self.server_pid: int | None = None  # None while the server is away

    async def hold_lease(self, record: NodeRecord) -> None:
        """Runs until it is cancelled, and then gives the lease up."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2 * _RENEW_SECONDS)) as session:
            try:
                while True:
                    with suppress(*_FAILURES):  # `watch` tells of an outage
                        async with session.post(f"{self.url}/nodes", data=msgspec.json.encode(record)) as response:
                            if not response.ok:
                                log.warning("the bootstrap server refused our lease: %r", await response.text())
                    await asyncio.sleep(_RENEW_SECONDS)
            finally:
                with suppress(*_FAILURES):
                    (await session.delete(f"{self.url}/nodes/{record.incarnation}")).release()

    async def watch(self, on_change: Callable[[dict[str, NodeRecord]], None]) -> None:
        """Runs until it is cancelled. `on_change` gets all live nodes, by incarnation."""
        nodes: dict[str, NodeRecord] = {}
        version, failures = "", 0
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(LONG_POLL_SECONDS + 5)) as session:
            while True:
                try:
                    async with session.get(f"{self.url}/nodes", params={"after": version}) as response:
                        response.raise_for_status()
                        directory = msgspec.json.decode(await response.read(), type=Directory)
                except _FAILURES as error:
                    version, self.server_pid, failures = "", None, failures + 1
                    if failures == 10:  # a few are usual, as parts start in any order
                        log.warning("the bootstrap server at %s is away; still trying: %r", self.url, error)
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                version, self.server_pid, failures = directory.version, directory.pid, 0
                nodes = ({} if directory.complete else nodes) | {node.incarnation: node for node in directory.nodes}
                on_change(nodes)
