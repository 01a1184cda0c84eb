"""A router's real HTTP server and dispatcher on a thread of the test's process, with a stand-in decode node."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager, closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from itertools import count
from types import SimpleNamespace

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.decode_node.desk import Desk
from kvrelay.net.http import serving
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.errands import Errand
from kvrelay.protocol.events import Received
from kvrelay.protocol.figures import Counters, PageCounts
from kvrelay.protocol.messages import Abort, Probe, Refused, Report, Submit, Update, Updates
from kvrelay.router.api import adapter_routes, flushing, pause_routes, tuning_routes
from kvrelay.router.api.admin import Admin
from kvrelay.router.api.app import build_app
from kvrelay.router.api.cluster import ClusterRoutes
from kvrelay.router.api.commands import Commands
from kvrelay.router.api.intake import Intake
from kvrelay.router.api.logging_route import LoggingRoute
from kvrelay.router.api.visits import Visits
from kvrelay.router.api.weight_routes import WeightRoutes
from kvrelay.router.commands.adapters import AdapterChanges
from kvrelay.router.commands.control import Control
from kvrelay.router.desks import Desks
from kvrelay.router.observe.metrics import RouterMetrics
from kvrelay.router.observe.observers import Observers
from kvrelay.router.requests.service import Service
from kvrelay.router.routing.dispatch import Dispatcher
from kvrelay.router.routing.roster import Roster
from kvrelay.settings import RouterSettings
from tests.support.cluster import Client, eventually
from tests.support.fakes import record
from tests.support.loops import in_background

WORD = 300  # a token whose text is whole
BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/generate": {"text": "a"},
}


class Node:
    """The router's `Wire`. It decodes each message as a node would, and answers as `mode` says."""

    def __init__(self):
        self.mode = "answer"  # with a token or two; or "hold", or "full"
        self.submits, self.aborted, self.undecodable, self.asked = [], [], [], []
        self._ours, self._theirs = Envelopes("d"), Envelopes("router")
        self._desk = Desk()

    def dial(self, node):
        pass

    async def ask(self, nodes, question):
        self.asked += [(node, question) for node in nodes]

    def send(self, node, message):
        match self._ours.open("router", self._theirs.wrap(node, message)):
            case [Received(message=Submit(room) as submit)] if submit == message:
                self.submits.append(submit)
                if self.mode == "answer":
                    self.tell(Updates([Update(room, [WORD, 200][: submit.sampling.max_new_tokens], 0, "length")]))
                elif self.mode == "full":
                    self.tell(Refused(room, "the queue is full", 429))
            case [Received(message=Abort(room))]:
                self.aborted.append(room)
            case [Received(message=Probe())]:
                self.tell(Report(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters()))
            case [event] if isinstance(event.message, Errand):
                self.tell(*(answer.message for answer in self._desk.serve(event, [], time.monotonic())))
            case _:
                self.undecodable.append(message)
                self.tell(Refused(message.room, "the node cannot decode the message", 503))

    def tell(self, *messages):
        """From any thread. The router handles them all before it does anything else."""
        events, parts = [Received("d", each) for each in messages], (self.dispatcher, self.desks)
        self.loop.call_soon_threadsafe(lambda: [part.handle(event) for event in events for part in parts])

    def rooms(self, count):
        eventually(lambda: len(self.submits) >= count)
        return [submit.room for submit in self.submits]


class Door(Client):
    def __init__(
        self, tokenizer, api_key=None, admin_key=None, max_requests=100, capacity=2304, max_tokens=2048, **flags
    ):
        self._listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(self._listener.getsockname()[1])
        self.node = Node()
        self.dispatcher = Dispatcher(Roster(self.node), tokenizer.digest, 4, count(1).__next__, time.monotonic)
        self.metrics = RouterMetrics(self.dispatcher)
        self.observers = Observers(RouterSettings(**flags), tokenizer.decode)
        self.intake = Intake(max_requests, Visits(self.metrics, self.observers.all))
        self._record = msgspec.structs.replace(
            record("d", "decode", max_tokens, tokenizer=tokenizer.digest), capacity=capacity
        )
        bootstrap, admin = SimpleNamespace(url="", server_pid=None), Admin(admin_key, True)
        cluster = ClusterRoutes(self.dispatcher, self.node, bootstrap, self.metrics, 0, admin)
        routes = [*cluster.routes(), *LoggingRoute(self.observers, admin).routes()]
        routes += flushing.routes(self.dispatcher.roster, self.node, admin)
        self.desks = Desks(self.dispatcher.roster, tokenizer.digest, self.intake.abort)
        changes = AdapterChanges(self.dispatcher.roster, self.node, self.desks, None)
        routes += adapter_routes.routes(changes, "tiny", admin)
        commands = Commands(Control(self.dispatcher.roster, self.node, self.desks, None), admin)
        routes += [*pause_routes.routes(commands), *WeightRoutes(commands).routes(), *tuning_routes.routes(commands)]
        self.service = service = Service("tiny", tokenizer, self.dispatcher, RouterSettings(**flags))
        self.app = build_app(service, self.intake, self.desks, routes, api_key, admin)

    @contextmanager
    def running(self):
        with closing(self.observers), in_background(self._serving()):
            yield self

    @asynccontextmanager
    async def _serving(self):
        self.node.loop, self.node.dispatcher, self.node.desks = asyncio.get_running_loop(), self.dispatcher, self.desks
        self.dispatcher.roster.follow({"d": self._record})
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
        eventually(lambda: self.intake.requests == self.intake.uploads.held_bytes == self.metrics.in_flight == 0)
        assert [node.own_load for node in self.dispatcher.roster.nodes.values()] == [0]
        assert not self.node.undecodable


def scrape(client, query=""):
    """Values by `name{label values}`, less the prefix."""
    with client.open(f"/metrics{query}") as reply:
        samples = [each for family in text_string_to_metric_families(reply.read().decode()) for each in family.samples]
    names = [each.name + ("{" + ",".join(each.labels.values()) + "}" if each.labels else "") for each in samples]
    assert len(set(names)) == len(names)
    return {name.removeprefix("kvrelay_"): each.value for name, each in zip(names, samples, strict=True)}


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def reply_on(line):
    response = HTTPResponse(line)
    response.begin()
    return response
