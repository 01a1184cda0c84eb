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

_MAX_PIECE_COPIES = 16  # Nodes that are sent a piece at once, as each message is a copy of it in our memory.
_MAX_REPLACED = 64  # paths and digests; an update of more different checkpoints binds every node of the model
_INCOMPLETE = "it has missed a call, or lacks the version before and has not been sent every tensor"


class Update:
    """Moves the cluster from one weight version to the next. Writing the desired state is what commits the update."""

    def __init__(self, turn: Turn, version: str | None, aborts: bool) -> None:
        self._transaction, self._aborts = turn, aborts
        self._old = turn.weights
        begun_as = next((participant.claim.version for participant in turn.present if participant.claim), None)
        self._version = version or begun_as or (self._old or Weights()).name
        self._nodes = first, *others = [participant.started_with for participant in turn.members]
        if not all(each.is_of(first.model, first.config) for each in others):
            raise RequestError("the nodes serve different models")
        self._replaced = [*filter(self._is_ours, turn.wishes.all_replacements)]
        self.waited_for = 0  # sequences

    async def from_disk(self, path: str, is_local: bool, is_rolling: bool) -> None:
        turn = self._transaction
        if len(digests := set((await turn.command(CheckWeights(path, is_local))).values())) > 1:
            raise RequestError("the nodes have different files at that path")
        if not turn.has_failed:
            await self.begin([] if is_rolling else turn.present)
        if turn.has_failed:
            return
        new = Weights(digests.pop().decode(), self._version, path)
        await self._write_replacements([self._replacement(new)])
        for wave in [[participant] for participant in _interleaved(turn.present)] if is_rolling else [turn.present]:
            await self._settle(wave, new)
            is_lost = any(not each.is_gone for each in wave) and all(each.error for each in wave)
            if is_lost and self._is_reversible():
                await self._revert()
                return

    async def begin(self, participants: list[Member]) -> None:
        """Quiesces these nodes, unless an earlier call of the update has done so."""
        self._transaction.require_bootstrap()
        if not self._aborts:
            check_nothing_is_interrupted(self._transaction.present)
        if not any(participant.claim and participant.claim.holds for participant in participants):
            decodes = (participant.node.report for participant in participants if participant.role == "decode")
            self.waited_for = sum(report.sequences for report in decodes if report)
            await hold(self._transaction, participants, self._aborts)

    async def check(self, specs: list[Spec] | None) -> None:
        if specs:
            await self._transaction.command(CheckSource(Announced(specs)))

    async def from_bytes(self, pieces: AsyncIterable[bytes]) -> None:
        size = 0
        try:
            async for piece in pieces:
                participants = self._transaction.present
                for first in range(0, len(participants), _MAX_PIECE_COPIES):
                    await self._transaction.command(
                        AddToParcel(size, piece), participants[first : first + _MAX_PIECE_COPIES]
                    )
                size += len(piece)
        except Exception:
            await self._transaction.command(DropSource(Parcel(size)))
            raise
        await self.take(lambda _: Parcel(size))

    async def take(self, source_for: Callable[[Member], Source]) -> None:
        """Runs one call of the update: once all nodes have checked their sources, they overwrite their weights."""
        turn, base = self._transaction, self._old.digest if self._old else None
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
        """Keeps the locks beyond this transaction, for the update's next call."""
        await self._transaction.claim(self._transaction.present, version=self._version)
        self._transaction.kept_for = seconds

    async def commit(self) -> None:
        """Commits if some decode node has a complete new version. Otherwise every changed node rolls back."""
        turn = self._transaction
        await turn.wish()  # Refreshes our copy of the desired state, as the last call may have been another router's.
        await turn.claim(turn.present)
        digest = self._digest(self._calls(turn.wishes))
        whole = [participant for participant in turn.present if digest and participant.standing.update == digest]
        # Told that no more tensors will come, the nodes compare a tied head with its embedding.
        passed = await turn.command(CheckSource(Announced([])), whole)
        if digest and any(participant.role == "decode" for participant in passed):
            await self.adopt(Weights(digest, self._version))
            return
        for participant in turn.present:
            if digest and participant.standing.update != digest:
                participant.error = participant.error or _INCOMPLETE
        await self.abandon()

    async def abandon(self) -> None:
        await self._transaction.follow(self._transaction.present)

    async def adopt(self, new: Weights) -> None:
        await self._write_replacements([self._replacement(new)])
        await self._settle(self._transaction.present, new)

    async def rename(self) -> None:
        if not (
            self._old and any(participant.node.computes_as(self._old) for participant in self._transaction.present)
        ):
            raise RequestError("no node has the current version")
        if any(
            not participant.node.computes_as(self._old) and participant.node.expected
            for participant in self._transaction.present
        ):
            raise RequestError("the nodes serve different weights")
        if self._aborts:
            self._transaction.abort_all_requests()
        await self.adopt(replace(self._old, name=self._version))

    def _digest(self, calls: int) -> str | None:
        """The digest counts calls, so a node that missed one has a digest that the desired state will not name."""
        return f"{self._transaction.ticket}-{calls}" if calls else None

    def _calls(self, wishes: Wishes) -> int:
        updates = (each.partition("-") for each in (wishes.sent, *wishes.sent_earlier))
        return next((int(calls) for ticket, _, calls in updates if ticket == self._transaction.ticket), 0)

    def _with_one_more_call(self, wishes: Wishes) -> Wishes:
        others = [each for each in (wishes.sent, *wishes.sent_earlier) if not each.startswith(self._transaction.ticket)]
        sent = self._digest(self._calls(wishes) + 1)
        return replace(wishes, sent=sent, sent_earlier=tuple(others[:MAX_UPDATED_MODELS]))

    def _is_ours(self, replacement: Replacement) -> bool:
        return any(map(replacement.binds, self._nodes))

    def _replacement(self, new: Weights) -> Replacement:
        """Also binds the nodes that earlier updates bound, as some of those may be down."""
        names = frozenset[str]().union(*(n.names for n in self._nodes), *(each.replaced for each in self._replaced))
        is_known = all(node.names for node in self._nodes) and len(names) <= _MAX_REPLACED
        return Replacement(new, self._nodes[0].model, self._nodes[0].config, names if is_known else frozenset())

    async def _write_replacements(self, ours: list[Replacement]) -> None:
        """Writes this model's replacements to the desired state. Other models keep their weights."""

        def change(wishes: Wishes) -> Wishes:
            return wishes.with_replacements([*ours, *filterfalse(self._is_ours, wishes.all_replacements)])

        await self._transaction.change_wishes(change)

    def _is_reversible(self) -> bool:
        """Whether the previous version is on disk, or no node has begun to overwrite it."""
        version = self._transaction.wishes.version
        following = [
            participant for participant in self._transaction.present if participant.claim and participant.claim.follows
        ]
        have_stopped = all(each.standing.followed >= version and each.standing.is_settled for each in following)
        is_intact = have_stopped and all(each.node.computes_as(self._old) for each in following)
        return bool(self._old and (self._old.path or is_intact))

    async def _settle(self, participants: list[Member], new: Weights) -> None:
        await self._transaction.follow(participants)
        for participant in participants:
            if participant.standing.weights != new:
                participant.error = participant.error or participant.standing.failure

    async def _revert(self) -> None:
        turn = self._transaction
        turn.deadline = max(turn.deadline, monotonic() + DEFAULT_SECONDS)
        await self._write_replacements(self._replaced)
        await turn.follow(turn.present)
        for participant in turn.present:
            participant.error = participant.error or "the update was taken back, as another node has failed"


def _interleaved(participants: list[Member]) -> list[Member]:
    """Orders a rolling update so that both versions have their share of both roles throughout."""
    roles = [
        [participant for participant in participants if participant.role == role] for role in ("prefill", "decode")
    ]
    positions = {
        participant: (number + 0.5) / len(alike) for alike in roles for number, participant in enumerate(alike)
    }
    return sorted(participants, key=positions.__getitem__)
