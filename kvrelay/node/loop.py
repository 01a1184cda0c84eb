"""The step loop, which drives a node's role, scheduler and ranks, and reports its load. It does no I/O itself."""

from collections import deque
from copy import deepcopy
from typing import NamedTuple

from kvrelay.node.control.handler import ControlHandler
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.interfaces import ConnectPeer, DisconnectPeer, LoopOutputs, RankExecutor, Role, StepFuture
from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.events import (
    ComputeMask,
    NodeEvent,
    PeerJoined,
    PeerLeft,
    Received,
    RunCommand,
    Send,
    Stopping,
    TaskOutcome,
    TierCopy,
)
from kvrelay.protocol.messages import AssignRole, ChangeRole, Drain, Flush, NodeReport, ReportRequest
from kvrelay.protocol.sampling_params import OPTIONS_REVISION
from kvrelay.protocol.stats import HostCacheTokens
from kvrelay.scheduler.scheduler import Scheduler, audit
from kvrelay.scheduler.step import STEPS_PER_STAGE, StepPlan
from kvrelay.scheduler.utilization import measure_utilization

CONSENSUS_POLL_SECONDS = 0.001  # between polls of the other ranks, once this rank has finished a task
_IDLE_SECONDS = 0.25  # how late a deadline may be noticed

REPORT_SECONDS = 1.0
_PROBER_SECONDS = 2.0  # a live router probes again within this time


class _InFlightStep(NamedTuple):
    step: StepFuture
    plan: StepPlan  # empty for inter-step ops
    time: float


