"""How long a node's work takes, as it has been measured there."""

from dataclasses import dataclass

from kvrelay.protocol.messages import Speeds

_KEPT = 0.9  # of the earlier measurements' weight, with each new one


@dataclass(slots=True)
class Rate:
    amount: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self.amount, self.seconds = _KEPT * self.amount + amount, _KEPT * self.seconds + seconds

    def time_for(self, amount: float) -> float:
        """0 until something has been measured."""
        return amount * self.seconds / self.amount if self.amount else 0.0


class Pace:
    def __init__(self) -> None:
        self.decode = Rate()  # steps that have no prompt in them
        self.prefill = Rate()  # tokens, in the others
        self.host = Rate()  # tokens that are loaded from host memory
        self.storage = Rate()  # and from storage into that

    def speeds(self) -> Speeds:
        return Speeds(*(rate.time_for(1) for rate in (self.decode, self.prefill, self.host, self.storage)))

    def note_step(self, tokens: int, spans: int, seconds: float) -> None:
        if tokens == spans:
            self.decode.add(1, seconds)
        else:
            self.prefill.add(tokens, seconds)
