"""Finds the copies of a session, and keeps two of each on the decode nodes.

Every node is asked, so a session is found wherever it is. Its next turns ask only the nodes that had it then.
A hash of its id picks the nodes that get any copies which it lacks.
"""

import asyncio
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from hashlib import blake2b
from http import HTTPStatus

from kvrelay.protocol.errands import Census, Held, Share, Shared
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.sessions import Session
from kvrelay.router.desks import Desks
from kvrelay.router.routing.roster import NodeView

COPIES = 2
_REMEMBERED_SESSIONS = 2**14


@dataclass(frozen=True, slots=True)
class Found:
    session: Session | None  # all copies, merged; it may be a closed one
    seconds: float  # until it expires
    holders: list[NodeView]
    is_sure: bool  # every node that was asked has answered
    is_behind: bool  # a holder had no room for the last change, which may have gone to another node


@dataclass(frozen=True, slots=True)
class _Whereabouts:
    opened: int  # tells the session from others of its id
    holders: dict[NodeView, int]  # with their `delistings`

    @property
    def is_current(self) -> bool:
        """An id can be closed and opened again behind a holder's back only while that is out of the directory."""
        return all(node.available and node.listed and node.delistings == then for node, then in self.holders.items())


class Copies:
    def __init__(self, desks: Desks) -> None:
        self._desks = desks
        self._whereabouts = OrderedDict[str, _Whereabouts]()  # by id, the most recently used last

    async def find(self, name: str, is_use: bool = False) -> Found:
        """Asks every decode node."""
        found = await self._ask(self._desks.nodes, name, is_use)
        self._remember(name, found.session, found.holders)
        return found

    async def find_again(self, name: str, rid: str | None, is_use: bool = False) -> Found:
        """Asks only the nodes that had it last, unless one has lost it or is behind, or they lack the turn `rid`."""
        if (last := self._whereabouts.get(name)) and last.is_current:
            found = await self._ask(list(last.holders), name, is_use)
            session, is_whole = found.session, len(found.holders) == len(last.holders) and not found.is_behind
            if session and is_whole and session.opened == last.opened and (rid is None or rid in session.turns):
                return found
        return await self.find(name, is_use)

    async def store(self, name: str, session: Session, seconds: float, holders: list[NodeView]) -> None:
        """Returns once the holders have it, and as many other nodes as it lacks copies, or at least one node."""
        share = partial(Share, id=name, session=session, seconds=seconds)
        answers = await self._desks.ask(holders, share, Shared)
        if _lacking(answers):
            spare = sorted((n for n in self._desks.nodes if n.available and n not in holders), key=partial(_lot, name))
            while spare and (lacking := _lacking(answers)):
                answers |= await self._desks.ask(spare[:lacking], share, Shared)
                del spare[:lacking]
        self._remember(name, session, [node for node, answer in answers.items() if answer.seconds])
        if not answers:
            raise RequestError("no decode node is there to keep the session", HTTPStatus.SERVICE_UNAVAILABLE)
        if all(answer.is_full for answer in answers.values()):
            raise RequestError("the decode nodes have no more room for the session", HTTPStatus.TOO_MANY_REQUESTS)

    async def close(self, name: str, session: Session) -> bool:
        """Whether every node has heard of it. All are told, as a turn that ends late may go to any."""
        nodes = self._desks.nodes
        answers = await self._desks.ask(nodes, partial(Share, id=name, session=session.closed()), Shared)
        return len(answers) == len(nodes)

    async def mend(self) -> None:
        """Runs until it is cancelled. Whenever nodes have come or gone, it copies the sessions that have one copy."""
        known: set[NodeView] = set()
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            ready = {node for node in self._desks.nodes if node.available}
            if ready != known:
                known = ready
                await self._mend_once(min(COPIES, len(ready)))

    async def _mend_once(self, enough: int) -> None:
        """A node that was cut off may bring back an earlier session of an id, which the later one then replaces."""
        held = await self._desks.ask(self._desks.nodes, Census, Held)
        lasting = Counter(name for node, answer in held.items() if node.available for name in answer.opened)
        sessions = {session for answer in held.values() for session in answer.opened.items()}
        for name, namesakes in Counter(name for name, _ in sessions).items():
            if namesakes == 1 and lasting[name] >= enough:
                continue
            found = await self.find(name)
            if found.session and found.holders:
                with suppress(RequestError):  # the session's next turn tries again
                    await self.store(name, found.session, found.seconds, found.holders)

    async def _ask(self, nodes: list[NodeView], name: str, is_use: bool) -> Found:
        answers = await self._desks.ask(nodes, partial(Share, id=name, is_use=is_use), Shared)
        copies = [answer.session for answer in answers.values() if answer.session]
        session = reduce(Session.merged, copies, copies[0]) if copies else None
        holders = [node for node, answer in answers.items() if answer.seconds]
        lives = [(answer.session.opened, answer.seconds) for answer in answers.values() if answer.session]
        _, seconds = max(lives, default=(0, 0.0))  # of the latest session of that id
        is_sure, is_behind = 0 < len(nodes) == len(answers), any(answer.is_full for answer in answers.values())
        return Found(session, seconds, holders, is_sure, is_behind)

    def _remember(self, name: str, session: Session | None, holders: list[NodeView]) -> None:
        self._whereabouts.pop(name, None)
        if session and holders and not session.is_closed and all(node.listed for node in holders):
            self._whereabouts[name] = _Whereabouts(session.opened, {node: node.delistings for node in holders})
            if len(self._whereabouts) > _REMEMBERED_SESSIONS:
                self._whereabouts.popitem(last=False)


def _lacking(answers: dict[NodeView, Shared]) -> int:
    return max(0, COPIES - sum(node.available and not answer.is_full for node, answer in answers.items()))


def _lot(name: str, node: NodeView) -> bytes:
    """Each session has an order of its own among the nodes, on which all routers agree."""
    return blake2b(f"{node.name}{name}".encode(), digest_size=8).digest()
