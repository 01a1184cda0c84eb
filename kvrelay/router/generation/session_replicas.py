"""Session replication: keeps each session on two decode nodes, and makes sure that a closed one never returns."""

import asyncio
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from http import HTTPStatus
from itertools import islice
from math import inf
from typing import TypeVar

from msgspec.structs import replace

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.sessions import (
    CLOSE_SECONDS,
    MAX_IDLE_SECONDS,
    NO_SURVIVOR,
    HistoryQuery,
    ListReplicas,
    ReplicaList,
    RevalidateReplicas,
    Session,
    SessionSummary,
    SyncSession,
    SyncSessionReply,
    TombstoneEvidence,
    TurnTree,
    Verdict,
    size_of,
)
from kvrelay.router.links import MAX_CONCURRENT_RPCS, RPC_TIMEOUT_SECONDS, NodeRpcClient
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.tenants.tenant import current_tenant

T = TypeVar("T")

REPLICATION_FACTOR = 2

_MAX_CACHED_LOCATIONS = 2**14
_POLL_SECONDS = 1.0
_OUTAGE_NOTICE_SECONDS = 10.0  # a router notices an outage within this time after the nodes' leases end
_SUMMARY_ONLY = HistoryQuery()


class SessionInDoubt(RequestError):
    """A session's state is unknown for now. Worth a retry, as nodes may soon answer again or leave the directory."""


def in_doubt(what: str) -> SessionInDoubt:
    cause = "a decode node or the bootstrap server does not answer, or has only just come back"
    return SessionInDoubt(f"it is not known {what}: {cause}", HTTPStatus.SERVICE_UNAVAILABLE)


@dataclass(frozen=True, slots=True)
class SessionLookup:
    """What the decode nodes have answered about one session id."""

    answers: dict[NodeView, SyncSessionReply]  # from every node that answered
    holders: dict[NodeView, SessionSummary]  # the replicas of the open session, if there is one
    is_conclusive: bool  # every node asked has answered, and no replica in doubt is left undecided

    @property
    def opened(self) -> int | None:
        return next((summary.opened for summary in self.holders.values()), None)

    @property
    def current(self) -> list[NodeView]:
        """The holders whose replicas are up to date: they have had room for every change."""
        return [node for node in self.holders if not self.answers[node].is_full]

    def has_turn(self, nodes: Iterable[NodeView]) -> bool:
        return any((excerpt := self.answers[node].excerpt) and excerpt.digest is not None for node in nodes)


@dataclass(frozen=True, slots=True)
class _Location:
    """Where a session's replicas were last seen."""

    opened: int  # the generation, which distinguishes sessions that reuse an id
    holders: dict[NodeView, int]  # each with its `delistings` at the time

    @property
    def is_current(self) -> bool:
        """Whether every holder has stayed in the directory. One that has left it may have missed turns."""
        return all(node.available and node.listed and node.delistings == then for node, then in self.holders.items())


