"""The main functions of a node's ranks.

Rank 0 runs the step loop, in one incarnation after another. The other ranks run the orders that it sends them. On a
data-parallel node, that holds for each replica.
"""

import faulthandler
import gc
import logging
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.decode_node.prealloc_queue import DecodeConfig
from kvrelay.decode_node.role import DecodeRole
from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.faults import Faults
from kvrelay.net.auth import ClusterAuth
from kvrelay.net.events_config import KvEventsConfig
from kvrelay.net.ports import Rendezvous
from kvrelay.net.sockets import new_incarnation
from kvrelay.node.grammar.pool import GrammarWorkerPool
from kvrelay.node.interfaces import LoopOutputs, Role, StopRanks
from kvrelay.node.kv_events import KvEventPublisher
from kvrelay.node.loop import StepLoop
from kvrelay.node.mailbox import Mailbox
from kvrelay.node.peers import PeerTracker
from kvrelay.node.rank import RankWorker
from kvrelay.node.rank_group import DistributedRankGroup, RankGroup
from kvrelay.node.replica_links import ReplicaLinks
from kvrelay.node.server import NodeServer, Registration
from kvrelay.prefill_node import PrefillRole
from kvrelay.protocol.addresses import url
from kvrelay.protocol.directory import EventsAddress, ModelCard, NodeRecord, RankAddress, RoleName
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Stopping
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.settings import NodeSettings, TimingSettings

log = logging.getLogger(__name__)

# The old role stays this long to refuse late requests: the process does not exit, so peers get no proof that way.
_LINGER_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class RankInfo:
    """The identity of one rank's process within its node and cluster."""

    role: RoleName
    node_id: str | None
    parallel: ParallelConfig
    rendezvous: Rendezvous | None  # None for a node of one rank
    advertised: str  # the host's address
    on_fatal: Callable[[str], None]  # ends the process, from any thread, with this cause
    card: ModelCard | None = None  # of a named model
    auto_role: bool = False


@dataclass(frozen=True, slots=True)
class NodeContext:
    """Everything that a node's incarnations share."""

    id: str
    host: str
    url: str
    settings: NodeSettings
    timing: TimingSettings
    faults: Faults
    rank: RankWorker
    grammar_pool: GrammarWorkerPool
    mailbox: Mailbox
    server: NodeServer
    events: KvEventPublisher
    card: ModelCard | None
    auto_role: bool
    replicas: ReplicaLinks | None = None


def run_leader(
    settings: NodeSettings,
    timing: TimingSettings,
    auth: ClusterAuth,
    info: RankInfo,
    http: socket.socket,
    bootstrap: BootstrapClient,
) -> str | None:
    """The main function of rank 0. Returns once the node has drained: None if it was told to, and else the reason."""
    host, http_port = http.getsockname()[:2]
    server = NodeServer(http, bootstrap)
    events_config = KvEventsConfig.parse(settings.kv_events_config).for_nodes(info.parallel.dp)[info.parallel.dp_rank]
    events = KvEventPublisher(auth, host, KvEventsConfig.parse(events_config))
    group = _join_ranks(info, info.rendezvous) if info.rendezvous else RankGroup()
    faults = _new_faults(settings, info, group)
    mailbox = Mailbox(auth, host, faults)
    replicas = (
        ReplicaLinks(group, info.on_fatal)
        if isinstance(group, DistributedRankGroup) and group.parallel.dp > 1
        else None
    )
    rank = RankWorker(settings, group, info.advertised, faults, mailbox.wake)
    node_id = info.node_id or f"{info.role}-{(replicas.replica.node if replicas else secrets.token_hex(3))[:6]}"
    if replicas:
        replicas.attach(rank, mailbox.wake)
        node_id += f".dp{replicas.replica.rank}"
    node = NodeContext(
        id=node_id,
        host=info.advertised,
        url=url("http", info.advertised, http_port),
        settings=settings,
        timing=timing,
        faults=faults,
        rank=rank,
        grammar_pool=GrammarWorkerPool(rank.folder, rank.limits.vocab_size, mailbox.post),
        mailbox=mailbox,
        server=server,
        events=events,
        replicas=replicas,
        card=info.card
        and msgspec.structs.replace(info.card, tokenizer=rank.fingerprint.tokenizer, model=rank.model_id),
        auto_role=info.auto_role,
    )
    current = NodeIncarnation(node, info.role)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C ends it
        mailbox.post(Stopping())

    signal.signal(signal.SIGINT, drain)
    signal.signal(signal.SIGTERM, drain)
    gc.freeze()  # a full collection over all that torch has imported would stall every stream
    watchdog_seconds = settings.watchdog_seconds or (30 if rank.sizes.device.type == "cuda" else 300)
    _start_watchdog(lambda: current.loop.heartbeat, watchdog_seconds, info.on_fatal)
    while next_role := current.run():
        current = NodeIncarnation(node, next_role, current)
    group.send_order(StopRanks())
    events.close()
    return current.restart_reason


