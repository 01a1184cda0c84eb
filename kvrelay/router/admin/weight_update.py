"""Weight updates: the steps from one version to the next, and copies between nodes over torch.distributed.

`weights.py` has the routes.
"""

import asyncio
import logging
import random
from collections.abc import AsyncIterable, Callable
from functools import partial
from itertools import accumulate, filterfalse
from time import monotonic
from urllib.parse import urlsplit

from msgspec.structs import replace

from kvrelay.protocol.commands import (
    AnnouncedTensors,
    AppendToUpload,
    BroadcastTensors,
    CheckSource,
    CheckWeights,
    DropSource,
    FindPort,
    JoinGroup,
    LeaveGroup,
    ReceiveWeights,
    SendWeights,
    TensorSpec,
    UpdateSource,
    UploadedTensors,
)
from kvrelay.protocol.desired_state import MAX_UPDATED_MODELS, DesiredState, WeightsOverride, WeightsVersion
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.router.admin.pause import check_nothing_is_interrupted, quiesce
from kvrelay.router.admin.transaction import DEFAULT_TIMEOUT_SECONDS, AdminTransaction, Participant, TransactionManager
from kvrelay.router.routing.roster import NodeView

_MAX_PIECE_COPIES = 16  # Nodes that are sent a piece at once, as each message is a copy of it in our memory.
_MAX_REPLACED = 64  # paths and digests; an update of more different checkpoints binds every node of the model
_INCOMPLETE = "it has missed a call, or lacks the version before and has not been sent every tensor"


log = logging.getLogger(__name__)

_RECOVERY_LOCK_SECONDS, _COPY_SECONDS = 10.0, 3600.0
_MAX_BACKOFF_SECONDS = 60.0


