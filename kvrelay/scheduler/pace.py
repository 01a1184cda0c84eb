"""How long a node's work takes, as it has been measured there."""

from dataclasses import dataclass

from kvrelay.protocol.figures import Speeds

_DECAY = 0.9  # of the earlier measurements' weight, with each new one
_MIN_MEASURED_TOKENS = 256  # of a load that is measured; a smaller one is mostly the wait for a thread
_RETRY_EVERY = 16  # of the loads that seem too slow, one is made all the same, in case that has changed


@dataclass(slots=True)
class Rate:
    """An exponentially weighted estimate of the time that a unit of work takes."""

    amount: float = 0.0
    seconds: float = 0.0
    _last_end: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self.amount, self.seconds = _DECAY * self.amount + amount, _DECAY * self.seconds + seconds

    def add_load(self, tokens: int, began: float, ended: float) -> None:
        """Records a cache load. Loads run one after another, and the wait for earlier ones is not counted."""
        if tokens >= _MIN_MEASURED_TOKENS:
            self.add(tokens, ended - max(began, self._last_end))
        self._last_end = ended

    def time_for(self, amount: float) -> float:
        """The expected seconds, or 0 until something has been measured."""
        return amount * self.seconds / self.amount if self.amount else 0.0


class Pace:
    """How long a node's steps and cache loads take, as measured on that node."""

    def __init__(self) -> None:
        self.decode = Rate()  # steps that have no prompt in them
        self.prefill = Rate()  # tokens, in the others
        self.host = Rate()  # tokens that are loaded from host memory
        self.storage = Rate()  # and from storage into that
        self._skipped = 0

    def speeds(self) -> Speeds:
        return Speeds(*(rate.time_for(1) for rate in (self.decode, self.prefill, self.host, self.storage)))

    def beats_prefill(self, *rates: Rate) -> bool:
        """Whether loading pages through these tiers is faster than computing them."""
        if not self.prefill.amount or sum(rate.time_for(1) for rate in rates) <= self.prefill.time_for(1):
            return True
        self._skipped += 1
        return not self._skipped % _RETRY_EVERY

    def note_step(self, tokens: int, spans: int, seconds: float) -> None:
        if tokens == spans:
            self.decode.add(1, seconds)
        else:
            self.prefill.add(tokens, seconds)
