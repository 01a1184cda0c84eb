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
CLAIM_SECONDS = 10.0  # How long a dead router's locks stand.
_ABSENCE_SECONDS = 3.0  # for a node to redial, or to come back as its next incarnation
_UNLOCK_SECONDS = 2.0
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.002, 0.1


@dataclass(eq=False, slots=True)
class Member:
    """A node in a transaction, followed through any number of incarnations."""

    node: NodeView  # the latest
    claim: Claim | None = None  # once it is granted
    error: str = ""
    told: dict[str, Any] = field(default_factory=dict)  # extra fields for its entry in the response
    is_gone: bool = False  # it reconciles with the desired state by itself if it returns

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
        self.kept_for = 0.0  # how long the locks outlive the transaction
        self._roster, self._links, self._desks, self._bootstrap = roster, links, desks, bootstrap

    @property
    def present(self) -> list[Member]:
        return [participant for participant in self.members if not participant.is_gone]

    @property
    def has_failed(self) -> bool:
        return not self.present or any(participant.error for participant in self.present)

    @property
    def wishes(self) -> Wishes:
        return self._bootstrap.wishes

    @property
    def weights(self) -> Weights | None:
        """The current version, though it may be that no node has it."""
        wished = (self.wishes.weights_for(participant.started_with) for participant in self.members)
        return next(filter(None, wished), None) or self._roster.weights

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - monotonic())

    async def begin(self) -> None:
        """Locks the nodes in a fixed order, so that two routers cannot deadlock."""
        for participant in self.members:
            granted = participant.standing.claim
            claim = granted if granted and granted.ticket == self.ticket else Claim(self.ticket, 0)
            participant.claim = replace(claim, seconds=CLAIM_SECONDS)
            await self.claim([participant])
            if participant.error and not participant.is_gone:
                raise RequestError("other commands have kept this one waiting for its `timeout`", HTTPStatus.CONFLICT)
        # The last transaction may have been another router's, whose desired state reached the nodes before us.
        await self.until(self.present, lambda each: each.standing.followed <= self.wishes.version, "agreed with us")

    async def claim(self, participants: list[Member], **changes: Any) -> None:
        """Resends the nodes' locks with these changes. On return, their statuses reflect everything sent so far."""
        for participant in participants:
            assert participant.claim is not None
            participant.claim = replace(participant.claim, number=participant.claim.number + 1, **changes)
        await self.until(participants, lambda participant: participant.standing.claim == participant.claim, "answered")

    async def until(
        self, participants: list[Member], is_done: Callable[[Member], bool], what: str, seconds: float = inf
    ) -> None:
        """Polls until each node is done. One that goes away gets an error, as does one that has not `what` in time."""
        deadline = min(self.deadline, monotonic() + seconds)
        seen, pause = dict.fromkeys(participants, monotonic()), _FIRST_POLL_SECONDS
        while participants := [each for each in participants if not each.is_gone and not is_done(each)]:
            await self._send_locks(participants)
            for participant in participants:
                if not participant.node.lost:
                    seen[participant] = monotonic()
                elif monotonic() > seen[participant] + _ABSENCE_SECONDS:
                    participant.error, participant.is_gone = "it has stopped answering", True
            if late := [each for each in participants if not each.is_gone and not is_done(each)]:
                if monotonic() >= deadline:
                    for participant in late:
                        participant.error = participant.error or f"it has not {what} in time"
                    return
                await asyncio.sleep(pause := min(2 * pause, _LAST_POLL_SECONDS))

    async def command(self, deed: Deed, participants: list[Member] | None = None) -> dict[Member, bytes]:
        """Runs a command on these nodes (by default, all). Returns the successful results; failures go to `error`."""
        return await self.commands(dict.fromkeys(self.present if participants is None else participants, deed))

    async def commands(self, deeds: Mapping[Member, Deed]) -> dict[Member, bytes]:
        calls = {each: self._desks.call(each.node, deed) for each, deed in deeds.items() if not each.is_gone}
        while waiting := [call for participant, call in calls.items() if not call.done() and not participant.node.lost]:
            await asyncio.wait(waiting, timeout=_LAST_POLL_SECONDS)
            if not self.seconds_left:
                break
        results = {}
        for participant, call in calls.items():
            if not (done := call.result() if call.done() else None):
                participant.is_gone = participant.node.lost
                participant.error = (
                    "it has stopped answering" if participant.is_gone else "it is not done within the `timeout`"
                )
            elif done.error:
                participant.error = participant.error or done.error
            else:
                results[participant] = done.result
            call.cancel()
        return results

    def abort_all_requests(self) -> None:
        self._desks.recall(None)

    def require_bootstrap(self) -> None:
        """Fails early, before a command disturbs the nodes only to find that it cannot write the desired state."""
        if self._bootstrap.server_pid is None:
            raise RequestError("the bootstrap server is away", HTTPStatus.SERVICE_UNAVAILABLE)

    async def wish(self, **changes: Any) -> None:
        await self.change_wishes(lambda wishes: replace(wishes, **changes))

    async def change_wishes(self, change: Callable[[Wishes], Wishes]) -> None:
        await self._bootstrap.change_wishes(change)
        self._roster.wishes = self.wishes

    async def follow(self, participants: list[Member]) -> None:
        """Has these nodes reconcile with the desired state, and waits until they have."""
        wishes = self.wishes
        for participant in self._reachable(participants):
            self._links.send(participant.node.name, Follow(wishes))
        await self.claim(participants, follows=True)
        await self.until(
            participants, lambda each: each.standing.followed >= wishes.version and each.standing.is_settled, "done it"
        )

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(CLAIM_SECONDS / 5)
            await self._send_locks(self.present)

    async def end(self) -> None:
        """Unlocks prefill nodes first, or the requests that have waited would be served without them."""
        self.deadline = monotonic() + _UNLOCK_SECONDS
        for role in ("prefill", "decode"):
            participants = [
                participant for participant in self.members if participant.claim and participant.role == role
            ]
            for participant in participants:
                assert participant.claim is not None
                participant.claim = replace(participant.claim, seconds=self.kept_for)
            while (participants := self._reachable(participants)) and self.seconds_left:
                await self._send_locks(participants)
                participants = [each for each in participants if not self._has_ended(each)]

    def _has_ended(self, participant: Member) -> bool:
        granted = participant.standing.claim
        return not granted or granted.ticket != self.ticket or granted == participant.claim

    async def _send_locks(self, participants: list[Member]) -> None:
        asked = (self._links.ask([each.node.name], each.claim) for each in self._reachable(participants) if each.claim)
        await asyncio.gather(*asked)

    def _reachable(self, participants: list[Member]) -> list[Member]:
        """Returns the nodes that answer, after moving each participant to its process's latest incarnation."""
        if any(participant.node.lost for participant in participants):
            successors = {node.process: node for node in self._roster.answering}
            for participant in participants:
                participant.node = successors.get(participant.node.process, participant.node)
        return [participant for participant in participants if not participant.node.lost]
