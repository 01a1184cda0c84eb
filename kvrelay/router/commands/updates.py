"""Takes a cluster from one version of the weights to the next. The change of the wishes is what commits it."""

from collections.abc import AsyncIterable, Callable
from itertools import filterfalse
from time import monotonic

from msgspec.structs import replace

from kvrelay.protocol.commands import (
    AddToParcel,
    Announced,
    CheckSource,
    CheckWeights,
    DropSource,
    Parcel,
    Source,
    Spec,
    TakeWeights,
)
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.wishes import MAX_UPDATED_MODELS, Replacement, Weights, Wishes
from kvrelay.router.commands.pausing import check_nothing_is_interrupted, hold
from kvrelay.router.commands.turns import DEFAULT_SECONDS, Member, Turn

_PARCEL_COPIES = 16  # nodes that are sent a piece at once: each message is a copy of it in our memory
_MOST_REPLACED = 64  # paths and digests; an update of more different checkpoints binds every node of the model
_INCOMPLETE = "it has missed a call, or lacks the version before and has not been sent every tensor"


class Update:
    def __init__(self, turn: Turn, version: str | None, aborts: bool) -> None:
        self._turn, self._aborts = turn, aborts
        self._old = turn.weights
        begun_as = next((member.claim.version for member in turn.present if member.claim), None)
        self._version = version or begun_as or (self._old or Weights()).name
        self._nodes = first, *others = [member.started_with for member in turn.members]
        if not all(each.is_of(first.model, first.config) for each in others):
            raise RequestError("the nodes serve different models")
        self._replaced = [*filter(self._is_ours, turn.wishes.all_replacements)]
        self.waited_for = 0  # sequences

    async def from_disk(self, path: str, is_local: bool, is_rolling: bool) -> None:
        turn = self._turn
        if len(digests := set((await turn.command(CheckWeights(path, is_local))).values())) > 1:
            raise RequestError("the nodes have different files at that path")
        if not turn.has_failed:
            await self.begin([] if is_rolling else turn.present)
        if turn.has_failed:
            return
        new = Weights(digests.pop().decode(), self._version, path)
        await self._desire([self._replacement(new)])
        for wave in [[member] for member in _interleaved(turn.present)] if is_rolling else [turn.present]:
            await self._settle(wave, new)
            is_lost = any(not each.is_gone for each in wave) and all(each.error for each in wave)
            if is_lost and self._is_reversible():
                await self._revert()
                return

    async def begin(self, members: list[Member]) -> None:
        """Has these nodes finish their requests and take no more, unless an earlier call of the update has."""
        self._turn.require_bootstrap()
        if not self._aborts:
            check_nothing_is_interrupted(self._turn.present)
        if not any(member.claim and member.claim.holds for member in members):
            decodes = (member.node.report for member in members if member.role == "decode")
            self.waited_for = sum(report.sequences for report in decodes if report)
            await hold(self._turn, members, self._aborts)

    async def check(self, specs: list[Spec] | None) -> None:
        if specs:
            await self._turn.command(CheckSource(Announced(specs)))

    async def from_bytes(self, pieces: AsyncIterable[bytes]) -> None:
        size = 0
        try:
            async for piece in pieces:
                members = self._turn.present
                for first in range(0, len(members), _PARCEL_COPIES):
                    await self._turn.command(AddToParcel(size, piece), members[first : first + _PARCEL_COPIES])
                size += len(piece)
        except Exception:
            await self._turn.command(DropSource(Parcel(size)))
            raise
        await self.take(lambda _: Parcel(size))

    async def take(self, source_for: Callable[[Member], Source]) -> None:
        """One call of an update: once all nodes have checked their sources, they overwrite their weights."""
        turn, base = self._turn, self._old.digest if self._old else None
        is_ready = False
        try:
            await turn.commands({each: CheckSource(source_for(each)) for each in turn.present})
            if not turn.has_failed:
                await self.begin(turn.present)
            is_ready = not turn.has_failed
        finally:
            if not is_ready:
                await turn.commands({each: DropSource(source_for(each)) for each in turn.present})
        if is_ready:
            await turn.change_wishes(self._with_one_more_call)
            calls = self._calls(turn.wishes)
            terms = turn.ticket, self._digest(calls) or "", base, self._digest(calls - 1), turn.seconds_left
            await turn.commands({each: TakeWeights(source_for(each), *terms) for each in turn.present})

    async def keep_open(self, seconds: float) -> None:
        """The claims outlast this turn, for the update's next call."""
        await self._turn.claim(self._turn.present, version=self._version)
        self._turn.kept_for = seconds

    async def commit(self) -> None:
        """If a decode node could serve what has been sent. Otherwise each node that has been changed goes back."""
        turn = self._turn
        await turn.wish()  # which brings our copy up to date, as the last call may have been another router's
        await turn.claim(turn.present)
        digest = self._digest(self._calls(turn.wishes))
        whole = [member for member in turn.present if digest and member.standing.update == digest]
        # Told that no more tensors will come, the nodes compare a tied head with its embedding.
        passed = await turn.command(CheckSource(Announced([])), whole)
        if digest and any(member.role == "decode" for member in passed):
            await self.adopt(Weights(digest, self._version))
            return
        for member in turn.present:
            if digest and member.standing.update != digest:
                member.error = member.error or _INCOMPLETE
        await self.abandon()

    async def abandon(self) -> None:
        await self._turn.follow(self._turn.present)

    async def adopt(self, new: Weights) -> None:
        await self._desire([self._replacement(new)])
        await self._settle(self._turn.present, new)

    async def rename(self) -> None:
        if not (self._old and any(member.node.computes_as(self._old) for member in self._turn.present)):
            raise RequestError("no node has the current version")
        if any(not member.node.computes_as(self._old) and member.node.expected for member in self._turn.present):
            raise RequestError("the nodes serve different weights")
        if self._aborts:
            self._turn.abort_all_requests()
        await self.adopt(replace(self._old, name=self._version))

    def _digest(self, calls: int) -> str | None:
        """A node that misses a call ends up with another digest than the wishes will name."""
        return f"{self._turn.ticket}-{calls}" if calls else None

    def _calls(self, wishes: Wishes) -> int:
        updates = (each.partition("-") for each in (wishes.sent, *wishes.sent_earlier))
        return next((int(calls) for ticket, _, calls in updates if ticket == self._turn.ticket), 0)

    def _with_one_more_call(self, wishes: Wishes) -> Wishes:
        others = [each for each in (wishes.sent, *wishes.sent_earlier) if not each.startswith(self._turn.ticket)]
        sent = self._digest(self._calls(wishes) + 1)
        return replace(wishes, sent=sent, sent_earlier=tuple(others[:MAX_UPDATED_MODELS]))

    def _is_ours(self, replacement: Replacement) -> bool:
        return any(map(replacement.binds, self._nodes))

    def _replacement(self, new: Weights) -> Replacement:
        """It also binds the nodes that the updates before it did, as some of those may be down."""
        names = frozenset[str]().union(*(n.names for n in self._nodes), *(each.replaced for each in self._replaced))
        is_known = all(node.names for node in self._nodes) and len(names) <= _MOST_REPLACED
        return Replacement(new, self._nodes[0].model, self._nodes[0].config, names if is_known else frozenset())

    async def _desire(self, ours: list[Replacement]) -> None:
        """Other models keep their weights."""

        def change(wishes: Wishes) -> Wishes:
            return wishes.with_replacements([*ours, *filterfalse(self._is_ours, wishes.all_replacements)])

        await self._turn.change_wishes(change)

    def _is_reversible(self) -> bool:
        """The version before is on a disk, or no node has begun to overwrite it."""
        version = self._turn.wishes.version
        following = [member for member in self._turn.present if member.claim and member.claim.follows]
        have_stopped = all(each.standing.followed >= version and each.standing.is_settled for each in following)
        is_intact = have_stopped and all(each.node.computes_as(self._old) for each in following)
        return bool(self._old and (self._old.path or is_intact))

    async def _settle(self, members: list[Member], new: Weights) -> None:
        await self._turn.follow(members)
        for member in members:
            if member.standing.weights != new:
                member.error = member.error or member.standing.failure

    async def _revert(self) -> None:
        turn = self._turn
        turn.deadline = max(turn.deadline, monotonic() + DEFAULT_SECONDS)
        await self._desire(self._replaced)
        await turn.follow(turn.present)
        for member in turn.present:
            member.error = member.error or "the update was taken back, as another node has failed"


def _interleaved(members: list[Member]) -> list[Member]:
    """So that each version has its share of both roles all along."""
    roles = [[member for member in members if member.role == role] for role in ("prefill", "decode")]
    places = {member: (number + 0.5) / len(alike) for alike in roles for number, member in enumerate(alike)}
    return sorted(members, key=places.__getitem__)
