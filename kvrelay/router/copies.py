"""Finds the copies of a session, and keeps two of each on the decode nodes.

Every node is asked, so a session is found wherever it is. Its id names the nodes that get any copies which it lacks.
"""

import asyncio
from collections import Counter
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
from kvrelay.router.roster import NodeView

COPIES = 2


@dataclass(frozen=True, slots=True)
class Found:
    session: Session | None  # all copies, merged; it may be a closed one
    seconds: float  # until it expires
    holders: list[NodeView]
    is_sure: bool  # every node has answered


class Copies:
    def __init__(self, desks: Desks) -> None:
        self._desks = desks

    async def find(self, name: str, is_use: bool = False) -> Found:
        nodes = self._desks.nodes
        answers = await self._desks.ask(nodes, partial(Share, id=name, is_use=is_use), Shared)
        copies = [answer.session for answer in answers.values() if answer.session]
        session = reduce(Session.merged, copies, copies[0]) if copies else None
        holders = {node: answer.seconds for node, answer in answers.items() if answer.seconds}
        return Found(session, max(holders.values(), default=0.0), list(holders), 0 < len(nodes) == len(answers))

    async def store(self, name: str, session: Session, seconds: float, holders: list[NodeView]) -> None:
        """Returns once the holders have it, and as many other nodes as it lacks copies, or at least one node."""
        share = partial(Share, id=name, session=session, seconds=seconds)
        answers: dict[NodeView, Shared] = {}
        spare = sorted((n for n in self._desks.nodes if n.available and n not in holders), key=partial(_lot, name))
        asked = holders
        while asked or spare:
            answers |= await self._desks.ask(asked, share, Shared)
            lacking = COPIES - sum(node.available and not answer.is_full for node, answer in answers.items())
            if lacking <= 0:
                break
            asked, spare = spare[:lacking], spare[lacking:]
        if not answers:
            raise RequestError("no decode node is there to keep the session", HTTPStatus.SERVICE_UNAVAILABLE)
        if all(answer.is_full for answer in answers.values()):
            raise RequestError("the decode nodes have no more room for the session", HTTPStatus.TOO_MANY_REQUESTS)

    async def close(self, name: str, session: Session) -> bool:
        """Whether every node has heard of it. All are told, as a turn that ends late may go to any."""
        nodes = self._desks.nodes
        return len(await self._desks.ask(nodes, partial(Share, id=name, session=session.closed()), Shared)) == len(
            nodes
        )

    async def mend(self) -> None:
        """For ever: whenever nodes have come or gone, copies the sessions that are down to one."""
        known: set[NodeView] = set()
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            ready = {node for node in self._desks.nodes if node.available}
            if ready != known:
                known = ready
                await self._mend_once(min(COPIES, len(ready)))

    async def _mend_once(self, enough: int) -> None:
        held = await self._desks.ask(self._desks.nodes, Census, Held)
        lasting = Counter(name for node, answer in held.items() if node.available for name in answer.ids)
        for name in {name for answer in held.values() for name in answer.ids if lasting[name] < enough}:
            found = await self.find(name)
            if found.session and found.holders:
                with suppress(RequestError):  # the session's next turn tries again
                    await self.store(name, found.session, found.seconds, found.holders)


def _lot(name: str, node: NodeView) -> bytes:
    return blake2b(f"{node.name}{name}".encode(), digest_size=8).digest()