class SessionReplicas:
    """Finds a session's replicas, and keeps `REPLICATION_FACTOR` of them on the decode nodes.

    A first lookup asks every node, so a session is found wherever it is. Later turns ask only the nodes that had it.
    Rendezvous hashing of the id picks the nodes for new replicas. A whole session is sent only to make a new replica,
    or to merge replicas that differ.
    """

    def __init__(self, node_rpc: NodeRpcClient) -> None:
        self.fencing, self._node_rpc = SessionFencing(node_rpc), node_rpc
        self._locations = OrderedDict[str, _Location]()  # by id, the most recently used last
        self._repair_at = inf
        self._evacuated: set[NodeView] = set()  # draining nodes whose sessions have been copied elsewhere

    async def find(self, name: str, query: HistoryQuery = _SUMMARY_ONLY, is_use: bool = False) -> SessionLookup:
        """Looks a session up on every decode node. `is_use` restarts its idle timeout."""
        found = await self._find(self._node_rpc.decode_nodes, name, query, is_use)
        self._remember(name, found.opened, found.holders)
        return found

    async def find_for_turn(self, name: str, query: HistoryQuery) -> SessionLookup:
        """Looks a session up on its last holders, and on all nodes if a holder is behind or none has the turn."""
        if (last := self._locations.get(name)) and last.is_current:
            self._locations.move_to_end(name)
            found = await self._find(list(last.holders), name, query, is_use=True)
            if found.opened == last.opened and len(found.current) == len(last.holders) and found.has_turn(last.holders):
                return found
        return await self.find(name, query, is_use=True)

    async def read_merged(self, name: str, found: SessionLookup) -> TurnTree:
        """The whole session, merged from the replicas of all holders."""
        again = await self._find(list(found.holders), name, None)
        if again.opened != found.opened:
            raise in_doubt(f"what {name!r} holds")
        return TurnTree.of(*filter(None, (again.answers[node].session for node in again.holders)))

    async def list_all(self) -> tuple[dict[str, dict[NodeView, SessionSummary]], bool]:
        """The replicas of all sessions by id, and whether every node has answered."""
        nodes, replicas = self._node_rpc.decode_nodes, defaultdict[str, dict[NodeView, SessionSummary]](dict)
        answers = await self._node_rpc.ask(nodes, ListReplicas, ReplicaList)
        for node, answer in answers.items():
            summaries = answer.summaries or (TurnTree(opened, 0).summary(0) for opened in answer.opened.values())
            for name, summary in zip(answer.opened, summaries, strict=False):
                replicas[name][node] = summary
        return replicas, len(answers) == len(nodes)

    async def create(self, name: str, session: Session) -> None:
        """Writes the first replicas of a session."""
        candidates, written = self._candidates(name, ()), dict[NodeView, SyncSessionReply]()
        sync = partial(_write_of(name, session, session.idle_seconds), is_new=True)
        while candidates and (missing := self._num_missing(_merged(written))):
            clocks = await self._node_rpc.ask(
                candidates[:missing], partial(SyncSession, id=name, query=_SUMMARY_ONLY), SyncSessionReply
            )
            written |= await self._write(sync, clocks)
            del candidates[:missing]
        _check_stored(written)
        self._remember(name, session.opened, _merged(written))

    async def add(self, name: str, change: Session, parent: tuple[str | None, int], holders: list[NodeView]) -> None:
        """Sends a change to the holders. If too few replicas have it then, the whole session is replicated again."""
        sync = partial(_write_of(name, change, change.idle_seconds), parent=parent)
        merged = _merged(await self._node_rpc.ask(holders, sync, SyncSessionReply))
        if merged and len(merged) == len(holders) and not self._num_missing(merged):
            return
        found = await self.find(name)
        if any(node in found.holders for node in merged):
            with suppress(RequestError):  # the turn is stored, and the next turn retries the repair
                await self._repair(name, found)
        elif found.opened == change.opened:
            await self._repair(name, found, change)
        elif not found.holders and not found.is_conclusive:
            raise in_doubt(f"whether {name!r} is open")

    async def repair_forever(self) -> None:
        """Restores the replication factor whenever nodes have joined or left. Runs until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch_membership())
            group.create_task(self._poll_nodes())
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                if self._node_rpc.clock() >= self._repair_at:
                    self._repair_at = inf
                    await self._repair_all()

    async def _watch_membership(self) -> None:
        """Notices changes of membership. Never awaits a node, so a pause seen here is a pause of the whole router."""
        known: object = None
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            self._node_rpc.membership.watch()
            if (state := ({node for node in self._node_rpc.decode_nodes if node.available}, self._draining())) != known:
                known, self._repair_at = state, -inf

    async def _poll_nodes(self) -> None:
        """Revalidates the replicas of nodes that have rejoined, and holds a draining node until its own are copied."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            nodes, read_at = self._node_rpc.decode_nodes, self._node_rpc.clock()
            ready = sum(node.available for node in nodes)
            stay = {node: ready > node.available and node not in self._evacuated for node in nodes}
            calls = {node: partial(ListReplicas, ids=[], stay=stay[node]) for node in nodes}
            answers = await self._node_rpc.ask_each(calls, ReplicaList, _POLL_SECONDS)
            if await self.fencing.revalidate(answers, read_at, _POLL_SECONDS):
                self._repair_at = -inf
            await self.fencing.follow_outage(answers, _POLL_SECONDS)

    async def _repair_all(self) -> None:
        async def repair_one(name: str) -> None:
            with suppress(RequestError):
                await self._repair(name, await self.find(name))

        draining = self._draining()
        replicas, _ = await self.list_all()
        degraded = [name for name, each in replicas.items() if self._num_missing(each) or _differ(each.values())]
        await _gather_in_batches(map(repair_one, degraded))
        self._evacuated = draining
        if degraded:  # a node may have been full, or have had a tombstone that was too recent
            self._repair_at = min(self._repair_at, self._node_rpc.clock() + 2 * CLOSE_SECONDS)

    async def _repair(self, name: str, found: SessionLookup, change: Session | None = None) -> None:
        """Writes the whole session, with `change`, to its holders and to one more node for each missing replica."""
        if not found.holders:
            return
        size = max(size_of(each.names, each.tokens, each.media_bytes) for each in found.holders.values())
        with_room = {node for node, answer in found.answers.items() if answer.available_bytes > size}
        candidates = [node for node in self._candidates(name, found.holders) if node in with_room]
        can_catch_up = with_room.intersection(found.holders).difference(found.current)
        differ = _differ(found.holders[node] for node in found.current)
        if not (change or differ or can_catch_up or (candidates and self._num_missing(found.current))):
            return
        tree, seconds = await self.read_merged(name, found), max(each.seconds for each in found.holders.values())
        if change:
            tree.apply(tree.plan(change))
            seconds = change.idle_seconds
        sync = _write_of(name, tree.session(), seconds)
        written = await self._write(sync, {node: found.answers[node] for node in found.holders})
        while candidates and (missing := self._num_missing(_merged(written))):
            written |= await self._write(sync, {node: found.answers[node] for node in candidates[:missing]})
            del candidates[:missing]
        self._remember(name, tree.opened, {*found.holders, *_merged(written)})
        _check_stored(written)

    async def _find(
        self, nodes: list[NodeView], name: str, query: HistoryQuery | None, is_use: bool = False
    ) -> SessionLookup:
        read_at = self._node_rpc.clock()
        answers = await self._node_rpc.ask(
            nodes, partial(SyncSession, id=name, is_use=is_use, query=query), SyncSessionReply
        )
        replicas = {node: summary for node, answer in answers.items() if (summary := _summary_of(answer))}
        is_conclusive = 0 < len(nodes) == len(answers)
        still_open = {summary.opened for summary in replicas.values() if summary.doubt is None}
        if replicas and not still_open:
            doubts = [(summary.opened, summary.doubt or 0.0) for summary in replicas.values()]
            evidence, _ = await self.fencing.gather_evidence([name], read_at, max(doubt for _, doubt in doubts))
            verdicts = [(opened, evidence.verdict(name, opened, doubt)) for opened, doubt in doubts]
            still_open = {opened for opened, verdict in verdicts if verdict is Verdict.OPEN}
            is_conclusive &= bool(still_open) or all(verdict is Verdict.CLOSED for _, verdict in verdicts)
        opened = min(still_open, default=None)  # a later one is a losing attempt to open the same id
        holders = {node: summary for node, summary in replicas.items() if summary.opened == opened}
        return SessionLookup(answers, holders, is_conclusive)

    async def _write(
        self, sync: "partial[SyncSession]", earlier: dict[NodeView, SyncSessionReply]
    ) -> dict[NodeView, SyncSessionReply]:
        """Writes to the nodes in `earlier`. A node that does not report merges is judged by the replica it returns."""
        calls = {node: partial(sync, as_of=answer.clock) for node, answer in earlier.items()}
        written = await self._node_rpc.ask_each(calls, SyncSessionReply)
        for node, answer in written.items():
            if answer.clock is None and (theirs := _summary_of(answer)) and not answer.is_full:
                written[node] = replace(answer, is_merged=theirs.opened == sync.keywords["session"].opened)
        return written

    def _draining(self) -> set[NodeView]:
        return {node for node in self._node_rpc.decode_nodes if node.report and node.report.draining}

    def _candidates(self, name: str, holders: Iterable[NodeView]) -> list[NodeView]:
        """The nodes that could take a new replica, in order of preference."""
        available = {node for node in self._node_rpc.decode_nodes if node.available}
        return preferred_order(name, available.difference(holders), holders)

    def _num_missing(self, holders: Iterable[NodeView]) -> int:
        """The number of replicas that are missing."""
        lasting = sum(node.available for node in holders)
        if lasting >= REPLICATION_FACTOR:
            return 0
        available = sum(node.available for node in self._node_rpc.decode_nodes)
        return max(0, min(REPLICATION_FACTOR, available) - lasting)

    def _remember(self, name: str, opened: int | None, holders: Iterable[NodeView]) -> None:
        self._locations.pop(name, None)
        if opened is not None and all(node.listed for node in holders):
            self._locations[name] = _Location(opened, {node: node.delistings for node in holders})
            if len(self._locations) > _MAX_CACHED_LOCATIONS:
                self._locations.popitem(last=False)


