"""`ServedModel`: all that a router has for one model: its tokenizer, defaults, nodes, adapters and desired state."""

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.net.auth import ClusterAuth
from kvrelay.protocol.directory import ModelCard, NodeRecord
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import Probe
from kvrelay.router.admin.transaction import TransactionManager
from kvrelay.router.admin.weight_update import recover_weights
from kvrelay.router.chat.capabilities import ChatCapabilities
from kvrelay.router.chat.service import ChatService
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.generation.session_replicas import SessionReplicas
from kvrelay.router.http.admission import Admission
from kvrelay.router.http.responses import HttpHandler
from kvrelay.router.links import KvEventSubscriber, NodeLinks, NodeRpcClient, new_room
from kvrelay.router.openai.responses.store import ResponseReplicas, id_prefix
from kvrelay.router.routing.dispatcher import Dispatcher, RetryCounts
from kvrelay.router.routing.roster import NodeRegistry, NodeView
from kvrelay.router.tokenizer import Tokenizer
from kvrelay.settings import RouterSettings


class ServedModel:
    """One model behind a router. Models share the HTTP server, its limits and its metrics, and nothing else."""

    def __init__(
        self,
        name: str,
        settings: RouterSettings,
        tokenizer: Tokenizer,
        registry: NodeRegistry,
        links: NodeLinks,
        bootstrap: BootstrapClient,
        *,
        card: ModelCard | None = None,
        admission: Admission,
        retries: RetryCounts,
    ) -> None:
        """`card` is None for the router's own `--model`. `bootstrap` sees only this model's directory."""
        self.name, self.card, self.created = name, card, int(time.time())
        self.registry, self.links, self.bootstrap = registry, links, bootstrap
        self.dispatcher = Dispatcher(
            registry,
            tokenizer.digest,
            max_attempts=settings.max_attempts,
            mint_room=new_room,
            clock=time.monotonic,
            policy=settings.pairing,
            rng=random.Random(),
            counts=retries,
            target_ttft=settings.target_ttft and settings.target_ttft / 1000,
        )
        self.processor = InputProcessor(name, tokenizer, self.dispatcher, settings)
        self.chat = ChatService(self.processor, ChatCapabilities(tokenizer, settings))
        abort = partial(admission.abort, model=name)
        self.node_rpc = NodeRpcClient(registry, tokenizer.digest, abort, bootstrap.read_members)
        self.transactions = TransactionManager(registry, links, self.node_rpc, bootstrap)
        self.responses = ResponseReplicas(
            self.node_rpc, settings.store_responses_seconds, settings.api_key, id_prefix(name) if card else ""
        )
        self.handlers: dict[str, HttpHandler] = {}  # of its routes, by `Route.name`
        links.listeners += self.transactions.handle, self.dispatcher.handle, self.node_rpc.handle

    @property
    def answering(self) -> list[NodeView]:
        """The nodes in its directory that answer, including those that turn out to have another model."""
        return [node for node in self.registry.nodes.values() if not node.lost]

    async def probe(self) -> None:
        """Gets a fresh report from each node that answers."""
        await self.links.ask([node.name for node in self.answering], Probe())

    async def run(self, trust: ClusterAuth, on_directory: Callable[[], None] = lambda: None) -> None:
        """Follows the model's directory and looks after its nodes, until cancelled."""
        registry, bootstrap, kv_events = self.registry, self.bootstrap, KvEventSubscriber(self.registry, trust)

        def follow(directory: dict[str, NodeRecord]) -> None:
            registry.desired_state = bootstrap.desired_state
            registry.follow(directory)
            if bootstrap.server_has_stopped:
                self.node_rpc.membership.note_outage(self.node_rpc.clock())
            if self.dispatcher.pairing.policy.reads_caches:
                kv_events.subscribe_to_new_nodes()
            on_directory()

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(bootstrap.watch(follow))
                group.create_task(SessionReplicas(self.node_rpc).repair_forever())
                group.create_task(recover_weights(self.transactions))
                while True:
                    await asyncio.sleep(PROBE_SECONDS)
                    self.dispatcher.tick()
                    kv_events.tick()
        finally:
            kv_events.close()

    def close(self) -> None:
        """Frees the connections and processes of a model that no longer runs."""
        for name in self.registry.nodes:
            self.links.hang_up(name)
        self.registry.nodes.clear()
        self.processor.media.workers.close()
