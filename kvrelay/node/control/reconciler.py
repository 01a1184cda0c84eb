"""The reconcilers, which bring a node's weights, memory and LoRA adapters to the desired state.

They only decide: whether the node may serve, and which command to execute next. They do no I/O and read no clock.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

from kvrelay.node.control.replicas import Replicas, ReplicaStatus
from kvrelay.protocol.commands import (
    EndUpdate,
    LoadAdapter,
    LoadWeights,
    ReceiveWeights,
    SetReleasedMemory,
    WeightWriteResult,
)
from kvrelay.protocol.desired_state import (
    AdapterReport,
    DesiredState,
    InitialModel,
    LoraAdapter,
    MemoryTag,
    NodeLock,
    NodeState,
    NodeStatus,
    WeightsVersion,
    kv_digest,
)
from kvrelay.protocol.sampling_params import SequenceOptions
from kvrelay.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

_REJECTION_REASONS: dict[NodeState, str] = {
    "paused": "is paused",
    "updating": "is being updated",
    "released": "has released its memory",
    "out_of_service": "is out of service",
}

GRACE_SECONDS = 1.0  # for which an unloaded adapter outlasts its last sequence, which may only be between two attempts
RETRY_SECONDS = 60.0

ReconcileCommand = LoadWeights | ReceiveWeights | EndUpdate | SetReleasedMemory


@dataclass(slots=True)
class _Update:
    """A weight update in progress. Its tensors become a version once the desired state names it."""

    digest: str | None  # after the last call
    has_base: bool  # the tensors that are not sent are right as they are
    error: str | None = None
    is_begun: bool = False
    is_whole: bool = False
    has_backup: bool = False


class NodeReconciler:
    """Decides whether a node may serve, and how its weights and memory must change to match the desired state.

    It outlives a node's incarnations. One change is under way at a time, and only while the node has no work.
    """

    def __init__(
        self, model: str = "", weights: WeightsVersion | None = None, config: str = "", replicas: Replicas | None = None
    ) -> None:
        self.replicas = replicas or Replicas()
        self.lora = LoraReconciler()  # a node that has LoRA slots replaces it, once it has loaded its `--lora`
        self._initial_weights = weights or WeightsVersion()
        self._initial_model = InitialModel(model, config, self._initial_weights)
        self._desired_weights = self._initial_weights
        self.weights: WeightsVersion | None = self._initial_weights
        self.kv_scales = ""  # their digest. A node sets it once it has loaded its weights.
        self.released = frozenset[MemoryTag]()
        self.is_dormant = False  # this incarnation has published no pool
        self.interrupted: set[str] = set()  # the routers that have been given sequences back during a pause
        self._latest = self._desired_state = DesiredState()  # a lock can keep the one that it acts on behind the latest
        self._lock: NodeLock | None = None
        self._lock_expires_at = inf
        self._change: ReconcileCommand | None = None
        self._update: _Update | None = None
        self._ending: EndUpdate | None = None  # while the ranks hold the backup of an update that is over
        self._failures: dict[type[ReconcileCommand], str] = {}  # not retried until the desired state changes
        self._damage = ""  # why the weights are a mix of versions
        self._reconcile()

    @property
    def is_frozen(self) -> bool:
        return self._desired_state.pause in ("retract", "in_place")

    @property
    def gives_work_back(self) -> bool:
        """Whether sequences go back to their routers. Frozen in place, they would keep a change waiting for ever."""
        return self._desired_state.pause == "retract" or (self.is_frozen and self.state == "updating")

    @property
    def needs_another_incarnation(self) -> bool:
        """True around a release of memory: peers unmap a pool when its incarnation ends, and a new one is elsewhere."""
        return self.is_dormant != self._must_be_dormant and not self._change

    @property
    def _must_be_dormant(self) -> bool:
        return bool(self.released or self._desired_state.released) or self.replicas.memory_change_to_join is not None

    @property
    def weights_are_released(self) -> bool:
        return "weights" in self.released or "weights" in self._desired_state.released

    @property
    def digest(self) -> str | None:
        return self.weights.digest if self.weights else None

    @property
    def kv_digest(self) -> str | None:
        return kv_digest(self.weights.digest, self.kv_scales) if self.weights else None

    def rejection_reason(self, has_the_weights: bool, despite: NodeState | None = None) -> str | None:
        """Why the node takes no new work, or None if it does. The state `despite` does not count as a reason."""
        if self.state not in ("ready", despite):
            return _REJECTION_REASONS[self.state]
        return None if has_the_weights else "has other weights"

    def has_adapter_for(self, options: SequenceOptions | None) -> bool:
        return self.lora.serves(options)

    def begin_incarnation(self) -> None:
        self.is_dormant = self._must_be_dormant
        self._reconcile()

    def follow(self, desired_state: DesiredState) -> None:
        self._latest = max(self._latest, desired_state, key=lambda each: each.version)
        self._reconcile()

    def hear_replica(self, rank: int, status: ReplicaStatus) -> None:
        self.replicas.others[rank] = status
        self._reconcile()

    def grant_lock(self, lock: NodeLock, now: float) -> None:
        if not self._lock or self._lock.lock_id == lock.lock_id:
            self._lock, self._lock_expires_at = lock, now + lock.seconds
            self._reconcile()
            self.expire_lock(now)

    def expire_lock(self, now: float) -> None:
        if now >= self._lock_expires_at and not isinstance(self._change, ReceiveWeights):
            self._lock, self._lock_expires_at = None, inf
            self._reconcile()

    def next_change(self) -> ReconcileCommand | None:
        """The command to execute next, if any. Only for a node that has no work."""
        if self._change or not (change := self._due) or self.needs_another_incarnation:
            return None
        if not self.replicas.let_us_update:
            return None
        if isinstance(change, SetReleasedMemory):
            if not self.replicas.agree_on_memory:
                return None
            self.replicas.note_memory_change(change.released)
        self._change = change
        return change

    def accept(self, command: ReceiveWeights, is_idle: bool) -> str | None:
        """Begins one call of a weight update, or returns why it cannot."""
        lock = self._lock
        if not (lock and lock.lock_id == command.lock_id and lock.blocks_admission and not lock.reconciles):
            return "the update has lapsed"
        if not (is_idle and self.replicas.let_us_update) or self._change or self._due:
            return "it is busy"
        has_base = command.base is not None and self.digest == command.base
        update = self._update = self._update or _Update(None, has_base)
        if command.previous != update.digest:
            update.error, update.is_whole = update.error or "it has missed a call of the update", False
            return update.error
        self._change, update.digest = command, command.digest
        return None

    def finish_memory_change(self, error: str | None) -> None:
        assert isinstance(self._change, SetReleasedMemory)
        self.released = self._change.released | (self.released if error else frozenset())
        self._failures.pop(SetReleasedMemory, None)  # a replica can join a change although its last one has failed
        self._finish_change(error)

    def finish_weight_write(self, result: WeightWriteResult) -> None:
        if result.is_begun:
            self.kv_scales = result.kv_scales
            self.lora.evict(result.clipped_adapters)
        if isinstance(self._change, LoadWeights):
            if result.is_begun:
                self._set_weights(None if result.error else self._change.weights, result.error or "")
            self._finish_change(result.error)
        elif isinstance(self._change, EndUpdate):
            if self._change.roll_back_to and not result.error:
                self._set_weights(self._change.roll_back_to, "")
            self._ending = None
            self._finish_change(result.error)
        else:
            update = self._update
            assert update is not None
            update.error, update.is_begun = update.error or result.error, update.is_begun or result.is_begun
            update.is_whole = not update.error and (update.has_base or result.is_complete)
            update.has_backup = result.has_backup
            self._finish_change(None)

    def status(self, is_idle: bool, is_still: bool) -> NodeStatus:
        """The status to report. A node is *still* if no launch can yield a token, and *idle* if it has no sequence."""
        is_settled = not (self._change or self._due or self.needs_another_incarnation)
        is_lacking = is_settled and self.digest != self._desired_weights.digest and not self.weights_are_released
        return NodeStatus(
            state=self.state,
            weights=self.weights,
            failure=self._failure(),
            released=self.released,
            lock=self._lock,
            followed=self._desired_state.version,
            is_settled=is_settled and (is_still or not self.is_frozen),
            is_quiet=is_settled and is_idle and self.state != "ready" and self.replicas.let_us_update,
            is_finishing=self.state == "updating" and not (is_idle or self.is_frozen),
            is_interrupted=self.is_frozen and (bool(self.interrupted) or not is_idle),
            update=(self._update.digest if self._update.is_whole else "") if self._update else None,
            first=self._initial_weights,
            lacks=self._desired_weights if is_lacking else None,
            kv_scales=self.kv_scales,
        )

    def _finish_change(self, error: str | None) -> None:
        assert self._change is not None
        if error:
            self._failures[type(self._change)] = error
        self._change = None
        self._reconcile()

    def _set_weights(self, weights: WeightsVersion | None, damage: str) -> None:
        self.weights, self._damage = weights, damage
        if weights:
            self._failures.pop(LoadWeights, None)
            log.info("has the weights of version %r", weights.name)
        else:
            log.warning("its weights are of no one version: %s", damage)

    def _reconcile(self) -> None:
        if (not self._lock or self._lock.reconciles) and not isinstance(self._change, ReceiveWeights):
            if self._desired_state is not self._latest:
                self._desired_state, self._failures = self._latest, {}
                self._desired_weights = self._desired_state.weights_for(self._initial_model) or self._initial_weights
            self._close_update()
        if not self.is_frozen:
            self.interrupted.clear()
        if is_current := self.digest == self._desired_weights.digest:
            self.weights = self._desired_weights  # for its name
        self._due = self._find_due(is_current)
        self.state: NodeState = "paused" if self._desired_state.pause else "ready"
        is_updating = bool(self._change or self._due or (self._lock and self._lock.blocks_admission))
        self.replicas.note_state(self.digest, is_updating, self._desired_state.released)
        if is_updating or self.replicas.are_updating:
            self.state = "updating"
        elif self.released:
            self.state = "released"
        elif not (is_current and self.replicas.have_our_weights):
            self.state = "out_of_service"
        elif self.is_dormant:
            self.state = "updating"

    def _close_update(self) -> None:
        update, self._update = self._update, None
        if not update:
            return
        is_committed = update.is_whole and update.digest == self._desired_weights.digest
        if update.is_begun and update.has_backup:
            self._ending = EndUpdate(None if is_committed else self.weights)
        if is_committed:
            self._set_weights(self._desired_weights, "")
        elif update.is_begun:
            self._set_weights(None, update.error or "an update was begun, but not completed")

    def _find_due(self, is_current: bool) -> ReconcileCommand | None:
        if self._update:
            return None
        if self._ending:
            return self._ending
        if (begun := self.replicas.memory_change_to_join) is not None:
            return SetReleasedMemory(begun)
        if self._desired_state.released != self.released and SetReleasedMemory not in self._failures:
            return SetReleasedMemory(self._desired_state.released)
        can_load = self._desired_weights.path and not self.weights_are_released and LoadWeights not in self._failures
        return LoadWeights(self._desired_weights) if can_load and not is_current else None

    def _failure(self) -> str:
        if self._failures or self.weights is None:
            return next(iter(self._failures.values()), self._damage)
        if self.weights == self._desired_weights and self.state == "out_of_service":
            return "another replica of its node lacks these weights"
        lacks = f"it lacks the weights of version {self._desired_weights.name!r}, which are on no disk"
        return lacks if self.weights != self._desired_weights and not self._desired_weights.path else ""


class LoraReconciler:
    """Assigns LoRA adapters to a node's slots, and picks the next one to load to match the desired state.

    It outlives a node's incarnations, as the weights do. One load is under way at a time.
    """

    def __init__(self, slots: int = 0, flagged: dict[str, LoraAdapter] | None = None) -> None:
        """`flagged` are the adapters of `--lora`, which are in the first slots already, each content once."""
        self.matched = 0  # the last version of the desired state whose loads have all succeeded or failed
        self._wanted = self._flagged = flagged or {}
        loaded = list(dict.fromkeys(adapter.digest for adapter in self._flagged.values()))
        self._slots = loaded + [""] * (slots - len(loaded))  # digests
        self._version, self._retry_at = 0, inf
        self._loading: LoadAdapter | None = None
        self._failures: dict[tuple[str, str], str] = {}  # by path and digest, as another path may have the same content
        self._needed_at: dict[str, float] = {}  # when each unloaded one was last wanted, or seen with a sequence
        self._refresh()

    def serves(self, options: SequenceOptions | None) -> bool:
        return not (options and options.adapter) or options.adapter in self.report.resident

    def follow(self, desired_state: DesiredState, now: float) -> None:
        if desired_state.version > self._version:
            self._needed_at |= {adapter.digest: now for adapter in self.report.named.values()}
            self._wanted = {
                name: adapter for name, adapter in (self._flagged | desired_state.adapters).items() if adapter
            }
            self._version, self._failures = desired_state.version, {}
            self._refresh()

    def next_load(self, sequences: Callable[[], Iterable[Sequence]], now: float) -> LoadAdapter | None:
        """The load to start now, if any. An unloaded adapter keeps its slot until none of `sequences` uses it."""
        if now >= self._retry_at:
            self._retry_at, self._failures = inf, {}
            self._refresh()
        if self._loading or not (adapter := self._missing):
            return None
        wanted = {each.digest for each in self._wanted.values()}
        spare = [slot for slot, digest in enumerate(self._slots) if digest not in wanted]
        if not spare:
            self._fail(_source(adapter), "it has no room for it; see --max-loras", now)
            return self.next_load(sequences, now)
        self._needed_at |= {each.options.adapter: now for each in sequences() if each.options and each.options.adapter}
        needed_at, slot = min((self._needed_at.get(self._slots[slot], -inf), slot) for slot in spare)
        if now >= needed_at + GRACE_SECONDS:
            self._needed_at.pop(self._slots[slot], None)
            self._slots[slot], self._loading = "", LoadAdapter(adapter.path, adapter.digest, slot)
            self._refresh()
        return self._loading

    def loaded(self, error: str | None, now: float) -> None:
        """Records the result of the load, once all ranks are done."""
        assert self._loading is not None
        load, self._loading = self._loading, None
        if error:
            self._fail(_source(load), error, now)
        else:
            log.info("has loaded the adapter %s", load.path)
            self._slots[load.slot] = load.digest
            self._refresh()

    def evict(self, digests: frozenset[str]) -> None:
        """Frees the slots of adapters that no sequence uses. Those still wanted are loaded, and so checked, again."""
        self._slots = ["" if digest in digests else digest for digest in self._slots]
        self._refresh()

    def _fail(self, source: tuple[str, str], error: str, now: float) -> None:
        names = [name for name, adapter in self._wanted.items() if _source(adapter) == source]
        log.warning("serves without the adapter %s: %s", " or ".join(names) or source[0], error)
        if names:
            self._failures[source], self._retry_at = error, now + RETRY_SECONDS if self._slots else inf
        self._refresh()

    def _refresh(self) -> None:
        wanted, resident = self._wanted.items(), frozenset(filter(None, self._slots))
        named = {name: adapter for name, adapter in wanted if adapter.digest in resident}
        lacking = {name: _source(adapter) for name, adapter in wanted if name not in named}
        failed = {name: self._failures[source] for name, source in lacking.items() if source in self._failures}
        self.report = AdapterReport(len(self._slots), named, resident, failed, frozenset(self._flagged))
        self._missing = next((adapter for name, adapter in wanted if name not in named and name not in failed), None)
        if not self._missing:
            self.matched = self._version


def _source(adapter: LoraAdapter | LoadAdapter) -> tuple[str, str]:
    return adapter.path, adapter.digest
