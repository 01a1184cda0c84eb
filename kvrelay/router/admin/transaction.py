"""Admin transactions: how a command that acts on every node is run.

The router takes an expiring lock on every node, in a fixed order, so the commands of all routers queue and cannot
deadlock. It then sends commands to the ranks, and writes the new desired state to the bootstrap server.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.protocol.commands import RankCommand
from kvrelay.protocol.desired_state import (
    MAX_SECONDS,
    DesiredState,
    InitialModel,
    NodeLock,
    NodeStatus,
    SetDesiredState,
    WeightsVersion,
)
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.events import Disconnected, Received
from kvrelay.protocol.messages import NodeReport, Probe
from kvrelay.router.http import bodies
from kvrelay.router.http.app import Auth, Route, RouteDoc
from kvrelay.router.http.bodies import Json, read_admin_body
from kvrelay.router.http.responses import json_response, native_error
from kvrelay.router.links import NodeLinks, NodeRpcClient
from kvrelay.router.observability.metrics import node_state
from kvrelay.router.routing.roster import NodeRegistry, NodeView

DEFAULT_TIMEOUT_SECONDS = 600.0
LOCK_SECONDS = 10.0  # How long a dead router's locks stand.
_ABSENCE_SECONDS = 3.0  # for a node to redial, or to come back as its next incarnation
_UNLOCK_SECONDS = 2.0
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.002, 0.1


_REMEMBERED_LOCK_IDS = 1024


@dataclass(eq=False, slots=True)
class Participant:
    """A node in a transaction, followed through any number of incarnations."""

    node: NodeView  # the latest
    lock: NodeLock | None = None  # once it is granted
    error: str = ""
    response_fields: dict[str, Any] = field(default_factory=dict)  # extra fields for its entry in the response
    is_gone: bool = False  # it reconciles with the desired state by itself if it returns

    @property
    def status(self) -> NodeStatus:
        return self.node.status

    @property
    def role(self) -> str:
        return self.node.record.role

    @property
    def initial_model(self) -> InitialModel:
        record = self.node.record
        config = record.model.computation if record.model else ""
        return InitialModel(record.fingerprint.model, config, self.status.first)


class AdminTransaction:
    """One command's locks on the nodes, and what it can do while it holds them."""

    def __init__(self, manager: "TransactionManager", lock_id: str, nodes: Iterable[NodeView], deadline: float) -> None:
        self.lock_id, self.deadline = lock_id, deadline
        self.participants = [*map(Participant, sorted(nodes, key=attrgetter("process")))]
        self.keep_locks_seconds = 0.0  # how long the locks outlive the transaction
        self._registry, self._links = manager.registry, manager.links
        self._node_rpc, self._bootstrap = manager.node_rpc, manager.bootstrap

    @property
    def present(self) -> list[Participant]:
        return [each for each in self.participants if not each.is_gone]

    @property
    def has_failed(self) -> bool:
        return not self.present or any(each.error for each in self.present)

    @property
    def desired_state(self) -> DesiredState:
        return self._bootstrap.desired_state

    @property
    def weights(self) -> WeightsVersion | None:
        """The current version, though it may be that no node has it."""
        desired = (self.desired_state.weights_for(each.initial_model) for each in self.participants)
        return next(filter(None, desired), None) or self._registry.weights

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - monotonic())

    async def begin(self) -> None:
        """Locks the nodes in a fixed order, so that two routers cannot deadlock."""
        for participant in self.participants:
            granted = participant.status.lock
            lock = granted if granted and granted.lock_id == self.lock_id else NodeLock(self.lock_id, 0)
            participant.lock = replace(lock, seconds=LOCK_SECONDS)
            await self.update_locks([participant])
            if participant.error and not participant.is_gone:
                raise RequestError("other commands have kept this one waiting for its `timeout`", HTTPStatus.CONFLICT)
        # The last transaction may have been another router's, whose desired state reached the nodes before us.
        await self.wait_until(
            self.present, lambda each: each.status.followed <= self.desired_state.version, "agreed with us"
        )

    async def update_locks(self, participants: list[Participant], **changes: Any) -> None:
        """Resends the nodes' locks with these changes. On return, their statuses reflect everything sent so far."""
        for participant in participants:
            assert participant.lock is not None
            participant.lock = replace(participant.lock, number=participant.lock.number + 1, **changes)
        await self.wait_until(participants, lambda each: each.status.lock == each.lock, "answered")

    async def wait_until(
        self, participants: list[Participant], is_done: Callable[[Participant], bool], what: str, seconds: float = inf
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

    async def run_command(
        self, command: RankCommand, participants: list[Participant] | None = None
    ) -> dict[Participant, bytes]:
        """Runs a command on these nodes (by default, all). Returns the successful results; failures go to `error`."""
        return await self.run_commands(dict.fromkeys(self.present if participants is None else participants, command))

    async def run_commands(self, commands: Mapping[Participant, RankCommand]) -> dict[Participant, bytes]:
        calls = {
            each: self._node_rpc.start_command(each.node, command)
            for each, command in commands.items()
            if not each.is_gone
        }
        while waiting := [call for each, call in calls.items() if not call.done() and not each.node.lost]:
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
        self._node_rpc.abort_everywhere(None)

    def require_bootstrap(self) -> None:
        """Fails early, before a command disturbs the nodes only to find that it cannot write the desired state."""
        if self._bootstrap.server_pid is None:
            raise RequestError("the bootstrap server is away", HTTPStatus.SERVICE_UNAVAILABLE)

    async def set_desired_state(self, **changes: Any) -> None:
        await self.change_desired_state(lambda desired_state: replace(desired_state, **changes))

    async def change_desired_state(self, change: Callable[[DesiredState], DesiredState]) -> None:
        await self._bootstrap.change_desired_state(change)
        self._registry.desired_state = self.desired_state

    async def reconcile(self, participants: list[Participant]) -> None:
        """Has these nodes reconcile with the desired state, and waits until they have."""
        desired_state = self.desired_state
        for participant in self._reachable(participants):
            self._links.send(participant.node.name, SetDesiredState(desired_state))
        await self.update_locks(participants, reconciles=True)
        await self.wait_until(
            participants,
            lambda each: each.status.followed >= desired_state.version and each.status.is_settled,
            "done it",
        )

    async def renew_locks(self) -> None:
        while True:
            await asyncio.sleep(LOCK_SECONDS / 5)
            await self._send_locks(self.present)

    async def end(self) -> None:
        """Unlocks prefill nodes first, or the requests that have waited would be served without them."""
        self.deadline = monotonic() + _UNLOCK_SECONDS
        for role in ("prefill", "decode"):
            participants = [each for each in self.participants if each.lock and each.role == role]
            for participant in participants:
                assert participant.lock is not None
                participant.lock = replace(participant.lock, seconds=self.keep_locks_seconds)
            while (participants := self._reachable(participants)) and self.seconds_left:
                await self._send_locks(participants)
                participants = [each for each in participants if not self._has_ended(each)]

    def _has_ended(self, participant: Participant) -> bool:
        granted = participant.status.lock
        return not granted or granted.lock_id != self.lock_id or granted == participant.lock

    async def _send_locks(self, participants: list[Participant]) -> None:
        asked = (self._links.ask([each.node.name], each.lock) for each in self._reachable(participants) if each.lock)
        await asyncio.gather(*asked)

    def _reachable(self, participants: list[Participant]) -> list[Participant]:
        """Returns the nodes that answer, after moving each participant to its process's latest incarnation."""
        if any(each.node.lost for each in participants):
            successors = {node.process: node for node in self._registry.answering}
            for participant in participants:
                participant.node = successors.get(participant.node.process, participant.node)
        return [each for each in participants if not each.node.lost]


class TransactionManager:
    """Runs this router's admin transactions one after the other."""

    def __init__(
        self, registry: NodeRegistry, links: NodeLinks, node_rpc: NodeRpcClient, bootstrap: BootstrapClient
    ) -> None:
        self.registry, self.links, self.node_rpc, self.bootstrap = registry, links, node_rpc, bootstrap
        self._queue, self._queue_within_an_update = asyncio.Lock(), asyncio.Lock()
        self._ended = deque[str](maxlen=_REMEMBERED_LOCK_IDS)

    @property
    def is_busy(self) -> bool:
        return self._queue.locked() or self._queue_within_an_update.locked()

    def handle(self, event: Received | Disconnected) -> None:
        """Unlocks a node that was unreachable when its transaction ended, and sends it the current desired state."""
        match event:
            case Received(node, NodeReport(status=NodeStatus(lock=NodeLock(lock_id)))) if lock_id in self._ended:
                self.links.send(node, SetDesiredState(self.bootstrap.desired_state))
                self.links.send(node, NodeLock(lock_id, 0))

    @asynccontextmanager
    async def transaction(
        self, seconds: float = DEFAULT_TIMEOUT_SECONDS, lock_id: str | None = None
    ) -> AsyncIterator[AdminTransaction]:
        """Opens a transaction. Given a lock id, it resumes an earlier one whose locks were kept."""
        deadline = monotonic() + seconds
        async with _acquire_within(self._queue_within_an_update if lock_id else self._queue, seconds):
            transaction = AdminTransaction(self, lock_id or secrets.token_hex(16), await self._nodes(lock_id), deadline)
            renewing = asyncio.create_task(transaction.renew_locks())
            try:
                await transaction.begin()
                yield transaction
            finally:
                renewing.cancel()
                await transaction.end()
                if not transaction.keep_locks_seconds:
                    self._ended.append(transaction.lock_id)

    async def _nodes(self, lock_id: str | None) -> list[NodeView]:
        if lock_id:
            await self.links.ask([node.name for node in self.registry.answering], Probe())
            nodes = [n for n in self.registry.answering if n.status.lock and n.status.lock.lock_id == lock_id]
            if not nodes:
                raise RequestError("no update with that `update_id` is open: it has ended, failed or timed out")
            return nodes
        if not self.registry.answering:
            raise RequestError("no node answers", HTTPStatus.SERVICE_UNAVAILABLE)
        return self.registry.answering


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


class CommandRequest(Struct, kw_only=True):
    # seconds, including the wait for other commands
    timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] = DEFAULT_TIMEOUT_SECONDS


