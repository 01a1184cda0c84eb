"""Gives an operator's commands their turns, one after the other."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from time import monotonic

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import Probe, Report
from kvrelay.protocol.standing import Claim, Follow, Standing
from kvrelay.router.commands.turns import DEFAULT_SECONDS, Turn
from kvrelay.router.desks import Desks
from kvrelay.router.links import Links
from kvrelay.router.routing.roster import NodeView, Roster

_REMEMBERED_LOCK_IDS = 1024


class Control:
    """Runs this router's admin transactions one after the other."""

    def __init__(self, roster: Roster, links: Links, desks: Desks, bootstrap: BootstrapClient) -> None:
        self.roster, self.links, self.desks, self.bootstrap = roster, links, desks, bootstrap
        self._queue, self._queue_within_an_update = asyncio.Lock(), asyncio.Lock()
        self._ended = deque[str](maxlen=_REMEMBERED_LOCK_IDS)

    def handle(self, event: Received | Disconnected) -> None:
        """Unlocks a node that was unreachable when its transaction ended, and sends it the current desired state."""
        match event:
            case Received(node, Report(standing=Standing(claim=Claim(ticket)))) if ticket in self._ended:
                self.links.send(node, Follow(self.bootstrap.wishes))
                self.links.send(node, Claim(ticket, 0))

    @asynccontextmanager
    async def turn(self, seconds: float = DEFAULT_SECONDS, ticket: str | None = None) -> AsyncIterator[Turn]:
        """Opens a transaction. Given a lock id, it resumes an earlier one whose locks were kept."""
        deadline, parts = monotonic() + seconds, (self.roster, self.links, self.desks, self.bootstrap)
        async with _acquire_within(self._queue_within_an_update if ticket else self._queue, seconds):
            turn = Turn(*parts, ticket or secrets.token_hex(16), await self._nodes(ticket), deadline)
            renewing = asyncio.create_task(turn.renew())
            try:
                await turn.begin()
                yield turn
            finally:
                renewing.cancel()
                await turn.end()
                if not turn.kept_for:
                    self._ended.append(turn.ticket)

    async def _nodes(self, ticket: str | None) -> list[NodeView]:
        if ticket:
            await self.links.ask([node.name for node in self.roster.answering], Probe())
            nodes = [n for n in self.roster.answering if n.standing.claim and n.standing.claim.ticket == ticket]
            if not nodes:
                raise RequestError("no update with that `update_id` is open: it has ended, failed or timed out")
            return nodes
        if not self.roster.answering:
            raise RequestError("no node answers", HTTPStatus.SERVICE_UNAVAILABLE)
        return self.roster.answering


@asynccontextmanager
async def _acquire_within(lock: asyncio.Lock, seconds: float) -> AsyncIterator[None]:
    try:
        await asyncio.wait_for(lock.acquire(), seconds)
    except TimeoutError:
        raise RequestError("other commands have kept this one waiting for its `timeout`", HTTPStatus.CONFLICT) from None
    try:
        yield
    finally:
        lock.release()