class StepLoop:
    """The engine loop of both roles: receive, process finished steps, advance hand-offs, schedule, launch.

    It runs on rank 0. It never blocks on the device, so a long step delays no message.
    """

    def __init__(
        self,
        role: Role,
        scheduler: Scheduler,
        ranks: RankExecutor,
        outputs: LoopOutputs,
        drain_seconds: float,
        report_seconds: float = REPORT_SECONDS,
        *,
        reconciler: NodeReconciler,
    ) -> None:
        self.restart_reason: str | None = None  # set if the drain is to end in a restart of the process
        self.heartbeat = 0  # for the watchdog: increases while the loop, the device and the ranks all make progress
        self._role, self._scheduler, self._ranks, self._outputs = role, scheduler, ranks, outputs
        self._drain_seconds = drain_seconds
        self._in_flight: deque[_InFlightStep] = deque()
        self._most_in_flight = STEPS_PER_STAGE * scheduler.limits.stages
        self._last_step_at, self._step_seconds = 0.0, 0.0
        self._drain_deadline = float("inf")
        self.next_role: RoleName | None = None  # the role to take once this one has drained
        self._control = ControlHandler(role, scheduler, ranks, reconciler)
        self._reporter = PeriodicReporter(role, scheduler, self._control, reconciler, self._in_flight, report_seconds)

    @property
    def report(self) -> NodeReport:
        """The latest load report. Any thread may read it."""
        return self._reporter.latest

    @property
    def is_empty(self) -> bool:
        """Whether nothing can read or write the KV pool any more."""
        return not (self._role.sequences or self._role.ownership().pinned or self._in_flight or self._ranks.consensus)

    @property
    def is_idle(self) -> bool:
        return self._control.is_idle

    @property
    def is_draining(self) -> bool:
        return self._role.draining

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    def run_once(self, events: list[NodeEvent], now: float) -> float | None:
        """Runs one iteration. Returns how long the caller may wait for events, or None if the incarnation is over."""
        role, ranks = self._role, self._ranks
        for event in events:
            self._handle(event, now)
        self._flush_outbox()
        for outcome in ranks.agree_on_tasks():
            self._handle_outcome(outcome, now)
        self.heartbeat += ranks.all_responsive() and (not self._in_flight or self._in_flight[0].step.done())
        while self._in_flight and self._in_flight[0].step.done():
            self._process_oldest_step(now)
        role.advance(now)
        self._control.advance(now)
        self._flush_outbox()  # the step's tokens do not wait for the leak check
        self._reporter.report_if_due(now)
        self._flush_outbox()
        wait = self._launch(now)
        self._flush_outbox()  # admission may have started a fetch
        self._advance_caches(now)
        if self._has_drained(now) or (self._control.needs_new_incarnation and not role.draining):
            return None
        return min(wait, CONSENSUS_POLL_SECONDS) if ranks.consensus.waits_for_others else wait

    def _launch(self, now: float) -> float:
        """Schedules and launches the next step, if it can. Returns how long the loop may sleep."""
        scheduler, in_flight = self._scheduler, self._in_flight
        is_frozen = self._role.is_frozen  # a paused node still makes a fork's copies, which pin pages until then
        if len(in_flight) >= self._most_in_flight or (is_frozen and not scheduler.deferred.copying):
            return _IDLE_SECONDS
        if in_flight and scheduler.deferred.awaiting_sample:
            wait = scheduler.deferred.mask_deadline(self._step_seconds, len(scheduler.running)) - now
            if wait > 0:
                return min(wait, _IDLE_SECONDS)
        if inter_step_ops := scheduler.plan_inter_step_ops():
            in_flight.append(_InFlightStep(self._ranks.launch_inter_step_ops(inter_step_ops), [], now))
        if plan := [] if is_frozen else scheduler.plan(now):
            if proposal := scheduler.plan_proposal(plan):
                in_flight.append(_InFlightStep(self._ranks.launch_inter_step_ops(proposal), [], now))
            in_flight.append(_InFlightStep(self._ranks.launch(plan, self._role.pushes()), plan, now))
        return 0 if scheduler.retracted or (plan and len(in_flight) < self._most_in_flight) else _IDLE_SECONDS

    def _advance_caches(self, now: float) -> None:
        pool, tiers = self._scheduler.pool, self._scheduler.tiers
        if tiers:
            tiers.advance(self._scheduler.waiting, now)
            while tiers.copies.outbox:
                self._ranks.execute(tiers.copies.outbox.pop(0))
        if changes := pool.changes:
            pool.changes = []
            self._outputs.publish(changes)

    def _process_oldest_step(self, now: float) -> None:
        step, plan, launched = self._in_flight.popleft()
        self._role.publish(self._scheduler.process_result(result := step.result()), now)
        if plan:
            interval = now - self._last_step_at if result.interval is None else result.interval
            self._step_seconds, self._last_step_at = min(interval, now - launched), now
            self._scheduler.note_step(plan, self._step_seconds)

    def _handle_outcome(self, outcome: TaskOutcome, now: float) -> None:
        if isinstance(task := outcome.task, TierCopy):
            self._scheduler.finish_copy(outcome, now)
        elif not isinstance(task, RunCommand):
            self._role.handle(outcome, now)
        elif outcome.over:
            self._control.finish_command(task, outcome, now)

    def _handle(self, event: NodeEvent, now: float) -> None:
        role = self._role
        match event:
            case Stopping() | Received(_, Drain(only_if_needed=False)):
                role.draining, self.next_role = True, None
            case Received(_, Drain()) if role.restart_reason:
                role.draining, self.next_role, self.restart_reason = True, None, role.restart_reason
            case Received(_, ChangeRole(next_role)) if not role.draining:
                role.draining, self.next_role = True, next_role
            case Received(_, AssignRole() as assignment) if assignment.number == self._reporter.assignment.number + 1:
                self._reporter.assignment = assignment
            case Received(_, Flush()):
                self._scheduler.flush()
            case PeerJoined(record) if role.handoffs.writes_to(record):
                self._ranks.execute(ConnectPeer(record))
            case PeerLeft(peer):
                self._ranks.execute(DisconnectPeer(peer))
        self._control.handle(event, now)
        role.handle(event, now)
        # A node with an unresponsive rank cannot serve, so it does not answer probes either.
        if isinstance(event, Received) and isinstance(event.message, ReportRequest) and self._ranks.all_responsive():
            self._reporter.answer(event.sender, now)

    def _flush_outbox(self) -> None:
        for action in self._role.outbox:
            if isinstance(action, Send):
                self._outputs.send(action)
            elif isinstance(action, ComputeMask):
                self._outputs.compute_mask(action)
            else:
                self._ranks.execute(action)
        self._role.outbox.clear()

    def _has_drained(self, now: float) -> bool:
        if not self._role.draining:
            return False
        self._drain_deadline = min(self._drain_deadline, now + self._drain_seconds)
        is_copying = self._scheduler.tiers and self._scheduler.tiers.copies
        has_work = self._role.sequences or self._role.handoffs.outgoing.rooms
        is_busy = has_work or self._in_flight or is_copying or self._role.has_sessions_to_hand_over(now)
        return now >= self._drain_deadline or not is_busy


