"""A router's real HTTP server and dispatcher on a thread of the test's process, with a stand-in decode node."""

# MERGED: A stand-in node whose logprobs and hidden states say which position they belong to.

import asyncio
import socket
import time
from contextlib import asynccontextmanager, closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from itertools import count
from types import SimpleNamespace

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.net.http import serving
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Abort, NodeReport, Probe, Refused, SequenceUpdate, SequenceUpdates, Submit
from kvrelay.protocol.rpc import RpcMessage
from kvrelay.protocol.sampling_params import AuxOutputs
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.admin import cluster as flushing
from kvrelay.router.admin import lora, pause, tuning
from kvrelay.router.admin.cluster import ClusterRoutes
from kvrelay.router.admin.log_config import LoggingRoute
from kvrelay.router.admin.lora import LoraUpdater
from kvrelay.router.admin.transaction import CommandRoutes, TransactionManager
from kvrelay.router.admin.weights import WeightRoutes
from kvrelay.router.generation.input_processor import InputProcessor
from kvrelay.router.http.admission import Admission, RequestTracker
from kvrelay.router.http.app import build_app
from kvrelay.router.http.routes import AdminAuth
from kvrelay.router.node_rpc import NodeRpcClient
from kvrelay.router.observability.metrics import RouterMetrics
from kvrelay.router.observability.observers import RequestObservers
from kvrelay.router.routing.dispatcher import Dispatcher
from kvrelay.router.routing.roster import NodeRegistry
from kvrelay.settings import RouterSettings
from tests.support.background import in_background
from tests.support.cluster import Client, eventually
from tests.support.fakes import record

WORD = 300  # a token whose text is whole
BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/generate": {"text": "a"},
}


class FakeDecodeNode:
    """The router's `NodeConnections`. It decodes each message as a node would, and answers as `mode` says."""

    def __init__(self):
        self.mode = "answer"  # with a token or two; or "hold", or "full"
        self.submits, self.aborted, self.undecodable, self.asked = [], [], [], []
        self._ours, self._theirs = Envelopes("d"), Envelopes("router")
        self._rpc_handler = RpcHandler()

    def dial(self, node):
        pass

    async def ask(self, nodes, question):
        self.asked += [(node, question) for node in nodes]

    def send(self, node, message):
        match self._ours.open("router", self._theirs.wrap(node, message)):
            case [Received(message=Submit(room) as submit)] if submit == message:
                self.submits.append(submit)
                if self.mode == "answer":
                    self.tell(
                        SequenceUpdates(
                            [SequenceUpdate(room, [WORD, 200][: submit.sampling.max_new_tokens], 0, "length")]
                        )
                    )
                elif self.mode == "full":
                    self.tell(Refused(room, "the queue is full", 429))
            case [Received(message=Abort(room))]:
                self.aborted.append(room)
            case [Received(message=Probe())]:
                self.tell(NodeReport(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters()))
            case [event] if isinstance(event.message, RpcMessage):
                self.tell(*(answer.message for answer in self._rpc_handler.serve(event, [], time.monotonic())))
            case _:
                self.undecodable.append(message)
                self.tell(Refused(message.room, "the node cannot decode the message", 503))

    def tell(self, *messages):
        """From any thread. The router handles them all before it does anything else."""
        events, parts = [Received("d", each) for each in messages], (self.dispatcher, self.node_rpc)
        self.loop.call_soon_threadsafe(lambda: [part.handle(event) for event in events for part in parts])

    def rooms(self, count):
        eventually(lambda: len(self.submits) >= count)
        return [submit.room for submit in self.submits]


