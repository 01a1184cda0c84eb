"""A router with its production wiring, on a thread of the test's process, in front of a fake decode node."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager, closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from types import SimpleNamespace

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.checkpoint.saved_model import identify_model
from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.net.http import serving
from kvrelay.protocol.directory import ModelCard
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import (
    Abort,
    NodeReport,
    Probe,
    Refused,
    RpcMessage,
    SequenceUpdate,
    SequenceUpdates,
    Submit,
)
from kvrelay.protocol.sampling_params import OPTIONS_REVISION, AuxOutputs
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.routing.roster import NodeRegistry
from kvrelay.router.serve import Router
from kvrelay.router.tenants.key_file import KeyFile
from kvrelay.settings import RouterSettings
from tests.support.background import in_background
from tests.support.cluster import Client, eventually
from tests.support.fakes import record

WORD = 300  # a token whose text is whole
NO_BOOTSTRAP = SimpleNamespace(url="", server_pid=None, read_members=None)
BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/generate": {"text": "a"},
}
_CHAT = BODIES["/v1/chat/completions"]
GENERATION_BODIES = BODIES | {
    "/v1/messages": _CHAT | {"max_tokens": 2},
    "/v1/responses": {"input": "a"},
    "/v1/embeddings": {"input": "a"},
    "/encode": {"text": "a"},
}


class FakeDecodeNode:
    """Stands in for `NodeLinks`. It decodes each message as a node would, and answers as `mode` says."""

    def __init__(self):
        self.mode = "answer"  # with a token or two; or "hold", or "full"
        self.submits, self.aborted, self.undecodable, self.asked = [], [], [], []
        self._ours, self._theirs = Envelopes("d"), Envelopes("router")
        self._rpc_handler, self._links = RpcHandler(), {"router": self}
        self._router, self.listeners = "router", []

    def join(self, other):
        """Makes this another router's link to the same node, as far as RPCs go."""
        self._rpc_handler, self._links, self._router = other._rpc_handler, other._links, f"router{len(other._links)}"
        self._links[self._router] = self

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
                pages, knows = PageCounts(1, 1, 0, 0, 0), {"revision": OPTIONS_REVISION, "stores_responses": True}
                self.tell(NodeReport(False, 0, 0, pages, Counters(), **knows))
            case [event] if isinstance(event.message, RpcMessage):
                received = Received(self._router, event.message)
                for answer in self._rpc_handler.serve(received, self._links, time.monotonic()):
                    self._links[answer.peer].tell(answer.message)
            case _:
                self.undecodable.append(message)
                self.tell(Refused(message.room, "the node cannot decode the message", 503))

    def tell(self, *messages):
        """From any thread. The router handles them all before it does anything else."""
        events = [Received("d", each) for each in messages]
        self.loop.call_soon_threadsafe(lambda: [listener(event) for event in events for listener in self.listeners])

    def rooms(self, count):
        eventually(lambda: len(self.submits) >= count)
        return [submit.room for submit in self.submits]


class RouterHarness(Client):
    def __init__(self, tokenizer, capacity=2304, max_tokens=2048, **flags):
        """`capacity` and `max_tokens` are the node's. `flags` are `RouterSettings`."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(self._listener.getsockname()[1])
        self.node = FakeDecodeNode()
        node_record = record("d", "decode", max_tokens, tokenizer=tokenizer.digest)
        self._record = msgspec.structs.replace(node_record, capacity=capacity)
        settings = RouterSettings(**flags)
        self.key_file = settings.key_file and KeyFile(settings.key_file, settings.admin_key)
        self.router = router = Router(
            model="tiny",
            tokenizer=tokenizer,
            settings=settings,
            registry=NodeRegistry(self.node),
            links=self.node,
            bootstrap=NO_BOOTSTRAP,
            on_loopback=True,
            key_file=self.key_file,
        )
        self.app, self.routes, self.catalog, own = router.app, router.routes, router.catalog, router.catalog.own
        self.dispatcher, self.processor, self.node_rpc = own.dispatcher, own.processor, own.node_rpc
        self.admission = router.admission
        self.metrics, self.observers = router.metrics, router.observers

    @contextmanager
    def running(self):
        with closing(self.observers), in_background(self._serving()):
            yield self

    @asynccontextmanager
    async def _serving(self):
        self.node.loop = asyncio.get_running_loop()
        self.dispatcher.registry.follow({"d": self._record})
        watching = self.key_file and asyncio.create_task(self.key_file.watch())
        async with serving(self.app, self._listener):
            yield
        if watching:
            watching.cancel()

    def add_model(self, name, folder, options="{}"):
        """Gives the running router a named model, and returns its node."""
        node, digest = FakeDecodeNode(), tokenizer_digest(folder)
        card = ModelCard(name, str(folder), options, digest, identify_model(folder))
        model = self.router.build_named_model(card, NodeRegistry(node), node, NO_BOOTSTRAP)
        node.loop, node_record = self.node.loop, record("d", "decode", 2048, tokenizer=digest)
        node.loop.call_soon_threadsafe(model.registry.follow, {"d": msgspec.structs.replace(node_record, card=card)})
        eventually(lambda: model.dispatcher.pairing.has_decode_nodes)
        self.catalog.named[name] = model
        return node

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

    def operations(self):
        """Each route's path with each of its methods."""
        return [(route.public_path, method) for route in self.routes for method in route.methods.split()]

    def settle(self):
        """Observers hear of a request only after its client has."""
        eventually(lambda: not self.metrics.in_flight)

    def assert_idle(self):
        eventually(
            lambda: self.admission.requests == self.admission.body_reader.held_bytes == self.metrics.in_flight == 0
        )
        assert [node.own_load for node in self.dispatcher.registry.nodes.values()] == [0]
        assert not self.node.undecodable


def submit_of(router, node, path, body):
    """What a generation route sends the node, which refuses it: so the route needs no answer of its own kind."""
    node.mode, before = "full", len(node.submits)
    status, reply = router.call(path, body)
    node.mode = "answer"
    assert status == 429 and len(node.submits) > before, reply
    return node.submits[-1]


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
    """Logprobs whose values say which position they belong to."""
    table = np.zeros(len(positions), wanted.row)
    for at, position in enumerate(positions):
        ranks = np.arange(wanted.top)
        table[at] = -position, -position - ranks / 4, [-position - 0.5] * len(wanted.ids), ranks + 10
    return table.tobytes()


def send_token(router, index, width, *, room=None, finish=None):
    """Token `index` of the last sequence's answer."""
    submit = router.node.submits[-1]
    length, aux_outputs = len(submit.prompt), None
    if wanted := submit.options and submit.options.outputs:
        aux_outputs = AuxOutputs(logprob_rows(wanted, [length + index] * wanted.logprobs))
        if not index and wanted.prompt_from:
            aux_outputs.prompt = logprob_rows(wanted, range(wanted.prompt_from, length))
        if wanted.states_from is not None:
            positions = np.arange(length + index - 1 if index else wanted.states_from, length + index, dtype=np.float32)
            aux_outputs.states = positions.repeat(width).tobytes()
    router.node.tell(
        SequenceUpdates([SequenceUpdate(room or submit.room, [WORD + index], 0, finish, None, aux_outputs)])
    )