class WeightUpdate:
    """Moves the cluster from one weight version to the next. Writing the desired state is what commits the update."""

    def __init__(self, transaction: AdminTransaction, version: str | None, aborts: bool) -> None:
        self._transaction, self._aborts = transaction, aborts
        self._old = transaction.weights
        begun_as = next((each.lock.version for each in transaction.present if each.lock), None)
        self._version = version or begun_as or (self._old or WeightsVersion()).name
        self._nodes = first, *others = [each.initial_model for each in transaction.participants]
        if not all(each.is_of(first.model, first.config) for each in others):
            raise RequestError("the nodes serve different models")
        self._replaced = [*filter(self._is_ours, transaction.desired_state.all_replacements)]
        self.waited_for = 0  # sequences

    async def from_disk(self, path: str, is_local: bool, is_rolling: bool) -> None:
        transaction = self._transaction
        if len(digests := set((await transaction.run_command(CheckWeights(path, is_local))).values())) > 1:
            raise RequestError("the nodes have different files at that path")
        if not transaction.has_failed:
            await self.begin([] if is_rolling else transaction.present)
        if transaction.has_failed:
            return
        new = WeightsVersion(digests.pop().decode(), self._version, path)
        await self._write_overrides([self._override(new)])
        waves = _by_node(_interleaved(transaction.present)) if is_rolling else [transaction.present]
        for wave in waves:
            await self._settle(wave, new)
            is_lost = any(not each.is_gone for each in wave) and all(each.error for each in wave)
            if is_lost and self._is_reversible():
                await self._revert()
                return

    async def begin(self, participants: list[Participant]) -> None:
        """Quiesces these nodes, unless an earlier call of the update has done so."""
        self._transaction.require_bootstrap()
        if not self._aborts:
            check_nothing_is_interrupted(self._transaction.present)
        if not any(each.lock and each.lock.blocks_admission for each in participants):
            decodes = (each.node.report for each in participants if each.role == "decode")
            self.waited_for = sum(report.sequences for report in decodes if report)
            await quiesce(self._transaction, participants, self._aborts)

    async def check(self, specs: list[TensorSpec] | None) -> None:
        if specs:
            await self._transaction.run_command(CheckSource(AnnouncedTensors(specs)))

    async def from_bytes(self, pieces: AsyncIterable[bytes]) -> None:
        size = 0
        try:
            async for piece in pieces:
                participants = self._transaction.present
                for first in range(0, len(participants), _MAX_PIECE_COPIES):
                    await self._transaction.run_command(
                        AppendToUpload(size, piece), participants[first : first + _MAX_PIECE_COPIES]
                    )
                size += len(piece)
        except Exception:
            await self._transaction.run_command(DropSource(UploadedTensors(size)))
            raise
        await self.overwrite(lambda _: UploadedTensors(size))

    async def overwrite(self, source_for: Callable[[Participant], UpdateSource]) -> None:
        """Runs one call of the update: once all nodes have checked their sources, they overwrite their weights."""
        transaction, base = self._transaction, self._old.digest if self._old else None
        is_ready = False
        try:
            await transaction.run_commands({each: CheckSource(source_for(each)) for each in transaction.present})
            if not transaction.has_failed:
                await self.begin(transaction.present)
            is_ready = not transaction.has_failed
        finally:
            if not is_ready:
                await transaction.run_commands({each: DropSource(source_for(each)) for each in transaction.present})
        if is_ready:
            await transaction.change_desired_state(self._with_one_more_call)
            calls = self._calls(transaction.desired_state)
            receive = partial(
                ReceiveWeights,
                lock_id=transaction.lock_id,
                digest=self._digest(calls) or "",
                base=base,
                previous=self._digest(calls - 1),
                seconds=transaction.seconds_left,
            )
            await transaction.run_commands({each: receive(source_for(each)) for each in transaction.present})

    async def keep_open(self, seconds: float) -> None:
        """Keeps the locks beyond this transaction, for the update's next call."""
        await self._transaction.update_locks(self._transaction.present, version=self._version)
        self._transaction.keep_locks_seconds = seconds

    async def commit(self) -> None:
        """Commits if some decode node has a complete new version. Otherwise every changed node rolls back."""
        transaction = self._transaction
        # Refreshes our copy of the desired state, as the last call may have been another router's.
        await transaction.set_desired_state()
        await transaction.update_locks(transaction.present)
        digest = self._digest(self._calls(transaction.desired_state))
        whole = [each for each in transaction.present if digest and each.status.update == digest]
        # Told that no more tensors will come, the nodes compare a tied head with its embedding.
        passed = await transaction.run_command(CheckSource(AnnouncedTensors([])), whole)
        if digest and any(each.role == "decode" for each in passed):
            await self.adopt(WeightsVersion(digest, self._version))
            return
        for participant in transaction.present:
            if digest and participant.status.update != digest:
                participant.error = participant.error or _INCOMPLETE
        await self.abandon()

    async def abandon(self) -> None:
        await self._transaction.reconcile(self._transaction.present)

    async def adopt(self, new: WeightsVersion) -> None:
        await self._write_overrides([self._override(new)])
        await self._settle(self._transaction.present, new)

    async def rename(self) -> None:
        if not (self._old and any(each.node.computes_as(self._old) for each in self._transaction.present)):
            raise RequestError("no node has the current version")
        if any(not each.node.computes_as(self._old) and each.node.expected for each in self._transaction.present):
            raise RequestError("the nodes serve different weights")
        if self._aborts:
            self._transaction.abort_all_requests()
        await self.adopt(replace(self._old, name=self._version))

    def _digest(self, calls: int) -> str | None:
        """The digest counts calls, so a node that missed one has a digest that the desired state will not name."""
        return f"{self._transaction.lock_id}-{calls}" if calls else None

    def _calls(self, desired_state: DesiredState) -> int:
        updates = (each.partition("-") for each in (desired_state.sent, *desired_state.sent_earlier))
        return next((int(calls) for lock_id, _, calls in updates if lock_id == self._transaction.lock_id), 0)

    def _with_one_more_call(self, desired_state: DesiredState) -> DesiredState:
        others = [
            each
            for each in (desired_state.sent, *desired_state.sent_earlier)
            if not each.startswith(self._transaction.lock_id)
        ]
        sent = self._digest(self._calls(desired_state) + 1)
        return replace(desired_state, sent=sent, sent_earlier=tuple(others[:MAX_UPDATED_MODELS]))

    def _is_ours(self, override: WeightsOverride) -> bool:
        return any(map(override.applies_to, self._nodes))

    def _override(self, new: WeightsVersion) -> WeightsOverride:
        """Also binds the nodes that earlier updates bound, as some of those may be down."""
        names = frozenset[str]().union(*(n.names for n in self._nodes), *(each.replaced for each in self._replaced))
        is_known = all(node.names for node in self._nodes) and len(names) <= _MAX_REPLACED
        return WeightsOverride(new, self._nodes[0].model, self._nodes[0].config, names if is_known else frozenset())

    async def _write_overrides(self, ours: list[WeightsOverride]) -> None:
        """Writes this model's weight overrides to the desired state. Other models keep their weights."""

        def change(desired_state: DesiredState) -> DesiredState:
            return desired_state.with_replacements([*ours, *filterfalse(self._is_ours, desired_state.all_replacements)])

        await self._transaction.change_desired_state(change)

    def _is_reversible(self) -> bool:
        """Whether the previous version is on disk, or no node has begun to overwrite it."""
        version = self._transaction.desired_state.version
        following = [each for each in self._transaction.present if each.lock and each.lock.reconciles]
        have_stopped = all(each.status.followed >= version and each.status.is_settled for each in following)
        is_intact = have_stopped and all(each.node.computes_as(self._old) for each in following)
        return bool(self._old and (self._old.path or is_intact))

    async def _settle(self, participants: list[Participant], new: WeightsVersion) -> None:
        await self._transaction.reconcile(participants)
        for participant in participants:
            if participant.status.weights != new:
                participant.error = participant.error or participant.status.failure

    async def _revert(self) -> None:
        transaction = self._transaction
        transaction.deadline = max(transaction.deadline, monotonic() + DEFAULT_TIMEOUT_SECONDS)
        await self._write_overrides(self._replaced)
        await transaction.reconcile(transaction.present)
        for participant in transaction.present:
            participant.error = participant.error or "the update was taken back, as another node has failed"