class SessionFencing:
    """Closes sessions for good, and decides whether a replica in doubt is still open. See `Tombstones`."""

    def __init__(self, node_rpc: NodeRpcClient) -> None:
        self._node_rpc = node_rpc

    async def close(self, names: list[str] | None, closed: set[str]) -> bool:
        """Closes these sessions, or all if None, and adds the ids that were open to `closed`.

        Returns whether they are certain never to be served again.
        """
        began, nodes = self._node_rpc.clock(), self._node_rpc.decode_nodes
        answers = await self._node_rpc.ask(nodes, partial(ListReplicas, ids=names, survivor=NO_SURVIVOR), ReplicaList)
        replicas = _replicas_in(answers, names)
        closed.update(name for _, name, _ in replicas)
        return await self.drop(replicas) and await self._has_reached_all(nodes, answers, began)

    async def claim(self, name: str, opened: int, clocks: Mapping[NodeView, float | None]) -> bool:
        """Claims an id for a session whose replicas are in place. Returns whether no other session can have that id."""
        began, nodes = self._node_rpc.clock(), self._node_rpc.decode_nodes
        list_replicas = partial(ListReplicas, ids=[name], survivor=opened)
        answers = await self._node_rpc.ask_each(
            {node: partial(list_replicas, as_of=clock) for node, clock in clocks.items()}, ReplicaList
        )
        generations = {generation for _, _, generation in _replicas_in(answers, [name])}
        return generations == {opened} and await self._has_reached_all(nodes, answers, began)

    async def drop(self, replicas: Iterable[tuple[NodeView, str, int]]) -> bool:
        """Deletes replicas, each given as (node, id, generation). Returns whether every node has answered."""

        async def drop_one(node: NodeView, name: str, opened: int) -> bool:
            closed = Session(opened, MAX_IDLE_SECONDS, is_closed=True)
            sync = partial(SyncSession, id=name, session=closed, query=_SUMMARY_ONLY)
            return bool(await self._node_rpc.ask([node], sync, SyncSessionReply))

        return all(await _gather_in_batches(drop_one(*replica) for replica in replicas))

    async def revalidate(self, answers: dict[NodeView, ReplicaList], read_at: float, seconds: float) -> bool:
        """Sends the tombstone evidence to the nodes that have replicas in doubt. Returns whether there are any."""
        statuses = {node: answer.status for node, answer in answers.items() if answer.status}
        doubts = {node: status.doubt for node, status in statuses.items() if status.doubt is not None}
        if doubts:
            evidence, has_directory = await self.gather_evidence([], read_at, max(doubts.values()), seconds)
            for node in doubts if has_directory else ():  # otherwise this router may not know of every node
                self._node_rpc.notify(node, RevalidateReplicas(statuses[node].clock, evidence))
        return bool(doubts)

    async def follow_outage(self, latest: dict[NodeView, ReplicaList], seconds: float) -> None:
        """Tracks an outage of the bootstrap server from the nodes' latest answers.

        Once no node has a lease and all have the same tombstones, losing any one of them loses no tombstone.
        """
        node_rpc, membership, nodes = self._node_rpc, self._node_rpc.membership, self._node_rpc.decode_nodes
        membership.note_leases(node.name for node, answer in latest.items() if _has_lease(answer))
        # A snapshot ends the outage for the nodes that the server knows.
        if membership.in_outage and await membership.snapshot():
            return
        is_new = any(node.name not in membership.in_outage for node in nodes)
        if not (is_new and _is_outage(nodes, latest) and all(answer.status for answer in latest.values())):
            return
        list_replicas = partial(ListReplicas, ids=[], tombstone_seconds=_OUTAGE_NOTICE_SECONDS)
        answers = await node_rpc.ask(nodes, list_replicas, ReplicaList, seconds)
        distinct_tombstones = {frozenset(answer.survivors.items()) for answer in answers.values()}
        if _is_outage(node_rpc.decode_nodes, answers) and len(distinct_tombstones) == 1:
            membership.note_outage(node_rpc.clock() - min(answer.tombstone_seconds for answer in answers.values()))

    async def gather_evidence(
        self, names: list[str], read_at: float, doubt: float, seconds: float = RPC_TIMEOUT_SECONDS
    ) -> tuple[TombstoneEvidence, bool]:
        """The tombstone evidence for replicas read at `read_at`, and whether the bootstrap server has answered.

        The tombstones are complete since any answering node began its lease. They are also complete since a time from
        which every decode node is present to answer, by the bootstrap server's history or by this router's own.
        """
        node_rpc, nodes = self._node_rpc, self._node_rpc.decode_nodes
        age = doubt + node_rpc.clock() - read_at + 2 * RPC_TIMEOUT_SECONDS  # includes time for the calls below
        answers = await node_rpc.ask(
            nodes, partial(ListReplicas, ids=names, tombstone_seconds=age), ReplicaList, seconds
        )
        now, directory = node_rpc.clock(), await node_rpc.membership.snapshot()

        present = {node.name for node in answers}
        survivors, by_one_node = defaultdict[int, set[int]](set), inf
        for answer in answers.values():
            for key, survivor in answer.survivors.items():
                survivors[key].add(survivor)
            if status := answer.status:
                present.update(status.incarnations)
                if status.leased_seconds is not None:
                    by_one_node = min(by_one_node, now - min(status.leased_seconds, answer.tombstone_seconds))

        silent = {node.name for node in node_rpc.decode_nodes if node not in answers}
        if directory:  # they may have found a server that this router cannot reach
            silent.difference_update(node_rpc.membership.in_outage)
        by_all_nodes = inf if silent else node_rpc.membership.watch()
        if directory:
            by_all_nodes = min(by_all_nodes, directory.history_since) if directory.listed <= present else inf
            by_all_nodes = max([by_all_nodes, *(time for name, time in directory.departed if name not in present)])
        by_all_nodes = max([by_all_nodes, *(now - answer.tombstone_seconds for answer in answers.values())])
        return TombstoneEvidence(read_at - min(by_one_node, by_all_nodes), dict(survivors)), directory is not None

    async def _has_reached_all(self, nodes: list[NodeView], answers: dict[NodeView, ReplicaList], began: float) -> bool:
        """Whether every silent node is out of the directory, and therefore knows that its replicas are in doubt."""
        directory = await self._node_rpc.membership.snapshot()
        if self._node_rpc.clock() - began > CLOSE_SECONDS:
            return False
        if directory is None:
            return _is_outage(nodes, answers)
        has_leased_node = any(answer.status is None or _has_lease(answer) for answer in answers.values())
        return directory.is_complete and has_leased_node and set() < directory.listed <= {node.name for node in answers}