def run_follower(
    settings: NodeSettings, info: RankInfo, http: socket.socket | None, bootstrap: BootstrapClient
) -> None:
    """The main function of the ranks other than 0. Returns when rank 0 tells them to stop."""
    assert info.rendezvous is not None
    if http:
        NodeServer(http, bootstrap)  # a further host answers /health, but never registers
    group = _join_ranks(info, info.rendezvous)
    rank = RankWorker(settings, group, info.advertised, _new_faults(settings, info, group), wake=lambda: None)
    gc.freeze()
    for order in group.receive_orders():
        rank.run_order(order, info.on_fatal)


class NodeIncarnation:
    """One run of a node in one role: it registers, serves and drains. The weights and the KV pool can outlast it."""

    def __init__(self, node: NodeContext, role: RoleName, previous: "NodeIncarnation | None" = None) -> None:
        self.restart_reason: str | None = None  # set if the process must exit although nobody asked it to
        self._node = node
        # Sessions live in the RPC handler, so it is kept for as long as the role stays the same.
        self._rpc_handler: RpcHandler = (
            previous._rpc_handler if previous and previous._record.role == role else RpcHandler(node.server.lease)
        )
        node.rank.reconciler.begin_incarnation()
        self._record: NodeRecord = _new_record(node, role)
        scheduler = node.rank.new_scheduler()
        self._role = new_role(node, self._record, scheduler, self._rpc_handler)
        node.events.publish_cleared()
        outputs = LoopOutputs(
            send=node.mailbox.send,
            compute_mask=node.grammar_pool.request_mask,
            publish=partial(node.events.count_and_publish, scheduler.counters),
        )
        self.loop = StepLoop(
            self._role, scheduler, node.rank, outputs, node.timing.drain_seconds, reconciler=node.rank.reconciler
        )
        self._run_once = partial(node.replicas.run_once, self.loop) if node.replicas else self.loop.run_once

    def run(self) -> RoleName | None:
        """Serves until the incarnation ends. Returns the role of the next one, or None if the node is to exit."""
        node, loop = self._node, self.loop
        peers = PeerTracker(self._record, node.rank.backend.has_exited, node.mailbox.post)
        node.server.register(registration := Registration(self._record, peers, lambda: loop.report, node.mailbox.post))
        self._log_ready()
        wait: float | None = 0
        while wait is not None:
            wait = self._run_once(node.mailbox.receive(wait), time.monotonic())
        self.restart_reason = loop.restart_reason and f"{loop.restart_reason}; only a new process gets them back"
        # Without a drain, the incarnation has ended to release or resume memory, and the role stays.
        next_role = loop.next_role if self._role.draining else self._record.role
        if next_role:
            self._role.give_up()
            registration.deregister()
            peers.update({})
            self._wait_until_pool_is_unused()
            node.mailbox.close()
            next_role = loop.next_role if self._role.draining else next_role  # a signal may have come meanwhile
        else:
            node.mailbox.close()  # first, so that routers retry the remaining streams without waiting for the directory
            registration.deregister()
        return None if self.restart_reason else next_role

    def _wait_until_pool_is_unused(self) -> None:
        node, start = self._node, time.monotonic()
        linger = _LINGER_SECONDS if self._record.has_pool else 0
        while (now := time.monotonic()) < start + linger or not self.loop.is_empty:
            if now > start + _LINGER_SECONDS + node.settings.quarantine_seconds:
                self.restart_reason = "the pool cannot be emptied, as a write to or from it may still be under way"
                return
            self._run_once(node.mailbox.receive(0.01), time.monotonic())

    def _log_ready(self) -> None:
        record, sizes = self._record, self._node.rank.sizes
        if record.faults:
            log.warning("*** FAULT INJECTION IS ON: %s ***", record.faults)
        if idle := self._node.faults.inactive_on(record.role):
            log.info("these faults act only on the other role: %s", ", ".join(idle))
        if not record.has_pool:
            log.info("serves nothing until its memory is resumed")
            return
        log.info(
            "ready to %s on %s, %s, in %s, with KV for %d tokens; transfers by %s",
            record.role,
            sizes.device,
            sizes.parallel,
            record.fingerprint.kv_dtype,
            sizes.pages * sizes.page_size,
            record.fingerprint.transfer,
        )


