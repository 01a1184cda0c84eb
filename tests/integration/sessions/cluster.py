"""Routers, decode nodes and a bootstrap server on virtual time, with the real logic of sessions in each."""

import asyncio
import contextvars
import random
import selectors
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from kvrelay.bootstrap.store import LEASE_SECONDS, MembershipHistory
from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.protocol.directory import Lease
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import NodeReport, Probe, RpcMessage
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.generation import sessions
from kvrelay.router.generation.session_replicas import SessionReplicas
from kvrelay.router.generation.sessions import SessionManager, SessionParams
from kvrelay.router.links import NodeRpcClient
from kvrelay.router.openai.responses.store import ResponseReplicas
from kvrelay.router.routing.roster import NodeRegistry
from tests.support.fakes import record

_PART = contextvars.ContextVar("part", default=None)
_report = partial(NodeReport, sequences=0, queued_tokens=0, pages=PageCounts(1, 1, 0, 0, 0), counters=Counters())
_decode = msgspec.msgpack.Decoder(RpcMessage).decode


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    """Time jumps to the next timer. The callbacks of a part that is frozen or dead are held back."""

    def __init__(self):
        super().__init__(_Clock())

    def time(self):
        return self._selector.now

    def call_soon(self, callback, *args, context=None):
        return super().call_soon(self._unless_frozen, callback, args, context=context)

    def call_at(self, when, callback, *args, context=None):
        return super().call_at(when, self._unless_frozen, callback, args, context=context)

    def _unless_frozen(self, callback, args):
        if (part := _PART.get()) and part.is_frozen:
            part.held_back.append((callback, args, contextvars.copy_context()))
        else:
            callback(*args)


class Part:
    def __init__(self, cluster, kind):
        self._tasks = []
        self.cluster, self.name = cluster, f"{kind}{next(cluster.numbers)}"
        self.is_frozen, self.is_dead, self.held_back = False, False, []
        self._offset = cluster.rng.uniform(0, 1e6)
        self.context = contextvars.copy_context()
        self.context.run(_PART.set, self)
        cluster.parts.append(self)

    def __repr__(self):
        return self.name

    def clock(self):
        return self.cluster.loop.time() + self._offset

    def start(self, coroutine):
        """The task is kept, as a test may drop its wake-up, and the garbage collector would then report it."""
        self._tasks.append(self.cluster.loop.create_task(coroutine, context=self.context.copy()))
        return self._tasks[-1]

    def freeze(self):
        self.is_frozen = True

    def kill(self):
        self.is_frozen = self.is_dead = True

    def resume(self):
        if not self.is_dead:
            self.is_frozen = False
            while self.held_back:
                callback, args, context = self.held_back.pop(0)
                self.cluster.loop.call_soon(callback, *args, context=context)


class Bootstrap(Part):
    """As the store in memory, it counts leases in ticks."""

    def __init__(self, cluster):
        super().__init__(cluster, "bootstrap")
        self.records, self._expiries, self._ticks, self._history = {}, {}, 0.0, MembershipHistory(self.clock())
        self.start(self._expire())

    @property
    def is_complete(self):
        return self._ticks >= LEASE_SECONDS

    def put(self, node):
        self.records[node.incarnation], self._expiries[node.incarnation] = node, self._ticks + LEASE_SECONDS
        self._history.note(self.records, self.clock())
        return True

    def remove(self, name):
        self.records.pop(name, None)
        self._history.note(self.records, self.clock())

    def stop(self):
        """In order, so the routers that can reach it are told."""
        for router in self.cluster.routers:
            if self.is_complete and self.cluster.reaches_bootstrap(router):
                self.cluster.deliver(self, router, lambda it: it.node_rpc.membership.note_outage(it.clock()), router)
        self.kill()

    def members(self):
        return self._history.members(self.is_complete, self.clock())

    async def _expire(self):
        while True:
            await asyncio.sleep(0.5)
            self._ticks += 0.5
            for name in [name for name in self.records if self._expiries[name] <= self._ticks]:
                self.remove(name)