def _write_of(name: str, session: Session, seconds: float) -> "partial[SyncSession]":
    """A tenant's own writes are held to its share of a node. Repairs in the background are not."""
    has_tenant = current_tenant.get() is not None
    return partial(SyncSession, id=name, session=session, seconds=seconds, query=_SUMMARY_ONLY, has_tenant=has_tenant)


def _summary_of(answer: SyncSessionReply) -> SessionSummary | None:
    """The summary of a node's replica, computed here for a node that sends only whole sessions."""
    if answer.summary is None and answer.session and not answer.session.is_closed:
        return TurnTree.of(answer.session).summary(answer.seconds)
    return answer.summary


def _merged(written: dict[NodeView, SyncSessionReply]) -> list[NodeView]:
    return [node for node, answer in written.items() if answer.is_merged]


def _check_stored(written: dict[NodeView, SyncSessionReply]) -> None:
    if _merged(written):
        return
    if written and all(answer.is_full for answer in written.values()):
        raise RequestError("the decode nodes have no more room for the session", HTTPStatus.TOO_MANY_REQUESTS)
    raise SessionInDoubt("no decode node is there to keep the session", HTTPStatus.SERVICE_UNAVAILABLE)


def _differ(summaries: Iterable[SessionSummary]) -> bool:
    return len({summary.digest for summary in summaries}) > 1


