"""A cluster on virtual time: routers, nodes, their shared directory, and a supervisor that restarts nodes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from random import Random

from chaos.sim.network import FaultyNetwork
from chaos.sim.node import SERVED, Node, Spec
from chaos.sim.router import Router
from chaos.sim.violation import Violation
from kvrelay.bootstrap.store import LEASE_SECONDS
from kvrelay.protocol.directory import NodeRecord, RoleName
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.protocol.pages import CacheChange
from kvrelay.sim.cluster import SimulatedEndpoint, VirtualClock


class World:
    def __init__(
        self, seed: int, silence_seconds: float = SILENCE_SECONDS, on_trace: Callable[[str], None] | None = None
    ) -> None:
        self.clock, self.rng = VirtualClock(on_trace), Random(seed)
        self.network = FaultyNetwork(self.clock, self.rng)
        self.silence_seconds = silence_seconds
        self.restart_seconds: float | None = None  # None leaves a node dead
        self.incarnations: dict[str, Node] = {}
        self.deaths: dict[str, float] = {}
        self.routers: list[Router] = []
        self.rooms: Iterator[int] = count(1)
        self.jobs_offered = 0  # to prefill nodes
        self.fetches = 0  # that prefill nodes have asked for
        self._leases: dict[str, float] = {}
        self._seen: dict[str, list[str]] = {}  # each router's and node's copy of the directory
        self._directory_back_at = 0.0
        self.clock.every(0.5, self._update_directory)

    def nodes(self, role: RoleName | None = None) -> list[Node]:
        """All live nodes, or with `role` those that serve the routers' model in that role."""
        alive = [node for node in self.incarnations.values() if node.alive]
        return [node for node in alive if (node.spec.role, node.spec.model) == (role, SERVED.model)] if role else alive

    def start(self, spec: Spec, host: str | None = None) -> Node:
        host = host or f"{spec.role[0]}{len(self.incarnations)}"
        node = Node(self, f"{host}.{len(self.incarnations)}", host, spec)
        self.incarnations[node.name] = node
        self.clock.trace("start", node.name, spec)
        return node

    def start_router(self, target_ttft: float | None = None) -> Router:
        self.routers.append(Router(self, f"r{len(self.routers)}", target_ttft))
        return self.routers[-1]

    def ended(self, node: Node) -> None:
        self.deaths[node.name] = self.clock.now
        if self.restart_seconds is not None:
            self.clock.after(self.restart_seconds, partial(self.start, node.spec, node.host))

    def publish_kv_events(self, node: str, changes: list[CacheChange]) -> None:
        for router in self.routers:
            router.publish_kv_events(node, changes)

    def stop_directory(self, seconds: float) -> None:
        self._directory_back_at = self.clock.now + seconds
        self.network.mark_disturbed(seconds, "bootstrap")

    def run_until(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = self.clock.now + seconds
        while not condition() and self.clock.now < deadline:
            self.clock.run(0.05)
        return bool(condition())

    def settle(self, seconds: float) -> None:
        """Runs until every request has ended and all its memory is released. Raises `Violation` after `seconds`."""
        routers = [router for router in self.routers if router.endpoint.process.alive]
        if not self.run_until(lambda: not any(router.waiting for router in routers), seconds):
            raise Violation(6, f"{sum(len(router.waiting) for router in routers)} requests wait for ever")
        if not self.run_until(lambda: not any(map(self._leak, self.nodes())), seconds):
            raise Violation(2, ", ".join(filter(None, map(self._leak, self.nodes()))))
        views = (view for router in routers for view in router.registry.nodes.values())
        if any(view.own_sequences or view.own_tokens or view.local_tokens or view.own_prompt_tokens for view in views):
            raise Violation(2, "a router counts load on a node that has none")

    def _leak(self, node: Node) -> str | None:
        """Only a write that has failed, or a writer that has vanished, may keep pages in quarantine."""
        pages = node.memory.counts()
        writers = [(room, node.checker.writer_of(room)) for room in node.checker.incoming]
        excused = [writer.vanished or (writer.alive and room in writer.ranks.timed_out) for room, writer in writers]
        is_held = any(counts and counts.usage for counts in (pages, node.memory.state_counts()))
        if node.role.sequences or node.role.handoffs.outgoing.rooms or not all(excused) or (not excused and is_held):
            return f"{node.name} is left with {node.role.sequences} sequences and {pages}"
        return None

    def _update_directory(self) -> None:
        now = self.clock.now
        if now < self._directory_back_at:
            self._leases = dict.fromkeys(self._leases, now + LEASE_SECONDS)
            return
        for node in self.nodes():
            if self._reaches_directory(node.endpoint):
                self._leases[node.name] = now + LEASE_SECONDS
        self._leases = {name: expiry for name, expiry in self._leases.items() if expiry > now}
        records = {name: self.incarnations[name].record for name in self._leases}
        for node in self.nodes():
            self._send_directory(node.endpoint, node.peers.update, records)
        for router in self.routers:
            self._send_directory(router.endpoint, router.registry.follow, records)

    def _send_directory(
        self, part: SimulatedEndpoint, follow: Callable[[dict[str, NodeRecord]], None], records: dict[str, NodeRecord]
    ) -> None:
        if self._reaches_directory(part) and self._seen.get(part.name) != list(records):
            self._seen[part.name] = list(records)
            self.clock.after(self.rng.random() * 0.4, partial(follow, records), part.process)

    def _reaches_directory(self, part: SimulatedEndpoint) -> bool:
        return part.process.frozen_until <= self.clock.now and not self.network.is_cut(part.host, "bootstrap")