def _interleaved(participants: list[Participant]) -> list[Participant]:
    """Orders a rolling update so that both versions have their share of both roles throughout."""
    roles = [[each for each in participants if each.role == role] for role in ("prefill", "decode")]
    positions = {each: (number + 0.5) / len(alike) for alike in roles for number, each in enumerate(alike)}
    return sorted(participants, key=positions.__getitem__)


def _by_node(participants: list[Participant]) -> list[list[Participant]]:
    """The replicas of a data-parallel node share their experts, so they are updated together."""
    nodes: dict[str, list[Participant]] = {}
    for each in participants:
        nodes.setdefault(each.node.record.whole_node, []).append(each)
    return list(nodes.values())


async def join_group(
    transaction: AdminTransaction, group: JoinGroup, receivers: list[Participant], sender: Participant | None = None
) -> None:
    """Puts nodes into a torch.distributed group. The receivers get consecutive ranks from `group.rank` on."""
    *firsts, end = accumulate((len(each.node.record.ranks) for each in receivers), initial=group.rank)
    if end > group.world_size:
        raise RequestError(f"the nodes have {end - group.rank} ranks, so `world_size` must be at least {end}")
    if end < group.world_size:  # right for a trainer with several clusters; any other would wait with no clue
        log.warning("the nodes have %d ranks, so the group waits for others from rank %d on", end - group.rank, end)
    ranks = dict(zip(receivers, firsts, strict=True)) | ({sender: 0} if sender else {})
    await transaction.run_commands({each: replace(group, rank=rank) for each, rank in ranks.items()})


def node_with_weights(
    transaction: AdminTransaction, weights: WeightsVersion | None, name: str | None = None, host: str | None = None
) -> Participant:
    """Returns the node with this name or, without a name, the first node that has these weights."""
    for participant in transaction.present:
        is_meant = participant.node.record.id == name if name else weights and _has_whole(participant.node, weights)
        if is_meant and participant.status.weights and host in (None, host_of(participant)):
            return participant
    which = f" called {name!r}" if name else f" at {host!r}" if host else ""
    raise RequestError(f"no node{which} has the weights")


def _has_whole(node: NodeView, weights: WeightsVersion | None) -> bool:
    """A data-parallel node is asked through its first replica, which is out of service if another lacks the weights."""
    replica = node.record.replica
    return node.computes_as(weights) and not (replica and (replica.rank or node.status.state == "out_of_service"))


def host_of(participant: Participant) -> str:
    return urlsplit(participant.node.record.address).hostname or ""


async def copy_from(transaction: AdminTransaction, update: WeightUpdate, source: Participant) -> None:
    """Copies the source's weights to the nodes that have different ones. The source keeps serving."""
    weights = source.status.weights
    assert weights is not None
    receivers = [each for each in transaction.present if not each.node.computes_as(weights)]
    if receivers:
        await update.begin(receivers)
        await copy_weights(transaction, source, receivers)
    await (update.abandon() if all(each.error for each in receivers) and receivers else update.adopt(weights))


