"""The router's ZeroMQ connections to its nodes, driven by the event loop: messages, RPCs and KV-cache events."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import TypeVar

import msgspec
import zmq

from kvrelay.net.auth import ClusterAuth
from kvrelay.net.sockets import Dialer, has_message, new_incarnation, new_socket, pending_messages, redial
from kvrelay.protocol.commands import Command, CommandResult, RankCommand
from kvrelay.protocol.directory import EventsAddress, NodeRecord
from kvrelay.protocol.envelopes import Envelopes
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import AbortByRid, Message, NodeReport, ReportRequest, RpcMessage, RpcReply
from kvrelay.protocol.pages import END_OF_REPLAY, BlockRemoved, BlockStored, KvEvent, KvEventBatch
from kvrelay.protocol.sessions import ReplicaList, SyncSessionReply
from kvrelay.protocol.stored_responses import ResponseReply
from kvrelay.router.membership import ReadMembers, SessionMembership
from kvrelay.router.routing.prefix_index import PrefixIndex
from kvrelay.router.routing.roster import NodeRegistry, NodeView

log = logging.getLogger(__name__)

RPC_TIMEOUT_SECONDS = 5.0
MAX_CONCURRENT_RPCS = 32  # A response may hold megabytes.

# A node sends a heartbeat each second. After this many ticks without a message, its socket is reconnected.
SILENT_TICKS = 10
_QUEUED_BATCHES = 256  # Per node. Batches dropped beyond this limit leave a gap, which a replay fills.
_TIME_SLICE_SECONDS = 0.001


_Response = TypeVar("_Response", SyncSessionReply, ReplicaList, ResponseReply, CommandResult)
RpcBuilder = Callable[[int], RpcMessage | Command]
_decode_batch = msgspec.msgpack.Decoder(KvEventBatch).decode


def new_room() -> int:
    """Returns a random id for one attempt. Nodes hear from several routers, which must not pick the same one."""
    return secrets.randbits(63) + 1


class NodeLinks:
    """One connection to each node. Every listener gets every message and disconnect."""

    def __init__(self, trust: ClusterAuth) -> None:
        self.listeners: list[Callable[[Received | Disconnected], None]] = []
        self._trust, self._envelopes = trust, Envelopes(new_incarnation())
        self._addresses: dict[str, str] = {}  # these three by incarnation
        self._links: dict[str, Dialer] = {}
        self._reported: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._loop = asyncio.get_running_loop()

    def dial(self, node: NodeRecord) -> None:
        """Records the node's address. The first message opens the connection."""
        self._addresses[node.incarnation] = node.address

    def send(self, node: str, message: Message) -> None:
        """The messages of one iteration of the event loop go together, as waking ZeroMQ's thread is costly."""
        if link := self._links.get(node) or self._open(node):
            if not link.queued:
                self._loop.call_soon(self._flush, node)
            link.queue(message)
        else:
            self._loop.call_soon(self._dispatch, Disconnected(node))

    def hang_up(self, node: str) -> None:
        del self._addresses[node]
        self._reported.pop(node, None)
        if link := self._links.pop(node, None):
            for socket in (link.socket, link.monitor):
                self._loop.remove_reader(socket.fileno())
            link.close()

    async def ask(self, nodes: list[str], question: ReportRequest) -> None:
        """Sends each node a message that it answers with a report, and waits up to `PROBE_SECONDS` for the reports."""
        answers = [self._reported[node] for node in nodes]
        for node, answer in zip(nodes, answers, strict=True):
            answer.clear()
            self.send(node, question)
        with suppress(TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                for answer in answers:
                    await answer.wait()

    def _flush(self, node: str) -> None:
        if (link := self._links.get(node)) and not link.flush():
            self._loop.call_soon(self._dispatch, Disconnected(node))
        # The socket's descriptor is edge-triggered, and a send may swallow an edge.
        self._loop.call_soon(self._read, node, Dialer.messages)

    def _open(self, node: str) -> Dialer | None:
        try:
            link = self._links[node] = Dialer(self._envelopes, self._trust, node, self._addresses[node])
        except zmq.ZMQError as error:  # clients may have taken all descriptors; the next probe tries again
            log.warning("cannot open a socket to %s: %s", self._addresses[node], error)
            return None
        self._loop.add_reader(link.socket.fileno(), self._read, node, Dialer.messages)
        self._loop.add_reader(link.monitor.fileno(), self._read, node, Dialer.receive)
        # A ZeroMQ socket signals nothing until it has been found empty.
        self._loop.call_soon(self._read, node, Dialer.receive)
        return link

    def _read(self, node: str, events: Callable[[Dialer], Iterator[Received | Disconnected]]) -> None:
        for event in list(events(self._links[node])) if node in self._links else ():
            self._dispatch(event)
            if isinstance(event, Received) and isinstance(event.message, NodeReport):
                self._reported[node].set()

    def _dispatch(self, event: Received | Disconnected) -> None:
        for listener in self.listeners:
            listener(event)


class NodeRpcClient:
    """RPCs to the nodes: admin commands, sessions, stored responses, and aborts by request id.

    Routers and their workers have nothing in common but the nodes, so any state that they share goes through here.
    """

    def __init__(
        self,
        registry: NodeRegistry,
        tokenizer: str,
        on_abort: Callable[[str | None], None],
        read_members: ReadMembers | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.membership, self.clock = SessionMembership(registry, tokenizer, read_members, clock), clock
        self._registry, self._tokenizer, self._on_abort = registry, tokenizer, on_abort
        self._call_ids, self._concurrency = count(), asyncio.Semaphore(MAX_CONCURRENT_RPCS)
        self._calls: dict[tuple[str, int], asyncio.Future[RpcReply | CommandResult | None]] = {}  # by node and call id

    @property
    def decode_nodes(self) -> list[NodeView]:
        """The decode nodes with our tokenizer. A lost node counts, unless its process is back with its sessions."""
        nodes = [node for node in self._registry.members if node.record.role == "decode"]
        back = {node.process for node in nodes if not node.lost}
        nodes = [node for node in nodes if not (node.lost and node.process in back)]
        return [node for node in nodes if node.record.fingerprint.tokenizer == self._tokenizer]

    @property
    def serving_decode_nodes(self) -> list[NodeView]:
        """Those that are expected to take work. Unlike `decode_nodes`, this takes no look at each node."""
        ranking = self._registry.rankings.get(self._tokenizer)
        return ranking.members if ranking else []

    def abort_everywhere(self, rid: str | None) -> None:
        """Aborts a request (with None, all requests) here and in the other routers, to which the nodes forward it."""
        self._on_abort(rid)
        for node in self.decode_nodes:
            self.notify(node, AbortByRid(rid))

    def notify(self, node: NodeView, rpc: RpcMessage) -> None:
        """Sends an RPC that has no response."""
        if self._is_reachable(node):
            self._registry.wire.send(node.name, rpc)

    async def broadcast_command(
        self, rank_command: RankCommand, seconds: float = RPC_TIMEOUT_SECONDS
    ) -> dict[NodeView, CommandResult]:
        """Runs a command on the nodes of both roles. A node that does not answer gets a result with an error."""
        nodes = [node for node in self._registry.members if node.listed or not node.lost]
        answers = await self.ask(nodes, lambda call: Command(call, rank_command), CommandResult, seconds)
        return {node: answers.get(node) or CommandResult(0, "it did not answer") for node in nodes}

    def start_command(self, node: NodeView, rank_command: RankCommand) -> asyncio.Future[CommandResult | None]:
        """Sends one node a command. The result is None if the connection breaks; cancel the future to stop waiting."""
        key, call = (node.name, next(self._call_ids)), asyncio.get_running_loop().create_future()
        if not node.lost:
            self._calls[key] = call
            call.add_done_callback(lambda _: self._calls.pop(key, None))
            self._registry.wire.send(node.name, Command(key[1], rank_command))
        return call

    async def ask(
        self,
        nodes: Iterable[NodeView],
        question: RpcBuilder,
        kind: type[_Response],
        seconds: float = RPC_TIMEOUT_SECONDS,
    ) -> dict[NodeView, _Response]:
        """Sends each node an RPC, which is built from the call id. Lost nodes and late responses are left out."""
        return await self.ask_each(dict.fromkeys(nodes, question), kind, seconds)

    async def ask_each(
        self, questions: Mapping[NodeView, RpcBuilder], kind: type[_Response], seconds: float = RPC_TIMEOUT_SECONDS
    ) -> dict[NodeView, _Response]:
        """Like `ask`, with a different RPC for each node."""
        async with self._concurrency:
            answers = await self._ask(questions, seconds)
        return {node: answer for node, answer in answers.items() if isinstance(answer, kind)}

    async def is_acknowledged(self, node: NodeView, question: RpcBuilder, seconds: float) -> bool:
        """Whether a node answers an RPC in time. The response is small, so the call waits for no other to end."""
        return (await self._ask({node: question}, seconds)).get(node) is not None

    def _is_reachable(self, node: NodeView) -> bool:
        return not node.lost and self._registry.nodes.get(node.name) is node

    async def _ask(self, questions: Mapping[NodeView, RpcBuilder], seconds: float) -> dict[NodeView, object]:
        call_id, loop = next(self._call_ids), asyncio.get_running_loop()
        calls = {node: loop.create_future() for node in questions if self._is_reachable(node)}
        try:
            for node, call in calls.items():
                self._calls[node.name, call_id] = call
                self._registry.wire.send(node.name, questions[node](call_id))
            if calls:
                await asyncio.wait(calls.values(), timeout=seconds)
        finally:
            for node in calls:
                self._calls.pop((node.name, call_id), None)
        return {node: call.result() for node, call in calls.items() if call.done()}

    def handle(self, event: Received | Disconnected) -> None:
        if isinstance(event, Disconnected):
            for key in [key for key in self._calls if key[0] == event.peer]:
                self._resolve(key, None)
        elif isinstance(message := event.message, AbortByRid):
            self._on_abort(message.rid)
        elif isinstance(message, RpcReply | CommandResult):
            self._resolve((event.sender, message.call), message)

    def _resolve(self, key: tuple[str, int], answer: RpcReply | CommandResult | None) -> None:
        if (call := self._calls.pop(key, None)) and not call.done():
            call.set_result(answer)


class KvEventFeed:
    """One node's KV events. The stream starts with a replay; live batches queue in their socket during a replay."""

    def __init__(
        self,
        node: str,
        address: EventsAddress,
        trust: ClusterAuth,
        index: PrefixIndex,
        wake: Callable[["KvEventFeed"], None],
    ) -> None:
        self._node, self._address, self._trust, self._index, self._wake = node, address, trust, index, wake
        self._loop = asyncio.get_running_loop()
        self._live = self._connect(zmq.SUB, address.live)
        self._live.subscribe(b"")
        self._replay: zmq.Socket[bytes] | None = None
        self._next = self._replayed = self._silent_ticks = 0
        self._request_replay()

    def has_news(self) -> bool:
        is_live = has_message(self._live)  # Always poll it, or its descriptor would keep signalling.
        return has_message(self._replay) if self._replay else is_live

    def take_one(self) -> None:
        if not (frames := next(pending_messages(self._replay or self._live), None)):
            return
        self._silent_ticks = 0
        try:
            _, number, payload = frames
            events = [] if number == END_OF_REPLAY else _decode_batch(payload).events
        except (ValueError, RecursionError) as error:
            log.warning("dropped a malformed KV event: %r", str(error))
            return
        if not self._replay:
            self._take_live(int.from_bytes(number, "big"), events)
        elif number == END_OF_REPLAY:  # Advance only now, so that half a snapshot does not pass for a whole one.
            self._next = self._replayed
            self._end_replay()
        else:
            self._replayed = int.from_bytes(number, "big") + 1
            self._apply(events)

    def tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks <= SILENT_TICKS:
            return
        if self._replay:
            self._request_replay()
        else:  # The first batch after reconnecting shows whether any were missed.
            self._silent_ticks = 0
            redial(self._live, self._address.live)
            self._wake(self)

    def close(self) -> None:
        self._end_replay()
        self._close_socket(self._live)

    def _take_live(self, number: int, events: list[KvEvent]) -> None:
        if number == self._next and events:  # A batch without events is a heartbeat.
            self._next += 1
            self._apply(events)
        elif number >= self._next:
            self._request_replay()

    def _apply(self, events: list[KvEvent]) -> None:
        for event in events:
            if isinstance(event, BlockStored):
                self._index.store(self._node, event.medium, event.block_hashes)
            elif isinstance(event, BlockRemoved):
                self._index.remove(self._node, event.medium, event.block_hashes)
            else:
                self._index.clear(self._node)

    def _request_replay(self) -> None:
        """Requests a replay, each time on a new socket, which no late response to an earlier request can reach."""
        self._end_replay()
        self._replayed, self._silent_ticks = self._next, 0
        with suppress(zmq.ZMQError):  # If the socket cannot be opened, the node's next heartbeat triggers another try.
            self._replay = self._connect(zmq.DEALER, self._address.replay)
            self._replay.send_multipart([b"", self._next.to_bytes(8, "big")], zmq.NOBLOCK)
        self._wake(self)  # A ZeroMQ socket signals nothing until it has been found empty.

    def _end_replay(self) -> None:
        if self._replay:
            self._close_socket(self._replay)
            self._replay = None

    def _connect(self, kind: int, address: str) -> "zmq.Socket[bytes]":
        socket = new_socket(kind, self._trust, ipv6="[" in address)
        socket.linger, socket.rcvhwm = 0, _QUEUED_BATCHES
        with suppress(zmq.ZMQError):  # The node's link fails in the same way, and logs it.
            socket.connect(address)
        self._loop.add_reader(socket.fileno(), self._wake, self)
        return socket

    def _close_socket(self, socket: "zmq.Socket[bytes]") -> None:
        self._loop.remove_reader(socket.fileno())
        socket.close()


class KvEventSubscriber:
    """Applies every node's KV-cache events to the prefix index, in time slices too short to stall streams."""

    def __init__(self, registry: NodeRegistry, trust: ClusterAuth) -> None:
        self._registry, self._trust = registry, trust
        self._feeds: dict[str, KvEventFeed] = {}
        self._must_resubscribe = False
        self._ready: dict[KvEventFeed, None] = {}  # an ordered set, served round-robin
        self._loop = asyncio.get_running_loop()

    def subscribe_to_new_nodes(self) -> None:
        """Call it after the registry has taken in a new directory."""
        nodes, self._must_resubscribe = self._registry.nodes, False
        for name in nodes.keys() - self._feeds.keys():
            if address := nodes[name].record.events:
                try:
                    self._feeds[name] = KvEventFeed(name, address, self._trust, self._registry.index, self._wake)
                except zmq.ZMQError:  # out of file descriptors
                    self._must_resubscribe = True

    def tick(self) -> None:
        """Call it after the registry's own tick, which is what removes nodes."""
        for name in self._feeds.keys() - self._registry.nodes.keys():
            self._ready.pop(self._feeds[name], None)
            self._feeds.pop(name).close()
        for stream in self._feeds.values():
            stream.tick()
        if self._must_resubscribe:
            self.subscribe_to_new_nodes()

    def close(self) -> None:
        self._ready.clear()
        while self._feeds:
            self._feeds.popitem()[1].close()

    def _wake(self, stream: KvEventFeed) -> None:
        if stream.has_news():
            if not self._ready:
                self._loop.call_soon(self._process_ready)
            self._ready[stream] = None

    def _process_ready(self) -> None:
        """Runs one time slice. A new router gets the whole cluster's cache contents at once, and must keep serving."""
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        while self._ready and time.monotonic() < deadline:
            stream = next(iter(self._ready))
            stream.take_one()
            del self._ready[stream]
            if stream.has_news():
                self._ready[stream] = None
        if self._ready:
            self._loop.call_soon(self._process_ready)
