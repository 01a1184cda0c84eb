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

_OUTAGE_NOTICE_SECONDS = 10.0  # from the end of the nodes' leases, within which a router notices an outage


class Fencing:
    def __init__(self, desks: Desks) -> None:
        self._desks = desks

    async def close(self, names: list[str] | None, closed: set[str]) -> bool:
        """Whether the sessions, or with None all, are certain never to serve again. Adds those it finds to `closed`."""
        began, nodes = self._desks.clock(), self._desks.nodes
        held = await self._desks.ask(nodes, partial(Census, ids=names, survivor=NO_SURVIVOR), Held)
        copies = _copies_in(held, names)
        closed.update(name for _, name, _ in copies)
        return await self.drop(copies) and await self._has_reached_all(nodes, held, began)

    async def claim(self, name: str, opened: int, clocks: Mapping[NodeView, float | None]) -> bool:
        """Whether this session, whose copies are in place, is certain to be the only one of its id."""
        began, nodes = self._desks.clock(), self._desks.nodes
        census = partial(Census, ids=[name], survivor=opened)
        held = await self._desks.ask_each({node: partial(census, as_of=clock) for node, clock in clocks.items()}, Held)
        generations = {generation for _, _, generation in _copies_in(held, [name])}
        return generations == {opened} and await self._has_reached_all(nodes, held, began)

    async def drop(self, copies: Iterable[tuple[NodeView, str, int]]) -> bool:
        """Takes each copy's node, id and generation. Returns whether every node has answered."""

        async def drop_one(node: NodeView, name: str, opened: int) -> bool:
            closed = Session(opened, MAX_IDLE_SECONDS, is_closed=True)
            return bool(await self._desks.ask([node], partial(Share, id=name, session=closed, query=Query()), Shared))

        return all(await in_batches(drop_one(*copy) for copy in copies))

    async def revalidate(self, held: dict[NodeView, Held], read_at: float, seconds: float) -> bool:
        """Gives the evidence to the nodes that have copies in doubt. Returns whether there are any."""
        statuses = {node: answer.status for node, answer in held.items() if answer.status}
        doubts = {node: status.doubt for node, status in statuses.items() if status.doubt is not None}
        if doubts:
            evidence, has_directory = await self.gather_evidence([], read_at, max(doubts.values()), seconds)
            for node in doubts if has_directory else ():  # otherwise this router may not know of every node
                self._desks.tell(node, Revalidate(statuses[node].clock, evidence))
        return bool(doubts)

    async def follow_outage(self, held: dict[NodeView, Held], seconds: float) -> None:
        """Takes the nodes' latest answers. If none has a lease and all have the same tombstones, any of them may go."""
        desks, membership, nodes = self._desks, self._desks.membership, self._desks.nodes
        membership.note_leases(node.name for node, answer in held.items() if _has_lease(answer))
        if membership.in_outage and await membership.snapshot():  # which ends it for the nodes that the server knows
            return
        is_new = any(node.name not in membership.in_outage for node in nodes)
        if not (is_new and _is_outage(nodes, held) and all(answer.status for answer in held.values())):
            return
        census = partial(Census, ids=[], tombstone_seconds=_OUTAGE_NOTICE_SECONDS)
        answers = await desks.ask(nodes, census, Held, seconds)
        if _is_outage(desks.nodes, answers) and len({frozenset(a.survivors.items()) for a in answers.values()}) == 1:
            membership.note_outage(desks.clock() - min(answer.tombstone_seconds for answer in answers.values()))

    async def gather_evidence(
        self, names: list[str], read_at: float, doubt: float, seconds: float = ANSWER_SECONDS
    ) -> tuple[Evidence, bool]:
        """For copies that were asked for at `read_at`; and whether the bootstrap server has answered.

        The tombstones are complete since one node that answers began its lease. They are also complete since a time
        from which every decode node is here to answer, by the bootstrap server's history or by this router's own.
        """
        desks, nodes = self._desks, self._desks.nodes
        wanted = doubt + desks.clock() - read_at + 2 * ANSWER_SECONDS  # with time for the questions below
        held = await desks.ask(nodes, partial(Census, ids=names, tombstone_seconds=wanted), Held, seconds)
        now, directory = desks.clock(), await desks.membership.snapshot()

        present = {node.name for node in held}
        survivors, by_one_node = defaultdict[int, set[int]](set), inf
        for answer in held.values():
            for key, survivor in answer.survivors.items():
                survivors[key].add(survivor)
            if status := answer.status:
                present.update(status.incarnations)
                if status.leased_seconds is not None:
                    by_one_node = min(by_one_node, now - min(status.leased_seconds, answer.tombstone_seconds))

        silent = {node.name for node in desks.nodes if node not in held}
        if directory:  # or they may have found a server that is out of our reach
            silent.difference_update(desks.membership.in_outage)
        by_all_nodes = inf if silent else desks.membership.watch()
        if directory:
            by_all_nodes = min(by_all_nodes, directory.history_since) if directory.listed <= present else inf
            by_all_nodes = max([by_all_nodes, *(time for name, time in directory.departed if name not in present)])
        by_all_nodes = max([by_all_nodes, *(now - answer.tombstone_seconds for answer in held.values())])
        return Evidence(read_at - min(by_one_node, by_all_nodes), dict(survivors)), directory is not None

    async def _has_reached_all(self, nodes: list[NodeView], held: dict[NodeView, Held], began: float) -> bool:
        """Whether the nodes that have not answered are all out of the directory, and so know that they are in doubt."""
        directory = await self._desks.membership.snapshot()
        if self._desks.clock() - began > CLOSE_SECONDS:
            return False
        if directory is None:
            return _is_outage(nodes, held)
        has_leased_node = any(answer.status is None or _has_lease(answer) for answer in held.values())
        return directory.is_complete and has_leased_node and set() < directory.listed <= {node.name for node in held}


async def in_batches(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits a few at a time, so that the turns of other sessions find places for their questions."""
    results, pending = list[T](), iter(calls)
    while batch := list(islice(pending, MAX_QUESTIONS // 2)):
        results += await asyncio.gather(*batch)
    return results


def _has_lease(answer: Held) -> bool:
    return answer.status is not None and answer.status.leased_seconds is not None


def _is_outage(nodes: list[NodeView], held: dict[NodeView, Held]) -> bool:
    """The bootstrap server is taken to be down, and not just out of our reach, once no node has a lease either."""
    return bool(held) and held.keys() >= set(nodes) and not any(map(_has_lease, held.values()))


def _copies_in(held: dict[NodeView, Held], names: list[str] | None) -> list[tuple[NodeView, str, int]]:
    wanted = set(names or ())
    copies = ((node, name, opened) for node, answer in held.items() for name, opened in answer.opened.items())
    return [(node, name, opened) for node, name, opened in copies if names is None or name in wanted]
