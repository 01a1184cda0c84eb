"""Whether a node may serve, and what it must do to its weights and its memory to be as the operator wants it."""

import logging
from dataclasses import dataclass
from math import inf

from kvrelay.protocol.commands import EndUpdate, LoadWeights, Occupy, Taken, TakeWeights
from kvrelay.protocol.standing import Claim, Standing, State
from kvrelay.protocol.wishes import StartedWith, Tag, Weights, Wishes

log = logging.getLogger(__name__)

Change = LoadWeights | TakeWeights | EndUpdate | Occupy

_REFUSALS: dict[State, str] = {
    "paused": "is paused",
    "updating": "is being updated",
    "released": "has released its memory",
    "out_of_service": "is out of service",
}


@dataclass(slots=True)
class _Update:
    """Tensors that have come from outside. They become a version once the wishes name it."""

    digest: str | None  # after the last call
    has_base: bool  # the tensors that do not come are right as they are
    error: str | None = None
    is_begun: bool = False
    is_whole: bool = False
    has_backup: bool = False


class Duty:
    """It outlasts a node's incarnations. One change is under way at a time, and only while the node has no work."""

    def __init__(self, model: str = "", weights: Weights | None = None, config: str = "") -> None:
        self._first = weights or Weights()
        self._started_with = StartedWith(model, config, self._first)
        self._wanted = self._first
        self.weights: Weights | None = self._first
        self.released = frozenset[Tag]()
        self.is_dormant = False  # this incarnation has published no pool
        self.interrupted: set[str] = set()  # the routers that have been given sequences back during a pause
        self._heard = self._wishes = Wishes()  # a claim can keep the second behind
        self._claim: Claim | None = None
        self._lapses_at = inf
        self._change: Change | None = None
        self._update: _Update | None = None
        self._ending: EndUpdate | None = None  # while the ranks hold the backup of an update that is over
        self._failures: dict[type[Change], str] = {}  # not tried again until the wishes change
        self._damage = ""  # how the weights came to be of no one version
        self._review()

    @property
    def is_frozen(self) -> bool:
        return self._wishes.pause in ("retract", "in_place")

    @property
    def gives_work_back(self) -> bool:
        """Sequences that are frozen in place would keep a change waiting for ever."""
        return self._wishes.pause == "retract" or (self.is_frozen and self.state == "updating")

    @property
    def needs_another_incarnation(self) -> bool:
        """Peers let go of a pool when its incarnation ends, and a new pool has new addresses."""
        return self.is_dormant != bool(self.released or self._wishes.released) and not self._change

    @property
    def weights_are_away(self) -> bool:
        return "weights" in self.released or "weights" in self._wishes.released

    @property
    def digest(self) -> str | None:
        return self.weights.digest if self.weights else None

    def objection(self, has_the_weights: bool, despite: State | None = None) -> str | None:
        """To new work."""
        if self.state not in ("ready", despite):
            return _REFUSALS[self.state]
        return None if has_the_weights else "has other weights"

    def begin_incarnation(self) -> None:
        self.is_dormant = bool(self.released or self._wishes.released)
        self._review()

    def follow(self, wishes: Wishes) -> None:
        self._heard = max(self._heard, wishes, key=lambda each: each.version)
        self._review()

    def grant(self, claim: Claim, now: float) -> None:
        if not self._claim or self._claim.ticket == claim.ticket:
            self._claim, self._lapses_at = claim, now + claim.seconds
            self._review()
            self.lapse(now)

    def lapse(self, now: float) -> None:
        if now >= self._lapses_at and not isinstance(self._change, TakeWeights):
            self._claim, self._lapses_at = None, inf
            self._review()

    def next_change(self) -> Change | None:
        """For a node that has no work."""
        if self._change or not (change := self._due) or self.needs_another_incarnation:
            return None
        self._change = change
        return change

    def accept(self, take: TakeWeights, is_idle: bool) -> str | None:
        """Or says why not."""
        claim = self._claim
        if not (claim and claim.ticket == take.ticket and claim.holds and not claim.follows):
            return "the update has lapsed"
        if not is_idle or self._change or self._due:
            return "it is busy"
        has_base = take.base is not None and self.digest == take.base
        update = self._update = self._update or _Update(None, has_base)
        if take.previous != update.digest:
            update.error, update.is_whole = update.error or "it has missed a call of the update", False
            return update.error
        self._change, update.digest = take, take.digest
        return None

    def occupied(self, error: str | None) -> None:
        assert isinstance(self._change, Occupy)
        self.released = self._change.released | (self.released if error else frozenset())
        self._end(error)

    def took(self, taken: Taken) -> None:
        if isinstance(self._change, LoadWeights):
            if taken.is_begun:
                self._become(None if taken.error else self._change.weights, taken.error or "")
            self._end(taken.error)
        elif isinstance(self._change, EndUpdate):
            if self._change.roll_back_to and not taken.error:
                self._become(self._change.roll_back_to, "")
            self._ending = None
            self._end(taken.error)
        else:
            update = self._update
            assert update is not None
            update.error, update.is_begun = update.error or taken.error, update.is_begun or taken.is_begun
            update.is_whole = not update.error and (update.has_base or taken.is_complete)
            update.has_backup = taken.has_backup
            self._end(None)

    def standing(self, is_idle: bool, is_still: bool) -> Standing:
        """A node is still if no token can come of what it has launched, and idle if it has no sequence either."""
        is_settled = not (self._change or self._due or self.needs_another_incarnation)
        is_lacking = is_settled and self.digest != self._wanted.digest and not self.weights_are_away
        return Standing(
            state=self.state,
            weights=self.weights,
            failure=self._failure(),
            released=self.released,
            claim=self._claim,
            followed=self._wishes.version,
            is_settled=is_settled and (is_still or not self.is_frozen),
            is_quiet=is_settled and is_idle and self.state != "ready",
            is_finishing=self.state == "updating" and not (is_idle or self.is_frozen),
            is_interrupted=self.is_frozen and (bool(self.interrupted) or not is_idle),
            update=(self._update.digest if self._update.is_whole else "") if self._update else None,
            first=self._first,
            lacks=self._wanted if is_lacking else None,
        )

    def _end(self, error: str | None) -> None:
        assert self._change is not None
        if error:
            self._failures[type(self._change)] = error
        self._change = None
        self._review()

    def _become(self, weights: Weights | None, damage: str) -> None:
        self.weights, self._damage = weights, damage
        if weights:
            self._failures.pop(LoadWeights, None)
            log.info("has the weights of version %r", weights.name)
        else:
            log.warning("its weights are of no one version: %s", damage)

    def _review(self) -> None:
        if (not self._claim or self._claim.follows) and not isinstance(self._change, TakeWeights):
            if self._wishes is not self._heard:
                self._wishes, self._failures = self._heard, {}
                self._wanted = self._wishes.weights_for(self._started_with) or self._first
            self._close_update()
        if not self.is_frozen:
            self.interrupted.clear()
        if is_current := self.digest == self._wanted.digest:
            self.weights = self._wanted  # for its name
        self._due = self._find_due(is_current)
        self.state: State = "paused" if self._wishes.pause else "ready"
        if self._change or self._due or (self._claim and self._claim.holds):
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
        is_committed = update.is_whole and update.digest == self._wanted.digest
        if update.is_begun and update.has_backup:
            self._ending = EndUpdate(None if is_committed else self.weights)
        if is_committed:
            self._become(self._wanted, "")
        elif update.is_begun:
            self._become(None, update.error or "an update was begun, but not completed")

    def _find_due(self, is_current: bool) -> Change | None:
        if self._update:
            return None
        if self._ending:
            return self._ending
        if self._wishes.released != self.released and Occupy not in self._failures:
            return Occupy(self._wishes.released)
        can_load = self._wanted.path and not self.weights_are_away and LoadWeights not in self._failures
        return LoadWeights(self._wanted) if can_load and not is_current else None

    def _failure(self) -> str:
        if self._failures or self.weights is None:
            return next(iter(self._failures.values()), self._damage)
        lacks = f"it lacks the weights of version {self._wanted.name!r}, which are on no disk"
        return lacks if self.weights != self._wanted and not self._wanted.path else ""