_Body = TypeVar("_Body", bound=CommandRequest)
# An action returns extra fields for the standard response, or a response of its own.
CommandAction = Callable[[AdminTransaction, _Body], Awaitable[Json | web.Response | None]]


class CommandRoutes:
    """Declares the routes whose action runs in a transaction, and builds their standard response."""

    def __init__(self, transactions: TransactionManager, on_loopback: bool) -> None:
        self._transactions = transactions
        self.on_loopback = on_loopback  # Nodes allow any local path only to a router that is bound to loopback.

    def route(
        self,
        methods: str,
        path: str,
        summary: str,
        kind: type[_Body],
        act: CommandAction[_Body],
        *,
        unsupported: bodies.Unsupported | None = None,
        response: Any = Json,
    ) -> Route:
        async def handle(request: web.Request) -> web.Response:
            return await self.run(bodies.parse(await read_admin_body(request), kind, unsupported or {}), act)

        doc = RouteDoc(summary, [kind], response=response)
        return Route(methods, path, handle, doc, errors=native_error, auth=Auth.ADMIN_KEY)

    async def run(self, body: _Body, act: CommandAction[_Body]) -> web.Response:
        # A client that disconnects must not leave the command half done.
        return await asyncio.shield(self._run(body, act))

    async def _run(self, body: _Body, act: CommandAction[_Body]) -> web.Response:
        transaction = None
        try:
            async with self._transactions.transaction(body.timeout, getattr(body, "update_id", None)) as transaction:
                extra = await act(transaction, body)
        except RequestError as error:
            nodes = (
                [_describe_participant(each, str(error)) for each in transaction.participants] if transaction else []
            )
            return json_response({"success": False, "message": str(error), "nodes": nodes}, error.status)
        if isinstance(extra, web.Response) and not transaction.has_failed:
            return extra
        return _outcome(transaction, extra if isinstance(extra, dict) else {})


def _outcome(transaction: AdminTransaction, extra: Json) -> web.Response:
    """Builds the response. A node that has gone is no failure: if it returns, it reconciles with the desired state."""
    errors = "; ".join(f"{each.node.record.id}: {each.error}" for each in transaction.participants if each.error)
    message = errors or f"Done on {len(transaction.participants)} node{'s' * (len(transaction.participants) > 1)}."
    nodes = [_describe_participant(each, each.error) | each.response_fields for each in transaction.participants]
    body = {"success": not transaction.has_failed, "message": message, **extra, "nodes": nodes}
    return json_response(body, 400 if transaction.has_failed else 200)


def _describe_participant(participant: Participant, error: str) -> Json:
    record, weights = participant.node.record, None if participant.node.lost else participant.status.weights
    identity = {"id": record.id, "role": record.role, "success": not error, "message": error}
    return identity | {"state": node_state(participant.node), "weight_version": weights and weights.name}