class Node(Part):
    stores_responses = True

    def __init__(self, cluster):
        super().__init__(cluster, "node")
        self.is_draining, self.rpc_handler = False, RpcHandler(lambda: self._lease)
        self._begin(self.name)
        self.start(self._run())

    def ids(self):
        return set(self.rpc_handler._store.summaries(None, self.clock()))

    def release_memory(self):
        """The process goes on as another incarnation, with its sessions."""
        self._leave()
        self._begin(f"{self.name}-{next(self.cluster.numbers)}")

    def receive(self, router, incarnation, message):
        if incarnation != self.record.incarnation:
            answers = [Disconnected(incarnation)]
        elif isinstance(message, Probe):
            answers = [Received(incarnation, _report(self.is_draining, stores_responses=self.stores_responses))]
        else:
            sends = self.rpc_handler.serve(Received(router.name, message), [], self.clock())
            answers = [Received(incarnation, self.cluster.carried(send.message)) for send in sends]
        for answer in answers:
            self.cluster.deliver(self, router, router.receive, answer)

    def _begin(self, incarnation):
        self.record = msgspec.structs.replace(record(incarnation, "decode"), id=self.name)
        self._lease = Lease(incarnation, self.clock(), self.clock())
        self.cluster.incarnations[incarnation] = self
        self.rpc_handler.advance(self.clock())

    def _leave(self):
        self._lease = self._lease._replace(until=min(self._lease.until, self.clock()))
        if self.cluster.reaches_bootstrap(self):
            self.cluster.bootstrap.remove(self.record.incarnation)

    async def _run(self):
        while not self.is_draining or self.rpc_handler.is_needed(self.clock()):
            sent_at, own = self.clock(), self.record
            if await self.cluster.ask_bootstrap(self, Bootstrap.put, own) and own is self.record:
                self._lease = self._lease.renewed(self.clock(), sent_at + LEASE_SECONDS - 0.6)
            self.rpc_handler.advance(self.clock())
            await asyncio.sleep(1)
            self.rpc_handler.advance(self.clock())
        self._leave()
        self.kill()


class Router(Part):
    def __init__(self, cluster):
        super().__init__(cluster, "router")
        self.wall_clock_error = cluster.rng.randint(-(10**13), 10**13)  # up to some hours
        self.registry, self.asked = NodeRegistry(self), []
        self.node_rpc = NodeRpcClient(self.registry, "t", print, self._read_members, self.clock)
        self.sessions = SessionManager(SessionReplicas(self.node_rpc))
        self.responses = ResponseReplicas(self.node_rpc, seconds=600, api_key=None)
        for task in (self._watch(), self._probe(), SessionReplicas(self.node_rpc).repair_forever()):
            self.start(task)

    def open(self, name="s", timeout=3600):
        return self.start(self.sessions.open(name, timeout))

    def close(self, name="s"):
        return self.start(self.sessions.close([name]))

    def turn(self, rid, after=None, output=(), name="s", **params):
        """The task gives the history that the turn has continued."""

        async def take():
            branch = await self.sessions.branch(SessionParams(name, after, **params), [rid])
            await self.prepare_commit(branch, rid, output)()
            return branch.history

        return self.start(take())

    def prepare_commit(self, branch, rid, output):
        choice = SimpleNamespace(
            sequence_options=None, prompt=branch.history, tokens=list(output), sampling=SamplingParams(1)
        )
        return self.sessions.prepare_commit(branch, [choice], [rid])

    def dial(self, node):
        pass

    def hang_up(self, node):
        pass

    def send(self, incarnation, message):
        node = self.cluster.incarnations[incarnation]
        if not isinstance(message, Probe):
            message = self.cluster.carried(message)
            self.asked.append((node, message))
        if node.is_dead:
            self.cluster.deliver(node, self, self.receive, Disconnected(incarnation))
        else:
            self.cluster.deliver(self, node, node.receive, self, incarnation, message)

    def receive(self, event):
        if isinstance(event, Disconnected):
            if view := self.registry.nodes.get(event.peer):
                self.registry.lose(view, "has gone")
        elif view := self.registry.nodes.get(event.sender):
            self.registry.heard(view)
            if isinstance(event.message, NodeReport):
                self.registry.note(view, event.message)
        self.node_rpc.handle(event)

    def _read_members(self):
        return self.cluster.ask_bootstrap(self, Bootstrap.members)

    async def _watch(self):
        known = {}
        while True:
            if seen := await self.cluster.ask_bootstrap(self, lambda it: (dict(it.records), it.is_complete)):
                known = seen[0] if seen[1] else known | seen[0]
                self.registry.follow(known)
            await asyncio.sleep(self.cluster.rng.uniform(0.2, 1))

    async def _probe(self):
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            self.registry.probe()