class PeriodicReporter:
    """A node's load reports, and its leak check, once a second."""

    def __init__(
        self,
        role: Role,
        scheduler: Scheduler,
        control: ControlHandler,
        reconciler: NodeReconciler,
        in_flight: deque[_InFlightStep],
        seconds: float,
    ) -> None:
        self._reconciler, self._in_flight = reconciler, in_flight
        self._role, self._scheduler, self._control, self._seconds = role, scheduler, control, seconds
        self._reported_at, self._generated, self._tokens_per_second = 0.0, scheduler.counters.tokens_generated, 0.0
        self._probed_at: dict[str, float] = {}  # by router or peer
        self.assignment = AssignRole()
        self.latest = deepcopy(self._report())

    def answer(self, prober: str, now: float) -> None:
        """Answers a probe with a fresh report."""
        self._probed_at[prober] = now
        self._role.outbox.append(Send(prober, self._report()))

    def report_if_due(self, now: float) -> None:
        """Refreshes `latest`, at once if readiness has changed. A new status is sent to all who probed lately."""
        reconciler, latest = self._reconciler, self.latest
        status_changed = (reconciler.state, reconciler.weights) != (latest.status.state, latest.status.weights)
        status_changed |= self.assignment != latest.assignment
        readiness_changed = (self._role.draining, reconciler.lora.matched) != (latest.draining, latest.matched)
        if now < self._reported_at + self._seconds and not (readiness_changed or status_changed):
            return
        audit(self._scheduler, self._role.ownership())
        generated = self._scheduler.counters.tokens_generated
        self._tokens_per_second = (generated - self._generated) / max(now - self._reported_at, self._seconds)
        self._reported_at, self._generated = now, generated
        self.latest = deepcopy(self._report())
        self._probed_at = {prober: at for prober, at in self._probed_at.items() if now < at + _PROBER_SECONDS}
        self._role.outbox += [Send(prober, self.latest) for prober in self._probed_at if status_changed]

    def _report(self) -> NodeReport:
        role, scheduler, lora = self._role, self._scheduler, self._reconciler.lora
        live = role.ownership().live if lora.report.slots or scheduler.itl_target else []
        return NodeReport(
            draining=role.draining,
            sequences=role.sequences,
            queued_tokens=role.queued_tokens,
            pages=scheduler.pool.counts(),
            counters=scheduler.counters,
            needs_restart=bool(role.restart_reason),
            queues=role.queues(),
            transfers=scheduler.transfers,
            partners=len(role.handoffs.peers),
            tokens_per_second=self._tokens_per_second,
            speeds=scheduler.step_times.speeds(),
            tail_pages=scheduler.pool.state_counts(),
            matched=lora.matched,
            adapters=lora.report,
            status=self._control.status,
            adapters_in_use=frozenset(each.options.adapter for each in live if each.options and each.options.adapter),
            host_cache=scheduler.tiers.host_tokens if scheduler.tiers else HostCacheTokens(),
            stores_responses=True,
            fetches=role.handoffs.config.fetches,
            only_peers=role.handoffs.outgoing.backoff.only_peers,
            revision=OPTIONS_REVISION,
            assignment=self.assignment,
            utilization=measure_utilization(
                scheduler, next((step.plan for step in self._in_flight if step.plan), []), live
            ),
        )
