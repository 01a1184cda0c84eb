"""An operator's turn with the cluster. It claims every node, in one order, so the commands of all routers queue."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any

from msgspec.structs import replace

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.protocol.commands import Deed
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.standing import Claim, Follow, Standing
from kvrelay.protocol.wishes import StartedWith, Weights, Wishes
from kvrelay.router.desks import Desks
from kvrelay.router.links import Links
from kvrelay.router.routing.roster import NodeView, Roster

DEFAULT_SECONDS = 600.0
CLAIM_SECONDS = 10.0  # after a router's death, for which its claims stand
_ABSENCE_SECONDS = 3.0  # for a node to redial, or to come back as its next incarnation
_PARTING_SECONDS = 2.0
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.002, 0.1


@dataclass(eq=False, slots=True)
class Member:
    """A node in a turn, through any number of incarnations."""

    node: NodeView  # the latest
    claim: Claim | None = None  # once it is granted
    error: str = ""
    told: dict[str, Any] = field(default_factory=dict)  # more for its part of the reply
    is_gone: bool = False  # it follows the wishes by itself if it returns

    @property
    def standing(self) -> Standing:
        return self.node.standing

    @property
    def role(self) -> str:
        return self.node.record.role

    @property
    def started_with(self) -> StartedWith:
        record = self.node.record
        config = record.model.computation if record.model else ""
        return StartedWith(record.fingerprint.model, config, self.standing.first)


class Turn:
    def __init__(
        self,
        roster: Roster,
        links: Links,
        desks: Desks,
        bootstrap: BootstrapClient,
        ticket: str,
        nodes: Iterable[NodeView],
        deadline: float,
    ) -> None:
        self.ticket, self.deadline = ticket, deadline
        self.members = [*map(Member, sorted(nodes, key=attrgetter("process")))]
        self.kept_for = 0.0  # seconds for which the claims are to outlast it
        self._roster, self._links, self._desks, self._bootstrap = roster, links, desks, bootstrap

    @property
    def present(self) -> list[Member]:
        return [member for member in self.members if not member.is_gone]

    @property
    def has_failed(self) -> bool:
        return not self.present or any(member.error for member in self.present)

    @property
    def wishes(self) -> Wishes:
        return self._bootstrap.wishes

    @property
    def weights(self) -> Weights | None:
        """The current version, though it may be that no node has it."""
        wished = (self.wishes.weights_for(member.started_with) for member in self.members)
        return next(filter(None, wished), None) or self._roster.weights

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - monotonic())

    async def begin(self) -> None:
        """Claims the nodes one after the other, so that two routers never each hold a part and wait for the rest."""
        for member in self.members:
            granted = member.standing.claim
            claim = granted if granted and granted.ticket == self.ticket else Claim(self.ticket, 0)
            member.claim = replace(claim, seconds=CLAIM_SECONDS)
            await self.claim([member])
            if member.error and not member.is_gone:
                raise RequestError("other commands have kept this one waiting for its `timeout`", HTTPStatus.CONFLICT)
        # The last turn may have been another router's, whose wishes have reached the nodes before us.
        await self.until(self.present, lambda each: each.standing.followed <= self.wishes.version, "agreed with us")

    async def claim(self, members: list[Member], **changes: Any) -> None:
        """Sends their claims again, with these changes. On return, their standings reflect all that was sent."""
        for member in members:
            assert member.claim is not None
            member.claim = replace(member.claim, number=member.claim.number + 1, **changes)
        await self.until(members, lambda member: member.standing.claim == member.claim, "answered")

    async def until(
        self, members: list[Member], is_done: Callable[[Member], bool], what: str, seconds: float = inf
    ) -> None:
        """Polls them until each is done. One that goes away gets an error, and so does one that has not `what`."""
        deadline = min(self.deadline, monotonic() + seconds)
        seen, pause = dict.fromkeys(members, monotonic()), _FIRST_POLL_SECONDS
        while members := [each for each in members if not each.is_gone and not is_done(each)]:
            await self._tell(members)
            for member in members:
                if not member.node.lost:
                    seen[member] = monotonic()
                elif monotonic() > seen[member] + _ABSENCE_SECONDS:
                    member.error, member.is_gone = "it has stopped answering", True
            if late := [each for each in members if not each.is_gone and not is_done(each)]:
                if monotonic() >= deadline:
                    for member in late:
                        member.error = member.error or f"it has not {what} in time"
                    return
                await asyncio.sleep(pause := min(2 * pause, _LAST_POLL_SECONDS))

    async def command(self, deed: Deed, members: list[Member] | None = None) -> dict[Member, bytes]:
        """The results of those that succeed."""
        return await self.commands(dict.fromkeys(self.present if members is None else members, deed))

    async def commands(self, deeds: Mapping[Member, Deed]) -> dict[Member, bytes]:
        calls = {each: self._desks.call(each.node, deed) for each, deed in deeds.items() if not each.is_gone}
        while waiting := [call for member, call in calls.items() if not call.done() and not member.node.lost]:
            await asyncio.wait(waiting, timeout=_LAST_POLL_SECONDS)
            if not self.seconds_left:
                break
        results = {}
        for member, call in calls.items():
            if not (done := call.result() if call.done() else None):
                member.is_gone = member.node.lost
                member.error = "it has stopped answering" if member.is_gone else "it is not done within the `timeout`"
            elif done.error:
                member.error = member.error or done.error
            else:
                results[member] = done.result
            call.cancel()
        return results

    def abort_all_requests(self) -> None:
        self._desks.recall(None)

    def require_bootstrap(self) -> None:
        """Refuses early, for a command that would disturb the nodes before it found that it cannot set the wishes."""
        if self._bootstrap.server_pid is None:
            raise RequestError("the bootstrap server is away", HTTPStatus.SERVICE_UNAVAILABLE)

    async def wish(self, **changes: Any) -> None:
        await self.change_wishes(lambda wishes: replace(wishes, **changes))

    async def change_wishes(self, change: Callable[[Wishes], Wishes]) -> None:
        await self._bootstrap.change_wishes(change)
        self._roster.wishes = self.wishes

    async def follow(self, members: list[Member]) -> None:
        """Has them act on the wishes, and waits until they have."""
        wishes = self.wishes
        for member in self._reachable(members):
            self._links.send(member.node.name, Follow(wishes))
        await self.claim(members, follows=True)
        await self.until(
            members, lambda each: each.standing.followed >= wishes.version and each.standing.is_settled, "done it"
        )

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(CLAIM_SECONDS / 5)
            await self._tell(self.present)

    async def end(self) -> None:
        """Prefill nodes first, or the requests that have waited would go without them."""
        self.deadline = monotonic() + _PARTING_SECONDS
        for role in ("prefill", "decode"):
            members = [member for member in self.members if member.claim and member.role == role]
            for member in members:
                assert member.claim is not None
                member.claim = replace(member.claim, seconds=self.kept_for)
            while (members := self._reachable(members)) and self.seconds_left:
                await self._tell(members)
                members = [each for each in members if not self._has_ended(each)]

    def _has_ended(self, member: Member) -> bool:
        granted = member.standing.claim
        return not granted or granted.ticket != self.ticket or granted == member.claim

    async def _tell(self, members: list[Member]) -> None:
        asked = (self._links.ask([each.node.name], each.claim) for each in self._reachable(members) if each.claim)
        await asyncio.gather(*asked)

    def _reachable(self, members: list[Member]) -> list[Member]:
        """Those that answer, after moving each on to its process's latest incarnation."""
        if any(member.node.lost for member in members):
            successors = {node.process: node for node in self._roster.answering}
            for member in members:
                member.node = successors.get(member.node.process, member.node)
        return [member for member in members if not member.node.lost]