def _new_record(node: NodeContext, role: RoleName) -> NodeRecord:
    """The directory record of a new incarnation. Opens the mailbox, and validates the record by a round trip."""
    incarnation, rank, ranks = new_incarnation(), node.rank, node.rank.resources.addresses
    record = NodeRecord(
        id=node.id,
        incarnation=incarnation,
        role=role,
        address=url("tcp", node.host, node.mailbox.open(incarnation)),
        url=node.url,
        fingerprint=rank.fingerprint,
        max_tokens=rank.sizes.max_tokens,
        ranks=tuple(RankAddress(each.pid, b"", ()) for each in ranks) if rank.reconciler.is_dormant else ranks,
        capacity=rank.sizes.slots + node.settings.max_queued,
        faults=node.faults.active_on(role),
        local_prefill_below=node.settings.local_prefill_below,
        events=EventsAddress(*(url("tcp", node.host, port) for port in node.events.ports)),
        model=rank.model_id,
        publishes_checkpoints=bool(rank.sizes.state_groups),
        card=node.card,
        prefills_for_peers=node.auto_role and role == "decode",
        replica=node.replicas.replica if node.replicas else None,
    )
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=NodeRecord)
    except msgspec.ValidationError as error:
        raise StartupError(f"--node-id or --advertise-host cannot be registered: {error}") from error


def new_role(node: NodeContext, record: NodeRecord, scheduler: Scheduler, rpc_handler: RpcHandler) -> Role:
    settings = node.settings
    config = DecodeConfig(
        capacity=record.capacity,
        local_prefill_below=settings.local_prefill_below,
        checksum=settings.kv_checksum,
        silence_seconds=node.timing.silence_seconds,
        quarantine_seconds=settings.quarantine_seconds,
        quarantine_limit=settings.quarantine_limit,
        fetches=not settings.no_kv_fetch,
        move_after=node.faults.tokens_before_move(),
    )
    slots, reconciler = node.rank.resources.slots, node.rank.reconciler
    if record.role == "prefill":
        return PrefillRole(scheduler, slots, record, config, reconciler=reconciler, faults=node.faults)
    return DecodeRole(
        scheduler, slots, record, config, reconciler=reconciler, faults=node.faults, rpc_handler=rpc_handler
    )


def _join_ranks(info: RankInfo, rendezvous: Rendezvous) -> DistributedRankGroup:
    return DistributedRankGroup(info.parallel, rendezvous, info.advertised, info.on_fatal)


def _new_faults(settings: NodeSettings, info: RankInfo, group: RankGroup) -> Faults:
    seed = secrets.token_hex(8) if settings.fault_seed is None else f"{settings.fault_seed} {info.node_id}"
    seed = f"{group.exchange_at_startup('seed', seed)[0]} {info.role}"
    if replica := info.parallel.dp_rank:
        seed += f" {replica}"
    return Faults(settings.faults, settings.failure_prob, seed, info.role, group.rank, group.size)


def _start_watchdog(heartbeat: Callable[[], int], seconds: int, on_fatal: Callable[[str], None]) -> None:
    """Ends a node whose step loop, device or ranks are stuck, so that it is restarted and its sequences are retried.

    It counts checks and not elapsed time, so it does not fire for a time in which the whole process was stopped.
    """

    def watch() -> None:
        last, misses = heartbeat(), 0
        while misses < seconds:
            time.sleep(1)
            last, misses = (now := heartbeat()), (misses + 1 if now == last else 0)
        faulthandler.dump_traceback()
        on_fatal(f"the step loop, a step or a rank has been stuck for {seconds} s (--watchdog-seconds)")

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
