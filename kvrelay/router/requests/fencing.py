"""Ends sessions for good, and finds out whether a copy in doubt is still open. See `protocol/tombstones.py`."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping
from functools import partial
from itertools import islice
from math import inf
from typing import TypeVar

from kvrelay.protocol.errands import Census, Held, Revalidate, Share, Shared
from kvrelay.protocol.sessions import MAX_IDLE_SECONDS, Query, Session
from kvrelay.protocol.tombstones import CLOSE_SECONDS, NO_SURVIVOR, Evidence
from kvrelay.router.desks import ANSWER_SECONDS, MAX_QUESTIONS, Desks
from kvrelay.router.routing.roster import NodeView

T = TypeVar("T")

_OUTAGE_NOTICE_SECONDS = 10.0  # a router notices an outage within this time after the nodes' leases end


class Fencing:
    """Closes sessions for good, and decides whether a replica in doubt is still open. See `Tombstones`."""

    def __init__(self, node_rpc: Desks) -> None:
        self._node_rpc = node_rpc

    async def close(self, names: list[str] | None, closed: set[str]) -> bool:
        """Closes these sessions, or all if None, and adds the ids that were open to `closed`.

        Returns whether they are certain never to be served again.
        """
        began, nodes = self._node_rpc.clock(), self._node_rpc.nodes
        answers = await self._node_rpc.ask(nodes, partial(Census, ids=names, survivor=NO_SURVIVOR), Held)
        replicas = _replicas_in(answers, names)
        closed.update(name for _, name, _ in replicas)
        return await self.drop(replicas) and await self._has_reached_all(nodes, answers, began)

    async def claim(self, name: str, opened: int, clocks: Mapping[NodeView, float | None]) -> bool:
        """Claims an id for a session whose replicas are in place. Returns whether no other session can have that id."""
        began, nodes = self._node_rpc.clock(), self._node_rpc.nodes
        list_sessions = partial(Census, ids=[name], survivor=opened)
        answers = await self._node_rpc.ask_each(
            {node: partial(list_sessions, as_of=clock) for node, clock in clocks.items()}, Held
        )
        generations = {generation for _, _, generation in _replicas_in(answers, [name])}
        return generations == {opened} and await self._has_reached_all(nodes, answers, began)

    async def drop(self, replicas: Iterable[tuple[NodeView, str, int]]) -> bool:
        """Deletes replicas, each given as (node, id, generation). Returns whether every node has answered."""

        async def drop_one(node: NodeView, name: str, opened: int) -> bool:
            closed = Session(opened, MAX_IDLE_SECONDS, is_closed=True)
            return bool(
                await self._node_rpc.ask([node], partial(Share, id=name, session=closed, query=Query()), Shared)
            )

        return all(await in_batches(drop_one(*replica) for replica in replicas))

    async def revalidate(self, answers: dict[NodeView, Held], read_at: float, seconds: float) -> bool:
        """Sends the tombstone evidence to the nodes that have replicas in doubt. Returns whether there are any."""
        statuses = {node: answer.status for node, answer in answers.items() if answer.status}
        doubts = {node: status.doubt for node, status in statuses.items() if status.doubt is not None}
        if doubts:
            evidence, has_directory = await self.gather_evidence([], read_at, max(doubts.values()), seconds)
            for node in doubts if has_directory else ():  # otherwise this router may not know of every node
                self._node_rpc.tell(node, Revalidate(statuses[node].clock, evidence))
        return bool(doubts)

    async def follow_outage(self, latest: dict[NodeView, Held], seconds: float) -> None:
        """Tracks an outage of the bootstrap server from the nodes' latest answers.

        Once no node has a lease and all have the same tombstones, losing any one of them loses no tombstone.
        """
        node_rpc, membership, nodes = self._node_rpc, self._node_rpc.membership, self._node_rpc.nodes
        membership.note_leases(node.name for node, answer in latest.items() if _has_lease(answer))
        # A snapshot ends the outage for the nodes that the server knows.
        if membership.in_outage and await membership.snapshot():
            return
        is_new = any(node.name not in membership.in_outage for node in nodes)
        if not (is_new and _is_outage(nodes, latest) and all(answer.status for answer in latest.values())):
            return
        list_sessions = partial(Census, ids=[], tombstone_seconds=_OUTAGE_NOTICE_SECONDS)
        answers = await node_rpc.ask(nodes, list_sessions, Held, seconds)
        if _is_outage(node_rpc.nodes, answers) and len({frozenset(a.survivors.items()) for a in answers.values()}) == 1:
            membership.note_outage(node_rpc.clock() - min(answer.tombstone_seconds for answer in answers.values()))

    async def gather_evidence(
        self, names: list[str], read_at: float, doubt: float, seconds: float = ANSWER_SECONDS
    ) -> tuple[Evidence, bool]:
        """The tombstone evidence for replicas read at `read_at`, and whether the bootstrap server has answered.

        The tombstones are complete since any answering node began its lease. They are also complete since a time from
        which every decode node is present to answer, by the bootstrap server's history or by this router's own.
        """
        node_rpc, nodes = self._node_rpc, self._node_rpc.nodes
        age = doubt + node_rpc.clock() - read_at + 2 * ANSWER_SECONDS  # includes time for the calls below
        answers = await node_rpc.ask(nodes, partial(Census, ids=names, tombstone_seconds=age), Held, seconds)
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

        silent = {node.name for node in node_rpc.nodes if node not in answers}
        if directory:  # they may have found a server that this router cannot reach
            silent.difference_update(node_rpc.membership.in_outage)
        by_all_nodes = inf if silent else node_rpc.membership.watch()
        if directory:
            by_all_nodes = min(by_all_nodes, directory.history_since) if directory.listed <= present else inf
            by_all_nodes = max([by_all_nodes, *(time for name, time in directory.departed if name not in present)])
        by_all_nodes = max([by_all_nodes, *(now - answer.tombstone_seconds for answer in answers.values())])
        return Evidence(read_at - min(by_one_node, by_all_nodes), dict(survivors)), directory is not None

    async def _has_reached_all(self, nodes: list[NodeView], answers: dict[NodeView, Held], began: float) -> bool:
        """Whether every silent node is out of the directory, and therefore knows that its replicas are in doubt."""
        directory = await self._node_rpc.membership.snapshot()
        if self._node_rpc.clock() - began > CLOSE_SECONDS:
            return False
        if directory is None:
            return _is_outage(nodes, answers)
        has_leased_node = any(answer.status is None or _has_lease(answer) for answer in answers.values())
        return directory.is_complete and has_leased_node and set() < directory.listed <= {node.name for node in answers}


async def in_batches(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits the calls a few at a time, which leaves RPC slots free for the turns of other sessions."""
    results, pending = list[T](), iter(calls)
    while batch := list(islice(pending, MAX_QUESTIONS // 2)):
        results += await asyncio.gather(*batch)
    return results


def _has_lease(answer: Held) -> bool:
    return answer.status is not None and answer.status.leased_seconds is not None


def _is_outage(nodes: list[NodeView], answers: dict[NodeView, Held]) -> bool:
    """Whether the bootstrap server is down, and not just unreachable from here: no node has a lease either."""
    return bool(answers) and answers.keys() >= set(nodes) and not any(map(_has_lease, answers.values()))


def _replicas_in(answers: dict[NodeView, Held], names: list[str] | None) -> list[tuple[NodeView, str, int]]:
    wanted = set(names or ())
    replicas = ((node, name, opened) for node, answer in answers.items() for name, opened in answer.opened.items())
    return [(node, name, opened) for node, name, opened in replicas if names is None or name in wanted]
