"""Loads and unloads adapters across the cluster. It changes the wishes, which every node follows by itself."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

from msgspec.structs import replace

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.protocol.commands import CheckAdapter
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import Probe
from kvrelay.protocol.wishes import Adapter, Wishes
from kvrelay.router.desks import Desks
from kvrelay.router.links import Links
from kvrelay.router.routing.roster import NodeView, Roster

LOAD_SECONDS = 300.0  # Allowed for a download, and again for the sequences of an unloaded adapter to free its slot.
UNLOAD_SECONDS = 10.0
_POLL_SECONDS = 0.05

Results = dict[NodeView, str | None]  # each node's error


class AdapterChanges:
    """Loads and unloads LoRA adapters by changing the desired state, which every node reconciles with by itself."""

    def __init__(self, roster: Roster, links: Links, desks: Desks, bootstrap: BootstrapClient) -> None:
        self._roster, self._links, self._desks, self._bootstrap = roster, links, desks, bootstrap
        self._retries: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> dict[str, Adapter]:
        """The adapters that any node has, by name."""
        return {name: each for node in self._answering() for name, each in node.adapters.named.items()}

    async def load(self, name: str, path: str, pinned: bool, is_local: bool) -> Results:
        """Loads on all nodes that have slots, or on none. Each reads the files first, so most failures are harmless."""
        await self._probe(self._answering())
        taken = RequestError(f"`lora_name` {name!r} is loaded already; unload it first")
        if name in self.loaded:
            raise taken
        if not any(node.adapters.slots and node.record.role == "decode" for node in self._answering()):
            raise RequestError("no decode node that was started with --lora or --max-loras answers")
        answers = await self._desks.command(CheckAdapter(path, is_local), LOAD_SECONDS)
        answers = {node: done for node, done in answers.items() if node.adapters.slots and not node.lost}
        digests = {done.result.decode() for done in answers.values() if not done.error}
        results = {node: done.error or _load_rejection(node, digests) for node, done in answers.items()}
        if any(results.values()) or not results:
            return results
        adapter = Adapter(path, digests.pop(), pinned)
        results = await self._wait_for_slot(results, adapter)
        if any(results.values()) or not results:
            return results

        def add(wishes: Wishes) -> Wishes:
            if wishes.adapters.get(name):
                raise taken
            return replace(wishes, adapters=wishes.adapters | {name: adapter})

        version = await self._bootstrap.change_wishes(add)
        results = await self._outcomes(results, version, LOAD_SECONDS, lambda node: _load_error(node, name, adapter))
        if any(results.values()) or not results:
            await self._roll_back(name, adapter)
        else:
            await _until_all_routers_know()
        return results

    async def unload(self, name: str, only: Adapter | None = None) -> Results:
        """With `only`, rolls back that load, and leaves alone any adapter that has taken the name since."""
        await self._probe(self._answering())
        is_flagged = any(name in node.adapters.flagged for node in self._roster.members)

        def remove(wishes: Wishes) -> Wishes:
            if only and wishes.adapters.get(name) != only:
                raise RequestError(f"`lora_name` {name!r} was unloaded meanwhile")
            if not (wishes.adapters.get(name) or name in self.loaded):
                raise RequestError(f"`lora_name` {name!r} is not loaded")
            others = {other: adapter for other, adapter in wishes.adapters.items() if other != name}
            return replace(wishes, adapters=others | {name: None} if is_flagged else others)

        await self._bootstrap.change_wishes(remove)
        nodes, lingering = [node for node in self._answering() if node.adapters.slots], "it has not followed yet"
        results = await self._outcomes(
            nodes, None, UNLOAD_SECONDS, lambda node: lingering if name in node.adapters.named else None
        )
        await _until_all_routers_know()
        return results

    async def _roll_back(self, name: str, adapter: Adapter) -> None:
        """Rolls back a failed load. While the bootstrap server is down, slow retries go on in the background."""

        async def retry() -> None:
            with suppress(RequestError):  # another change of the name has come first
                await self._roll_back(name, adapter)

        try:
            await self.unload(name, only=adapter)
        except RequestError as error:
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
            self._retries.add(task := asyncio.create_task(retry()))
            task.add_done_callback(self._retries.discard)

    async def _outcomes(
        self, nodes: Iterable[NodeView], version: int | None, seconds: float, error: Callable[[NodeView], str | None]
    ) -> Results:
        """Polls for each node's error, which is final once it has applied `version`. A lost node catches up later."""
        deadline = monotonic() + seconds
        while True:
            nodes = [node for node in nodes if not node.lost]
            busy = [node for node in nodes if error(node) and not (version and node.matched >= version)]
            if not busy or monotonic() > deadline:
                return {node: error(node) for node in nodes}
            await self._probe(busy)
            await asyncio.sleep(_POLL_SECONDS)

    async def _wait_for_slot(self, nodes: Iterable[NodeView], adapter: Adapter) -> Results:
        """An unloaded adapter must keep its slot on every node while one of its sequences may still move there."""
        deadline = monotonic() + LOAD_SECONDS
        while True:
            in_use = {digest for each in self._answering() if each.report for digest in each.report.adapters_in_use}
            results = {node: _would_evict(node, adapter, in_use) for node in nodes if not node.lost}
            if not any(results.values()) or monotonic() > deadline:
                return results
            await self._probe(self._answering())
            await asyncio.sleep(_POLL_SECONDS)

    async def _probe(self, nodes: list[NodeView]) -> None:
        await self._links.ask([node.name for node in nodes], Probe())

    def _answering(self) -> list[NodeView]:
        return [node for node in self._roster.members if not node.lost]


def _load_rejection(node: NodeView, digests: set[str]) -> str | None:
    if len(digests) > 1:
        return "the nodes have different files at that path"
    if len(digests | {adapter.digest for adapter in node.adapters.named.values()}) > node.adapters.slots:
        return f"it has no room, as its --max-loras is {node.adapters.slots}; unload another first"
    return None


def _would_evict(node: NodeView, adapter: Adapter, in_use: set[str]) -> str | None:
    kept = {each.digest for each in node.adapters.named.values()} | {adapter.digest}
    is_crowded = len(node.adapters.resident | kept) > node.adapters.slots
    return "an unloaded adapter is still in use" if is_crowded and in_use & node.adapters.resident - kept else None


def _load_error(node: NodeView, name: str, adapter: Adapter) -> str | None:
    is_there = node.adapters.named.get(name) == adapter
    return None if is_there else node.adapters.failed.get(name, "it has not loaded it in time")


async def _until_all_routers_know() -> None:
    """Other routers learn of a change with their next probe."""
    await asyncio.sleep(1.2 * PROBE_SECONDS)
