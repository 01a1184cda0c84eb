"""Whether a node may serve, and what it must do to its weights and its memory to be as the operator wants it."""

import logging
from dataclasses import dataclass
from math import inf

from kvrelay.protocol.commands import EndUpdate, LoadWeights, Occupy, Taken, TakeWeights
from kvrelay.protocol.standing import Claim, Standing, State
from kvrelay.protocol.wishes import StartedWith, Tag, Weights, Wishes

log = logging.getLogger(__name__)

Change = LoadWeights | TakeWeights | EndUpdate | Occupy

_REJECTION_REASONS: dict[State, str] = {
    "paused": "is paused",
    "updating": "is being updated",
    "released": "has released its memory",
    "out_of_service": "is out of service",
}


@dataclass(slots=True)
class _Update:
    """A weight update in progress. Its tensors become a version once the desired state names it."""

    digest: str | None  # after the last call
    has_base: bool  # the tensors that are not sent are right as they are
    error: str | None = None
    is_begun: bool = False
    is_whole: bool = False
    has_backup: bool = False


class Duty:
    """Decides whether a node may serve, and how its weights and memory must change to match the desired state.

    It outlives a node's incarnations. One change is under way at a time, and only while the node has no work.
    """

    def __init__(self, model: str = "", weights: Weights | None = None, config: str = "") -> None:
        self._initial_weights = weights or Weights()
        self._initial_model = StartedWith(model, config, self._initial_weights)
        self._desired_weights = self._initial_weights
        self.weights: Weights | None = self._initial_weights
        self.released = frozenset[Tag]()
        self.is_dormant = False  # this incarnation has published no pool
        self.interrupted: set[str] = set()  # the routers that have been given sequences back during a pause
        self._latest = self._wishes = Wishes()  # a lock can keep the one that it acts on behind the latest
        self._lock: Claim | None = None
        self._lock_expires_at = inf
        self._change: Change | None = None
        self._update: _Update | None = None
        self._ending: EndUpdate | None = None  # while the ranks hold the backup of an update that is over
        self._failures: dict[type[Change], str] = {}  # not retried until the desired state changes
        self._damage = ""  # why the weights are a mix of versions
        self._reconcile()

    @property
    def is_frozen(self) -> bool:
        return self._wishes.pause in ("retract", "in_place")

    @property
    def gives_work_back(self) -> bool:
        """Whether sequences go back to their routers. Frozen in place, they would keep a change waiting for ever."""
        return self._wishes.pause == "retract" or (self.is_frozen and self.state == "updating")

    @property
    def needs_another_incarnation(self) -> bool:
        """True around a release of memory: peers unmap a pool when its incarnation ends, and a new one is elsewhere."""
        return self.is_dormant != bool(self.released or self._wishes.released) and not self._change

    @property
    def weights_are_away(self) -> bool:
        return "weights" in self.released or "weights" in self._wishes.released

    @property
    def digest(self) -> str | None:
        return self.weights.digest if self.weights else None

    def objection(self, has_the_weights: bool, despite: State | None = None) -> str | None:
        """Why the node takes no new work, or None if it does. The state `despite` does not count as a reason."""
        if self.state not in ("ready", despite):
            return _REJECTION_REASONS[self.state]
        return None if has_the_weights else "has other weights"

    def begin_incarnation(self) -> None:
        self.is_dormant = bool(self.released or self._wishes.released)
        self._reconcile()

    def follow(self, wishes: Wishes) -> None:
        self._latest = max(self._latest, wishes, key=lambda each: each.version)
        self._reconcile()

    def grant(self, lock: Claim, now: float) -> None:
        if not self._lock or self._lock.ticket == lock.ticket:
            self._lock, self._lock_expires_at = lock, now + lock.seconds
            self._reconcile()
            self.lapse(now)

    def lapse(self, now: float) -> None:
        if now >= self._lock_expires_at and not isinstance(self._change, TakeWeights):
            self._lock, self._lock_expires_at = None, inf
            self._reconcile()

    def next_change(self) -> Change | None:
        """The command to execute next, if any. Only for a node that has no work."""
        if self._change or not (change := self._due) or self.needs_another_incarnation:
            return None
        self._change = change
        return change

    def accept(self, command: TakeWeights, is_idle: bool) -> str | None:
        """Begins one call of a weight update, or returns why it cannot."""
        lock = self._lock
        if not (lock and lock.ticket == command.ticket and lock.holds and not lock.follows):
            return "the update has lapsed"
        if not is_idle or self._change or self._due:
            return "it is busy"
        has_base = command.base is not None and self.digest == command.base
        update = self._update = self._update or _Update(None, has_base)
        if command.previous != update.digest:
            update.error, update.is_whole = update.error or "it has missed a call of the update", False
            return update.error
        self._change, update.digest = command, command.digest
        return None

    def occupied(self, error: str | None) -> None:
        assert isinstance(self._change, Occupy)
        self.released = self._change.released | (self.released if error else frozenset())
        self._finish_change(error)

    def took(self, result: Taken) -> None:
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

    def standing(self, is_idle: bool, is_still: bool) -> Standing:
        """The status to report. A node is *still* if no launch can yield a token, and *idle* if it has no sequence."""
        is_settled = not (self._change or self._due or self.needs_another_incarnation)
        is_lacking = is_settled and self.digest != self._desired_weights.digest and not self.weights_are_away
        return Standing(
            state=self.state,
            weights=self.weights,
            failure=self._failure(),
            released=self.released,
            claim=self._lock,
            followed=self._wishes.version,
            is_settled=is_settled and (is_still or not self.is_frozen),
            is_quiet=is_settled and is_idle and self.state != "ready",
            is_finishing=self.state == "updating" and not (is_idle or self.is_frozen),
            is_interrupted=self.is_frozen and (bool(self.interrupted) or not is_idle),
            update=(self._update.digest if self._update.is_whole else "") if self._update else None,
            first=self._initial_weights,
            lacks=self._desired_weights if is_lacking else None,
        )

    def _finish_change(self, error: str | None) -> None:
        assert self._change is not None
        if error:
            self._failures[type(self._change)] = error
        self._change = None
        self._reconcile()

    def _set_weights(self, weights: Weights | None, damage: str) -> None:
        self.weights, self._damage = weights, damage
        if weights:
            self._failures.pop(LoadWeights, None)
            log.info("has the weights of version %r", weights.name)
        else:
            log.warning("its weights are of no one version: %s", damage)

    def _reconcile(self) -> None:
        if (not self._lock or self._lock.follows) and not isinstance(self._change, TakeWeights):
            if self._wishes is not self._latest:
                self._wishes, self._failures = self._latest, {}
                self._desired_weights = self._wishes.weights_for(self._initial_model) or self._initial_weights
            self._close_update()
        if not self.is_frozen:
            self.interrupted.clear()
        if is_current := self.digest == self._desired_weights.digest:
            self.weights = self._desired_weights  # for its name
        self._due = self._find_due(is_current)
        self.state: State = "paused" if self._wishes.pause else "ready"
        if self._change or self._due or (self._lock and self._lock.holds):
            self.state = "updating"
        elif self.released:
            self.state = "released"
        elif not is_current:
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

    def _find_due(self, is_current: bool) -> Change | None:
        if self._update:
            return None
        if self._ending:
            return self._ending
        if self._wishes.released != self.released and Occupy not in self._failures:
            return Occupy(self._wishes.released)
        can_load = self._desired_weights.path and not self.weights_are_away and LoadWeights not in self._failures
        return LoadWeights(self._desired_weights) if can_load and not is_current else None

    def _failure(self) -> str:
        if self._failures or self.weights is None:
            return next(iter(self._failures.values()), self._damage)
        lacks = f"it lacks the weights of version {self._desired_weights.name!r}, which are on no disk"
        return lacks if self.weights != self._desired_weights and not self._desired_weights.path else ""
