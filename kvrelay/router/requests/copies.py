"""Finds the copies of a session, and keeps two of each on the decode nodes.

Every node is asked, so a session is found wherever it is. Its next turns ask only the nodes that had it then.
A hash of its id picks the nodes that get any copies which it lacks. A whole session is sent only to make a new copy,
or to merge copies that differ.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from http import HTTPStatus
from math import inf

from msgspec.structs import replace

from kvrelay.protocol.errands import Census, Held, Share, Shared
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.sessions import Query, Session, Summary, TurnTree, size_of
from kvrelay.protocol.tombstones import CLOSE_SECONDS, Verdict
from kvrelay.router.desks import Desks
from kvrelay.router.requests.fencing import Fencing, in_batches
from kvrelay.router.routing.roster import NodeView

COPIES = 2
_REMEMBERED_SESSIONS = 2**14
_POLL_SECONDS = 1.0
_SUMMARY_ONLY = Query()


@dataclass(frozen=True, slots=True)
class Found:
    answers: dict[NodeView, Shared]  # of all nodes that have answered
    holders: dict[NodeView, Summary]  # of the open session, if there is one
    is_sure: bool  # every node that was asked has answered, and no copy in doubt is left undecided

    @property
    def opened(self) -> int | None:
        return next((summary.opened for summary in self.holders.values()), None)

    @property
    def current(self) -> list[NodeView]:
        """The holders that have had room for every change."""
        return [node for node in self.holders if not self.answers[node].is_full]

    def has_turn(self, nodes: Iterable[NodeView]) -> bool:
        return any((excerpt := self.answers[node].excerpt) and excerpt.digest is not None for node in nodes)


@dataclass(frozen=True, slots=True)
class _Whereabouts:
    opened: int  # tells the session from others of its id
    holders: dict[NodeView, int]  # with their `delistings`

    @property
    def is_current(self) -> bool:
        """A holder that has been out of the directory may have missed turns."""
        return all(node.available and node.listed and node.delistings == then for node, then in self.holders.items())


class Copies:
    def __init__(self, desks: Desks) -> None:
        self.fencing, self._desks = Fencing(desks), desks
        self._whereabouts = OrderedDict[str, _Whereabouts]()  # by id, the most recently used last
        self._mend_at = inf
        self._relieved: set[NodeView] = set()  # that drain, and whose sessions have been copied

    async def find(self, name: str, query: Query = _SUMMARY_ONLY, is_use: bool = False) -> Found:
        """Asks every decode node."""
        found = await self._find(self._desks.nodes, name, query, is_use)
        self._remember(name, found.opened, found.holders)
        return found

    async def find_again(self, name: str, query: Query) -> Found:
        """For a turn. Asks only the last holders, unless one has lost it or is behind, or all lack the turn."""
        if (last := self._whereabouts.get(name)) and last.is_current:
            self._whereabouts.move_to_end(name)
            found = await self._find(list(last.holders), name, query, is_use=True)
            if found.opened == last.opened and len(found.current) == len(last.holders) and found.has_turn(last.holders):
                return found
        return await self.find(name, query, is_use=True)

    async def read_whole(self, name: str, found: Found) -> TurnTree:
        """The holders' copies, merged."""
        again = await self._find(list(found.holders), name, None)
        if again.opened != found.opened:
            raise in_doubt(f"what {name!r} holds")
        return TurnTree.of(*filter(None, (again.answers[node].session for node in again.holders)))

    async def survey(self) -> tuple[dict[str, dict[NodeView, Summary]], bool]:
        """The copies of all sessions by id, and whether every node has answered."""
        nodes, copies = self._desks.nodes, defaultdict[str, dict[NodeView, Summary]](dict)
        held = await self._desks.ask(nodes, Census, Held)
        for node, answer in held.items():
            summaries = answer.summaries or (TurnTree(opened, 0).summary(0) for opened in answer.opened.values())
            for name, summary in zip(answer.opened, summaries, strict=False):
                copies[name][node] = summary
        return copies, len(held) == len(nodes)

    async def create(self, name: str, session: Session) -> None:
        """Places the first copies of a session."""
        spare, written = self._spare(name, ()), dict[NodeView, Shared]()
        share = partial(Share, id=name, session=session, seconds=session.idle_seconds, query=_SUMMARY_ONLY, is_new=True)
        while spare and (lacking := self._lacking(_merged(written))):
            clocks = await self._desks.ask(spare[:lacking], partial(Share, id=name, query=_SUMMARY_ONLY), Shared)
            written |= await self._write(share, clocks)
            del spare[:lacking]
        _check_stored(written)
        self._remember(name, session.opened, _merged(written))

    async def add(self, name: str, change: Session, parent: tuple[str | None, int], holders: list[NodeView]) -> None:
        """Sends the holders the change alone. If that leaves too few copies with it, they get the whole session."""
        share = partial(Share, id=name, session=change, seconds=change.idle_seconds, query=_SUMMARY_ONLY, parent=parent)
        merged = _merged(await self._desks.ask(holders, share, Shared))
        if merged and len(merged) == len(holders) and not self._lacking(merged):
            return
        found = await self.find(name)
        if any(node in found.holders for node in merged):
            with suppress(RequestError):  # the turn is stored, and the next one tries again
                await self._repair(name, found)
        elif found.opened == change.opened:
            await self._repair(name, found, change)
        elif not found.holders and not found.is_sure:
            raise in_doubt(f"whether {name!r} is open")

    async def mend(self) -> None:
        """Runs until it is cancelled. Whenever nodes have come or gone, it copies the sessions that have one copy."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch())
            group.create_task(self._poll())
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                if self._desks.clock() >= self._mend_at:
                    self._mend_at = inf
                    await self._mend_once()

    async def _watch(self) -> None:
        """Waits for no node, so that `Membership.watch` sees a pause only if the whole router has paused."""
        known: object = None
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            self._desks.membership.watch()
            if (state := ({node for node in self._desks.nodes if node.available}, self._draining())) != known:
                known, self._mend_at = state, -inf

    async def _poll(self) -> None:
        """Revalidates the copies of nodes that are back in the directory, and keeps those that drain waiting."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            nodes, read_at = self._desks.nodes, self._desks.clock()
            ready = sum(node.available for node in nodes)
            stay = {node: ready > node.available and node not in self._relieved for node in nodes}
            questions = {node: partial(Census, ids=[], stay=stay[node]) for node in nodes}
            held = await self._desks.ask_each(questions, Held, _POLL_SECONDS)
            if await self.fencing.revalidate(held, read_at, _POLL_SECONDS):
                self._mend_at = -inf
            await self.fencing.follow_outage(held, _POLL_SECONDS)

    async def _mend_once(self) -> None:
        async def mend_one(name: str) -> None:
            with suppress(RequestError):
                await self._repair(name, await self.find(name))

        draining = self._draining()
        copies, _ = await self.survey()
        uneven = [name for name, each in copies.items() if self._lacking(each) or _differ(each.values())]
        await in_batches(map(mend_one, uneven))
        self._relieved = draining
        if uneven:  # a node may have been full, or have had a tombstone that was too recent
            self._mend_at = min(self._mend_at, self._desks.clock() + 2 * CLOSE_SECONDS)

    async def _repair(self, name: str, found: Found, change: Session | None = None) -> None:
        """Gives the whole session, with the change, to its holders and to as many other nodes as it lacks copies."""
        if not found.holders:
            return
        size = max(size_of(summary.names, summary.tokens) for summary in found.holders.values())
        with_room = {node for node, answer in found.answers.items() if answer.room > size}
        spare = [node for node in self._spare(name, found.holders) if node in with_room]
        can_catch_up = with_room.intersection(found.holders).difference(found.current)
        differ = _differ(found.holders[node] for node in found.current)
        if not (change or differ or can_catch_up or (spare and self._lacking(found.current))):
            return
        tree, seconds = await self.read_whole(name, found), max(each.seconds for each in found.holders.values())
        if change:
            tree.apply(tree.plan(change))
            seconds = change.idle_seconds
        share = partial(Share, id=name, session=tree.session(), seconds=seconds, query=_SUMMARY_ONLY)
        written = await self._write(share, {node: found.answers[node] for node in found.holders})
        while spare and (lacking := self._lacking(_merged(written))):
            written |= await self._write(share, {node: found.answers[node] for node in spare[:lacking]})
            del spare[:lacking]
        self._remember(name, tree.opened, {*found.holders, *_merged(written)})
        _check_stored(written)

    async def _find(self, nodes: list[NodeView], name: str, query: Query | None, is_use: bool = False) -> Found:
        read_at = self._desks.clock()
        answers = await self._desks.ask(nodes, partial(Share, id=name, is_use=is_use, query=query), Shared)
        copies = {node: summary for node, answer in answers.items() if (summary := _summary_of(answer))}
        is_sure = 0 < len(nodes) == len(answers)
        still_open = {summary.opened for summary in copies.values() if summary.doubt is None}
        if copies and not still_open:
            doubts = [(summary.opened, summary.doubt or 0.0) for summary in copies.values()]
            evidence, _ = await self.fencing.gather_evidence([name], read_at, max(doubt for _, doubt in doubts))
            verdicts = [(opened, evidence.verdict(name, opened, doubt)) for opened, doubt in doubts]
            still_open = {opened for opened, verdict in verdicts if verdict is Verdict.OPEN}
            is_sure &= bool(still_open) or all(verdict is Verdict.CLOSED for _, verdict in verdicts)
        opened = min(still_open, default=None)  # a second one is from an attempt to open the id, which will fail
        return Found(answers, {node: each for node, each in copies.items() if each.opened == opened}, is_sure)

    async def _write(self, share: "partial[Share]", earlier: dict[NodeView, Shared]) -> dict[NodeView, Shared]:
        """To the nodes that gave these earlier answers. One that sends only whole sessions is judged by its copy."""
        questions = {node: partial(share, as_of=answer.clock) for node, answer in earlier.items()}
        written = await self._desks.ask_each(questions, Shared)
        for node, answer in written.items():
            if answer.clock is None and (theirs := _summary_of(answer)) and not answer.is_full:
                written[node] = replace(answer, is_merged=theirs.opened == share.keywords["session"].opened)
        return written

    def _draining(self) -> set[NodeView]:
        return {node for node in self._desks.nodes if node.report and node.report.draining}

    def _spare(self, name: str, holders: Iterable[NodeView]) -> list[NodeView]:
        available = {node for node in self._desks.nodes if node.available}
        return sorted(available.difference(holders), key=partial(_lot, name))

    def _lacking(self, holders: Iterable[NodeView]) -> int:
        """How many more copies there should be."""
        lasting = sum(node.available for node in holders)
        return 0 if lasting >= COPIES else max(0, min(COPIES, sum(n.available for n in self._desks.nodes)) - lasting)

    def _remember(self, name: str, opened: int | None, holders: Iterable[NodeView]) -> None:
        self._whereabouts.pop(name, None)
        if opened is not None and all(node.listed for node in holders):
            self._whereabouts[name] = _Whereabouts(opened, {node: node.delistings for node in holders})
            if len(self._whereabouts) > _REMEMBERED_SESSIONS:
                self._whereabouts.popitem(last=False)


