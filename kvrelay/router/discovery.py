"""Model discovery: loads a named model when its first node appears in the directory, and unloads it after its last."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic

from kvrelay.net.auth import ClusterAuth
from kvrelay.protocol.directory import ModelCard
from kvrelay.protocol.errors import OperatorError
from kvrelay.router.catalog import LOADING, ModelCatalog
from kvrelay.router.served_model import ServedModel

log = logging.getLogger(__name__)

LINGER_SECONDS = 600.0  # for which a model without nodes answers 503 and not 404, as its nodes may only be restarting
RETRY_SECONDS = 10.0
_CONNECT_SECONDS = 2.0  # for a model that has just been loaded to hear from its decode nodes
_RETIRE_SECONDS = 60.0  # for the requests that a replaced model has yet to send to a node
_POLL_SECONDS, _CONNECT_POLL_SECONDS = 0.5, 0.02

LoadModel = Callable[[ModelCard], Awaitable[ServedModel]]


class ModelDiscovery:
    """Keeps a catalog's named models. Each router and each worker does so by itself, from the same directory."""

    def __init__(self, catalog: ModelCatalog, load: LoadModel, trust: ClusterAuth) -> None:
        self._catalog, self._load, self._trust = catalog, load, trust
        self._tasks = asyncio.TaskGroup()
        self._runs: dict[ServedModel, asyncio.Task[None]] = {}
        self._cards: dict[str, list[ModelCard]] = {}  # that each name's nodes announce

    async def run(self) -> None:
        """Runs all the router's models until cancelled."""
        async with self._tasks:
            await self._catalog.own.run(self._trust, self._follow)

    def _follow(self) -> None:
        catalog, self._cards = self._catalog, {}
        for card in catalog.own.bootstrap.cards:
            self._cards.setdefault(card.name, []).append(card)
        for name in self._cards.keys() - catalog.named.keys() - catalog.pending.keys():
            catalog.pending[name] = LOADING
            self._tasks.create_task(self._keep(name))

    async def _keep(self, name: str) -> None:
        """Serves a name for as long as it has nodes. It goes over to another card once no node has the one in use."""
        catalog, seen_at, tried_at = self._catalog, monotonic(), -inf
        while True:
            model, cards = catalog.named.get(name), self._cards.get(name, [])
            if cards or (model and model.registry.nodes):
                seen_at = monotonic()
            elif not model or monotonic() > seen_at + LINGER_SECONDS:
                break
            if model and model.card in cards:
                catalog.pending.pop(name, None)
            elif cards and monotonic() > tried_at + RETRY_SECONDS:
                tried_at = -inf if await self._start_any(cards) else monotonic()
            await asyncio.sleep(_POLL_SECONDS)
        catalog.pending.pop(name, None)
        if model := catalog.named.pop(name, None):
            log.info("no longer serves the model %r, as it has no nodes", name)
            self._tasks.create_task(self._retire(model))

    async def _start_any(self, cards: list[ModelCard]) -> bool:
        """Serves the first of one name's cards that loads. Nodes on several hosts may have the model at other paths."""
        name, failures = cards[0].name, []
        for card in cards:
            try:
                model = await self._load(card)
            except OperatorError as error:
                failures.append(str(error))
            except Exception as error:  # whatever is wrong with one model's files, the others must go on serving
                failures.append(repr(error))
            else:
                await self._start(model)
                return True
        if self._catalog.pending.get(name) != (failure := "; ".join(failures)):
            log.error("cannot load the model %r; still trying: %s", name, failure)
        self._catalog.pending[name] = failure
        return False

    async def _start(self, model: ServedModel) -> None:
        catalog, deadline = self._catalog, monotonic() + _CONNECT_SECONDS
        self._runs[model] = self._tasks.create_task(model.run(self._trust))
        while not model.dispatcher.pairing.has_decode_nodes and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_CONNECT_POLL_SECONDS)
        if replaced := catalog.named.get(model.name):
            self._tasks.create_task(self._retire(replaced))
        catalog.named[model.name] = model
        catalog.pending.pop(model.name, None)
        log.info("serves the model %r, with the tokenizer in %s", model.name, model.processor.tokenizer.folder)
        if model.name == catalog.own.name and catalog.own.registry.members:
            log.warning("nodes without --model-name get no more work, as others have the name %r", model.name)

    async def _retire(self, model: ServedModel) -> None:
        self._catalog.retiring.add(model)
        await asyncio.sleep(_RETIRE_SECONDS)
        while model.dispatcher.has_sequences or model.transactions.is_busy:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        run = self._runs.pop(model)
        run.cancel()
        await asyncio.wait([run])
        model.close()
        self._catalog.retiring.remove(model)