class Cluster:
    def __init__(self, loop, seed):
        self.loop, self.rng, self.numbers = loop, random.Random(seed), count()
        self.parts, self.incarnations, self.traffic, self.latency = [], {}, Counter(), 0.001
        self._cut, self._queues = set(), defaultdict(deque)
        self.bootstrap = Bootstrap(self)

    @property
    def nodes(self):
        return [part for part in self.parts if isinstance(part, Node) and not part.is_dead]

    @property
    def routers(self):
        return [part for part in self.parts if isinstance(part, Router) and not part.is_dead]

    def holders(self, name="s"):
        return [node for node in self.nodes if name in node.ids()]

    async def add(self, nodes=0, routers=0):
        """Returns the new parts once they know each other."""
        parts = [*(Node(self) for _ in range(nodes)), *(Router(self) for _ in range(routers))]
        await asyncio.sleep(3)
        return parts

    def restart_bootstrap(self):
        self.bootstrap.kill()
        self.bootstrap = Bootstrap(self)

    def cut(self, some, others):
        self._cut |= {frozenset((one, other)) for one in some for other in others}

    def heal(self):
        self._cut.clear()
        for link in list(self._queues):
            self._flush(link)

    def is_cut(self, one, other):
        return frozenset((one, other)) in self._cut

    def reaches_bootstrap(self, part):
        return not (self.bootstrap.is_frozen or self.is_cut(part, self.bootstrap))

    async def ask_bootstrap(self, part, question, *args):
        """None if there is no answer."""
        await asyncio.sleep(self._delay())
        answer = question(self.bootstrap, *args) if self.reaches_bootstrap(part) else None
        await asyncio.sleep(self._delay())
        return answer

    def carried(self, message):
        data = msgspec.msgpack.encode(message)
        self.traffic.update(messages=1, bytes=len(data))
        return _decode(data)

    def deliver(self, sender, receiver, handler, *args):
        """In order. What is sent across a partition arrives when that heals."""
        self._queues[sender, receiver].append((handler, args))
        self.loop.call_later(self._delay(), self._flush, (sender, receiver), context=contextvars.Context())

    def _flush(self, link):
        queue = self._queues[link]
        while queue and not self.is_cut(*link):
            handler, args = queue.popleft()
            self.loop.call_soon(handler, *args, context=link[1].context.copy())

    def _delay(self):
        return self.latency * self.rng.random() ** 3


def simulate(scenario, nodes=3, routers=1, seed=0):
    """Runs `scenario(cluster)` on a cluster that has settled, and returns its result."""

    async def main():
        cluster = Cluster(asyncio.get_running_loop(), seed)
        rng = cluster.rng
        wall = SimpleNamespace(time_ns=lambda: 10**18 + int(cluster.loop.time() * 1e9) + _PART.get().wall_clock_error)
        draws = SimpleNamespace(
            randbits=rng.getrandbits, randbelow=rng.randrange, token_hex=lambda size: rng.randbytes(size).hex()
        )
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(sessions, time=wall, secrets=draws))
            stack.callback(_release, cluster)
            await cluster.add(nodes, routers)
            await asyncio.sleep(LEASE_SECONDS)
            return await scenario(cluster)

    with asyncio.Runner(loop_factory=_Loop) as runner:
        errors = []
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        result = runner.run(main())
    assert not errors
    return result


def _release(cluster):
    """The tasks of frozen and dead parts must run once more to end."""
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    for part in cluster.parts:
        part.is_dead = False
        part.resume()


async def status_of(task):
    """The HTTP status that the call would have."""
    with suppress(RequestError):
        await task
        return 200
    return task.exception().status