class RouterHarness(Client):
    def __init__(
        self, tokenizer, api_key=None, admin_key=None, max_requests=100, capacity=2304, max_tokens=2048, **flags
    ):
        self._listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(self._listener.getsockname()[1])
        self.node = FakeDecodeNode()
        self.dispatcher = Dispatcher(NodeRegistry(self.node), tokenizer.digest, 4, count(1).__next__, time.monotonic)
        self.metrics = RouterMetrics(self.dispatcher)
        self.observers = RequestObservers(RouterSettings(**flags), tokenizer.decode)
        self.admission = Admission(max_requests, RequestTracker(self.metrics, self.observers.all))
        self._record = msgspec.structs.replace(
            record("d", "decode", max_tokens, tokenizer=tokenizer.digest), capacity=capacity
        )
        bootstrap, admin = SimpleNamespace(url="", server_pid=None), AdminAuth(admin_key, True)
        cluster = ClusterRoutes(self.dispatcher, self.node, bootstrap, self.metrics, 0, admin)
        routes = [*cluster.routes(), *LoggingRoute(self.observers, admin).routes()]
        routes += flushing.flush_routes(self.dispatcher.registry, self.node, admin)
        self.node_rpc = NodeRpcClient(self.dispatcher.registry, tokenizer.digest, self.admission.abort)
        changes = LoraUpdater(self.dispatcher.registry, self.node, self.node_rpc, None)
        routes += lora.routes(changes, "tiny", admin)
        commands = CommandRoutes(TransactionManager(self.dispatcher.registry, self.node, self.node_rpc, None), admin)
        routes += [*pause.routes(commands), *WeightRoutes(commands).routes(), *tuning.routes(commands)]
        self.service = service = InputProcessor("tiny", tokenizer, self.dispatcher, RouterSettings(**flags))
        self.app = build_app(service, self.admission, self.node_rpc, routes, api_key, admin)

    @contextmanager
    def running(self):
        with closing(self.observers), in_background(self._serving()):
            yield self

    @asynccontextmanager
    async def _serving(self):
        self.node.loop, self.node.dispatcher, self.node.node_rpc = (
            asyncio.get_running_loop(),
            self.dispatcher,
            self.node_rpc,
        )
        self.dispatcher.registry.follow({"d": self._record})
        async with serving(self.app, self._listener):
            yield

    @contextmanager
    def sent(self, path, body):
        """A connection whose reply is still to be read."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", path, msgspec.json.encode(body), self.headers)
            yield connection

    def raw(self, data):
        line = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        line.sendall(data)
        return line

    def settle(self):
        """Observers hear of a request only after its client has."""
        eventually(lambda: not self.metrics.in_flight)

    def assert_idle(self):
        eventually(
            lambda: self.admission.requests == self.admission.body_reader.held_bytes == self.metrics.in_flight == 0
        )
        assert [node.own_load for node in self.dispatcher.registry.nodes.values()] == [0]
        assert not self.node.undecodable


def scrape(client, query=""):
    """Values by `name{label values}`, less the prefix."""
    with client.open(f"/metrics{query}") as reply:
        samples = [each for family in text_string_to_metric_families(reply.read().decode()) for each in family.samples]
    names = [each.name + ("{" + ",".join(each.labels.values()) + "}" if each.labels else "") for each in samples]
    assert len(set(names)) == len(names)
    return {name.removeprefix("kvrelay_"): each.value for name, each in zip(names, samples, strict=True)}


def request_head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def reply_on(line):
    response = HTTPResponse(line)
    response.begin()
    return response


def logprob_rows(wanted, positions):
    table = np.zeros(len(positions), wanted.row)
    for at, position in enumerate(positions):
        ranks = np.arange(wanted.top)
        table[at] = -position, -position - ranks / 4, [-position - 0.5] * len(wanted.ids), ranks + 10
    return table.tobytes()


def send_token(router, index, width, *, room=None, finish=None):
    """Token `index` of the last sequence's answer."""
    submit = router.node.submits[-1]
    length, aux_outputs = len(submit.prompt), None
    if wanted := submit.options and submit.options.wanted:
        aux_outputs = AuxOutputs(logprob_rows(wanted, [length + index] * wanted.logprobs))
        if not index and wanted.prompt_from:
            aux_outputs.prompt = logprob_rows(wanted, range(wanted.prompt_from, length))
        if wanted.states_from is not None:
            positions = np.arange(length + index - 1 if index else wanted.states_from, length + index, dtype=np.float32)
            aux_outputs.states = positions.repeat(width).tobytes()
    router.node.tell(
        SequenceUpdates([SequenceUpdate(room or submit.room, [WORD + index], 0, finish, None, aux_outputs)])
    )
