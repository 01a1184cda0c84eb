"""`/load_lora_adapter` and `/unload_lora_adapter`: changes the LoRA adapters of every node at run time.

The routes answer as SGLang's do, and under `/v1` as vLLM's do.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from time import monotonic

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.lora import base_model_names
from kvrelay.protocol.commands import CheckAdapter
from kvrelay.protocol.desired_state import AdapterName, AdapterPath, DesiredState, LoraAdapter
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import Probe
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc
from kvrelay.router.http.bodies import Json, read_admin_body
from kvrelay.router.http.responses import ErrorDialect, json_response, native_error, openai_error
from kvrelay.router.links import NodeLinks, NodeRpcClient
from kvrelay.router.routing.roster import NodeRegistry, NodeView

LOAD_SECONDS = 300.0  # Allowed for a download, and again for the sequences of an unloaded adapter to free its slot.
UNLOAD_SECONDS = 10.0
_POLL_SECONDS = 0.05


ErrorsByNode = dict[NodeView, str | None]  # each node's error
_Change = Callable[[Json], Awaitable[ErrorsByNode]]
_Respond = Callable[[Json], Awaitable[web.Response]]


class AdapterNotLoaded(RequestError):
    """An unload names an adapter that no node has."""


class LoraUpdater:
    """Loads and unloads LoRA adapters by changing the desired state, which every node reconciles with by itself."""

    def __init__(
        self, registry: NodeRegistry, links: NodeLinks, node_rpc: NodeRpcClient, bootstrap: BootstrapClient
    ) -> None:
        self._registry, self._links, self._node_rpc, self._bootstrap = registry, links, node_rpc, bootstrap
        self._retries: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> dict[str, LoraAdapter]:
        """The adapters that any node has, by name."""
        return {name: each for node in self._answering() for name, each in node.adapters.named.items()}

    async def load(self, name: str, path: str, pinned: bool, is_local: bool) -> ErrorsByNode:
        """Loads on all nodes that have slots, or on none. Each reads the files first, so most failures are harmless."""
        await self._probe(self._answering())
        taken = RequestError(f"`lora_name` {name!r} is loaded already; unload it first")
        if name in self.loaded:
            raise taken
        if not any(node.adapters.slots and node.record.role == "decode" for node in self._answering()):
            raise RequestError("no decode node that was started with --lora or --max-loras answers")
        answers = await self._node_rpc.broadcast_command(CheckAdapter(path, is_local), LOAD_SECONDS)
        answers = {node: done for node, done in answers.items() if node.adapters.slots and not node.lost}
        digests = {done.result.decode() for done in answers.values() if not done.error}
        results = {node: done.error or _load_rejection(node, digests) for node, done in answers.items()}
        if any(results.values()) or not results:
            return results
        adapter = LoraAdapter(path, digests.pop(), pinned)
        results = await self._wait_for_slot(results, adapter)
        if any(results.values()) or not results:
            return results

        def add(desired_state: DesiredState) -> DesiredState:
            if desired_state.adapters.get(name):
                raise taken
            return replace(desired_state, adapters=desired_state.adapters | {name: adapter})

        version = await self._bootstrap.change_desired_state(add)
        results = await self._outcomes(results, version, LOAD_SECONDS, lambda node: _load_error(node, name, adapter))
        if any(results.values()) or not results:
            await self._roll_back(name, adapter)
        else:
            await _until_all_routers_know()
        return results

    async def unload(self, name: str, only: LoraAdapter | None = None) -> ErrorsByNode:
        """With `only`, rolls back that load, and leaves alone any adapter that has taken the name since."""
        await self._probe(self._answering())
        is_flagged = any(name in node.adapters.flagged for node in self._registry.members)

        def remove(desired_state: DesiredState) -> DesiredState:
            if only and desired_state.adapters.get(name) != only:
                raise RequestError(f"`lora_name` {name!r} was unloaded meanwhile")
            if not (desired_state.adapters.get(name) or name in self.loaded):
                raise AdapterNotLoaded(f"`lora_name` {name!r} is not loaded")
            others = {other: adapter for other, adapter in desired_state.adapters.items() if other != name}
            return replace(desired_state, adapters=others | {name: None} if is_flagged else others)

        await self._bootstrap.change_desired_state(remove)
        nodes, lingering = [node for node in self._answering() if node.adapters.slots], "it has not followed yet"
        results = await self._outcomes(
            nodes, None, UNLOAD_SECONDS, lambda node: lingering if name in node.adapters.named else None
        )
        await _until_all_routers_know()
        return results

    async def _roll_back(self, name: str, adapter: LoraAdapter) -> None:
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
    ) -> ErrorsByNode:
        """Polls for each node's error, which is final once it has applied `version`. A lost node catches up later."""
        deadline = monotonic() + seconds
        while True:
            nodes = [node for node in nodes if not node.lost]
            busy = [node for node in nodes if error(node) and not (version and node.matched >= version)]
            if not busy or monotonic() > deadline:
                return {node: error(node) for node in nodes}
            await self._probe(busy)
            await asyncio.sleep(_POLL_SECONDS)

    async def _wait_for_slot(self, nodes: Iterable[NodeView], adapter: LoraAdapter) -> ErrorsByNode:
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
        return [node for node in self._registry.members if not node.lost]