class InDoubt(RequestError):
    """A refusal that is worth another attempt, as nodes may soon answer again or leave the directory."""


def in_doubt(what: str) -> InDoubt:
    cause = "a decode node or the bootstrap server does not answer, or has only just come back"
    return InDoubt(f"it is not known {what}: {cause}", HTTPStatus.SERVICE_UNAVAILABLE)


def _summary_of(answer: Shared) -> Summary | None:
    """Also of a node that sends only whole sessions."""
    if answer.summary is None and answer.session and not answer.session.is_closed:
        return TurnTree.of(answer.session).summary(answer.seconds)
    return answer.summary


def _merged(written: dict[NodeView, Shared]) -> list[NodeView]:
    return [node for node, answer in written.items() if answer.is_merged]


def _check_stored(written: dict[NodeView, Shared]) -> None:
    if _merged(written):
        return
    if written and all(answer.is_full for answer in written.values()):
        raise RequestError("the decode nodes have no more room for the session", HTTPStatus.TOO_MANY_REQUESTS)
    raise InDoubt("no decode node is there to keep the session", HTTPStatus.SERVICE_UNAVAILABLE)


def _differ(summaries: Iterable[Summary]) -> bool:
    return len({summary.digest for summary in summaries}) > 1


def _lot(name: str, node: NodeView) -> bytes:
    """Each session has an order of its own among the nodes, on which all routers agree."""
    return blake2b(f"{node.name}{name}".encode(), digest_size=8).digest()