def preferred_order(name: str, nodes: Iterable[NodeView], holders: Iterable[NodeView] = ()) -> list[NodeView]:
    """By rendezvous hash, but a further part of one data-parallel node comes last, as those parts fail together."""
    taken, earlier = Counter(each.record.whole_node for each in holders), {}
    for node in sorted(nodes, key=partial(rendezvous_hash, name)):
        earlier[node] = taken[node.record.whole_node]
        taken[node.record.whole_node] += 1
    return sorted(earlier, key=earlier.__getitem__)


def rendezvous_hash(name: str, node: NodeView) -> bytes:
    """A node's rendezvous hash for a session or a stored response, on which all routers agree."""
    return blake2b(f"{node.name}{name}".encode(), digest_size=8).digest()


async def _gather_in_batches(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits the calls a few at a time, which leaves RPC slots free for the turns of other sessions."""
    results, pending = list[T](), iter(calls)
    while batch := list(islice(pending, MAX_CONCURRENT_RPCS // 2)):
        results += await asyncio.gather(*batch)
    return results


def _has_lease(answer: ReplicaList) -> bool:
    return answer.status is not None and answer.status.leased_seconds is not None


def _is_outage(nodes: list[NodeView], answers: dict[NodeView, ReplicaList]) -> bool:
    """Whether the bootstrap server is down, and not just unreachable from here: no node has a lease either."""
    return bool(answers) and answers.keys() >= set(nodes) and not any(map(_has_lease, answers.values()))


def _replicas_in(answers: dict[NodeView, ReplicaList], names: list[str] | None) -> list[tuple[NodeView, str, int]]:
    wanted = set(names or ())
    replicas = ((node, name, opened) for node, answer in answers.items() for name, opened in answer.opened.items())
    return [(node, name, opened) for node, name, opened in replicas if names is None or name in wanted]
