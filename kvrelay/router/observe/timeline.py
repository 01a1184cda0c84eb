"""Follows when a sequence's tokens come, and says where its time went."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from msgspec import Struct

from kvrelay.protocol.messages import Timing, Update
from kvrelay.router.observe.tally import Tally
from kvrelay.router.routing.courses import Leg

STAGES = "queue", "prefill_queue", "prefill", "transfer", "decode"
_NO_TIMING = Timing(0.0, 0.0, 0.0, 0.0, handed_off=False)


class Breakdown(Struct, frozen=True):
    """A sequence's seconds in each stage, which add up to `total`, and the nodes that did the work."""

    queue: float
    prefill_queue: float
    prefill: float
    transfer: float
    decode: float
    failed_attempts: float
    router: float
    total: float
    attempts: int
    prefill_node: str | None
    decode_node: str | None


@dataclass(slots=True)
class Timeline:
    """Records when a sequence's tokens arrive. The dispatcher, which writes `attempts`, must use the same clock."""

    began: float  # when the request's headers arrived
    legs: list[Leg]
    to_first_token: Tally
    between_tokens: Tally
    first_token: float = 0.0
    last_token: float = 0.0
    stalled: float = 0.0  # seconds between tokens in which the sequence moved to another node
    ended: float = 0.0

    def note(self, update: Update) -> None:
        """Runs for every token."""
        now = monotonic()
        if not self.last_token:
            self.to_first_token.add(now - self.began)
            self.first_token = now
        elif update.timing is None and len(update.tokens) == 1:
            self.between_tokens.unsorted.append(now - self.last_token)
        else:
            self.between_tokens.add(now - self.last_token, len(update.tokens))
            if update.timing:
                self.stalled += now - self.last_token
        self.last_token = now

    def end(self) -> None:
        self.ended = self.ended or monotonic()

    def breakdown(self) -> Breakdown:
        """Call it after `end`. The stages before `decode` are those of the attempt that produced the first token."""
        timing, decode, lost, prefill_node = _NO_TIMING, 0.0, 0.0, None
        if opening := next((attempt for attempt in self.legs if attempt.timing), None):
            timing, last = opening.timing or timing, self.legs[-1]
            prefill_node = opening.prefill if timing.handed_off else None
            decode = self.last_token - self.first_token - self.stalled
            lost = opening.started - self.legs[0].started + self.stalled
            in_vain = max(0.0, (last.ended or self.ended) - self.last_token)  # waited for a token that never came
            if last.failure or not last.timing:
                lost += in_vain
            else:
                decode += in_vain
        total = self.ended - self.began
        parts = timing.queue, timing.prefill_queue, timing.prefill, timing.transfer, decode, lost
        # Rounding to a number of digits goes through text, and is ten times as slow.
        fields: list[Any] = [round(max(0.0, part) * 1e6) / 1e6 for part in (*parts, total - sum(parts), total)]
        fields += len(self.legs), prefill_node, self.legs[-1].decode if self.legs else None
        return Breakdown(*fields)