def _load_rejection(node: NodeView, digests: set[str]) -> str | None:
    if len(digests) > 1:
        return "the nodes have different files at that path"
    if len(digests | {adapter.digest for adapter in node.adapters.named.values()}) > node.adapters.slots:
        return f"it has no room, as its --max-loras is {node.adapters.slots}; unload another first"
    return None


def _would_evict(node: NodeView, adapter: LoraAdapter, in_use: set[str]) -> str | None:
    kept = {each.digest for each in node.adapters.named.values()} | {adapter.digest}
    is_crowded = len(node.adapters.resident | kept) > node.adapters.slots
    return "an unloaded adapter is still in use" if is_crowded and in_use & node.adapters.resident - kept else None


def _load_error(node: NodeView, name: str, adapter: LoraAdapter) -> str | None:
    is_there = node.adapters.named.get(name) == adapter
    return None if is_there else node.adapters.failed.get(name, "it has not loaded it in time")


async def _until_all_routers_know() -> None:
    """Other routers learn of a change with their next probe."""
    await asyncio.sleep(1.2 * PROBE_SECONDS)


class LoadLoraRequest(Struct):
    lora_name: AdapterName
    lora_path: AdapterPath
    pinned: bool = False
    load_inplace: bool = False  # vLLM's; it changes nothing for a new name, and is refused for one that is taken


class UnloadLoraRequest(Struct):
    lora_name: AdapterName


def routes(updater: LoraUpdater, model: str, on_loopback: bool) -> list[Route]:
    async def load(fields: Json) -> ErrorsByNode:
        body = bodies.parse(fields, LoadLoraRequest, {"is_3d_lora_weight": (False,)})
        if body.lora_name in base_model_names(model):
            raise RequestError(f"`lora_name` {body.lora_name!r} is a name of the model itself")
        if body.load_inplace and body.lora_name in updater.loaded:
            raise RequestError(f"`load_inplace` is not supported; unload {body.lora_name!r} first, or use a new name")
        if not (results := await updater.load(body.lora_name, body.lora_path, body.pinned, on_loopback)):
            raise RequestError("the nodes have stopped answering", HTTPStatus.SERVICE_UNAVAILABLE)
        return results

    async def unload(fields: Json) -> ErrorsByNode:
        return await updater.unload(bodies.parse(fields, UnloadLoraRequest, {}).lora_name)

    def route(path: str, respond: _Respond, doc: RouteDoc, errors: ErrorDialect) -> Route:
        async def handle(request: web.Request) -> web.Response:
            fields = await read_admin_body(request)
            # A client that disconnects must not leave the change half done.
            return await asyncio.shield(respond(fields))

        return Route("POST", path, handle, doc, errors=errors, auth=Auth.ADMIN_KEY)

    async def respond_as_vllm(change: _Change, outcome: str, fields: Json) -> web.Response:
        try:
            results = await change(fields)
        except AdapterNotLoaded as error:
            raise RequestError(str(error), HTTPStatus.NOT_FOUND) from None
        if errors := sorted(f"{node.record.id}: {error}" for node, error in results.items() if error):
            raise RequestError(errors[0])
        return web.Response(text=f"Success: LoRA adapter '{fields['lora_name']}' {outcome} successfully.")

    async def respond_as_sglang(change: _Change, fields: Json) -> web.Response:
        try:
            results = sorted((node.record.id, error or "") for node, error in (await change(fields)).items())
            message = next((f"{node}: {error}" for node, error in results if error), "")
            status = 400 if message else 200
        except RequestError as error:
            results, message, status = [], str(error), error.status
        loaded = {
            name: {"lora_name": name, "lora_path": each.path, "lora_id": each.digest, "pinned": each.pinned}
            for name, each in updater.loaded.items()
        }
        nodes = [{"id": node, "success": not error, "error_message": error} for node, error in results]
        body = {"success": not message, "error_message": message, "loaded_adapters": loaded, "nodes": nodes}
        return json_response(body, status)

    load_doc = partial(RouteDoc, "Load an adapter on every node", [LoadLoraRequest])
    unload_doc = partial(RouteDoc, "Unload an adapter from every node", [UnloadLoraRequest])
    return [
        each
        for path, change, outcome, doc in (
            ("/load_lora_adapter", load, "added", load_doc),
            ("/unload_lora_adapter", unload, "removed", unload_doc),
        )
        for each in (
            route(path, partial(respond_as_sglang, change), doc(), native_error),
            route(
                f"/v1{path}",
                partial(respond_as_vllm, change, outcome),
                doc(response=str, media_type="text/plain"),
                openai_error,
            ),
        )
    ]