async def copy_weights(transaction: AdminTransaction, source: Participant, receivers: list[Participant]) -> None:
    """Broadcasts the source's weights to quiesced receivers, which adopt them once the desired state names them."""
    weights = source.status.weights
    if transaction.has_failed or not weights:
        return
    if not (port := (await transaction.run_command(FindPort(), [source])).get(source)):
        return
    name, size = transaction.lock_id, 1 + sum(len(each.node.record.ranks) for each in receivers)
    group = JoinGroup(
        name=name,
        address=host_of(source),
        port=int(port),
        rank=1,
        world_size=size,
        backend="gloo",
        seconds=transaction.seconds_left,
        is_internal=True,
    )
    await join_group(transaction, group, receivers, source)
    if not transaction.has_failed:
        receive = ReceiveWeights(
            BroadcastTensors(name, None),
            lock_id=transaction.lock_id,
            digest=weights.digest,
            base=None,
            previous=None,
            seconds=transaction.seconds_left,
        )
        await transaction.run_commands(
            {source: SendWeights(name, transaction.seconds_left), **dict.fromkeys(receivers, receive)}
        )
    await transaction.run_command(LeaveGroup(name), [source, *receivers])


async def recover_weights(transactions: TransactionManager) -> None:
    """Copies weights to nodes that lack them and cannot load them, such as one that restarts after a tensor update.

    Runs until cancelled, in every router and worker. Their transactions queue, so the later ones find nothing to do.
    """
    backoff = 0.0
    while True:
        await asyncio.sleep(backoff + random.uniform(0, PROBE_SECONDS))
        nodes = transactions.registry.answering
        if not _possible_copies(nodes):
            backoff = 0.0
        elif not any(node.status.lock for node in nodes):
            try:
                async with transactions.transaction(_RECOVERY_LOCK_SECONDS) as transaction:
                    has_failed = not await _copy_once(transaction, to_one_node=bool(backoff))
            except RequestError:  # another command has come first
                continue
            except Exception:  # whatever it was, the router must go on serving
                log.exception("the copy of the weights has failed, and will be tried again")
                has_failed = True
            backoff = min(2 * backoff or 2.0, _MAX_BACKOFF_SECONDS) if has_failed else 0.0


async def _copy_once(transaction: AdminTransaction, to_one_node: bool) -> bool:
    """Returns whether the copy succeeded. Retries go `to_one_node`, as one bad receiver fails its whole group."""
    participants = {each.node: each for each in transaction.present}
    if transaction.has_failed or not (copies := _possible_copies([*participants])):
        return not transaction.has_failed
    source, nodes = random.choice([*copies.items()])
    receivers = [participants[node] for node in ([random.choice(nodes)] if to_one_node else nodes)]
    names = ", ".join(repr(each.node.record.id) for each in receivers)
    log.info("copying the weights of %r to %s", source.record.id, names)
    transaction.deadline = monotonic() + _COPY_SECONDS
    await quiesce(transaction, receivers, aborts=False)
    await copy_weights(transaction, participants[source], receivers)
    await transaction.reconcile(receivers)
    if errors := "; ".join(f"{each.node.record.id}: {each.error}" for each in transaction.participants if each.error):
        log.warning("the copy of the weights to %s has failed, and will be tried again: %s", names, errors)
    return not errors


def _possible_copies(nodes: list[NodeView]) -> dict[NodeView, list[NodeView]]:
    """Maps each source to the receivers it could serve. Prefers equal TP sizes, at which FP8 quantizes alike."""
    copies: dict[NodeView, list[NodeView]] = {}
    holders = [each for each in nodes if not each.status.lacks]
    for node in (each for each in nodes if each.status.lacks and not _is_draining(each)):
        sources = [each for each in holders if _can_send(each, node)]
        for source in [each for each in sources if len(each.record.ranks) == len(node.record.ranks)] or sources:
            copies.setdefault(source, []).append(node)
    return copies


def _can_send(source: NodeView, receiver: NodeView) -> bool:
    """A node of another precision has rounded the weights differently."""
    is_alike = source.record.fingerprint.kv_dtype == receiver.record.fingerprint.kv_dtype
    is_able = source.status.is_settled and "weights" not in source.status.released and not _is_draining(source)
    return (
        is_alike
        and is_able
        and _has_whole(source, receiver.status.lacks)
        and source.record.whole_node != receiver.record.whole_node
    )


def _is_draining(node: NodeView) -> bool:
    return bool(node.report and node.report.draining)
