"""Follows when a sequence's tokens come, and says where its time went."""

from dataclasses import dataclass
from time import monotonic

from msgspec import Struct

from kvrelay.protocol.messages import Timing, Update
from kvrelay.router.observe.tally import Tally
from kvrelay.router.retries import Leg

STAGES = "queue", "prefill_queue", "prefill", "transfer", "decode"
_UNTOLD = Timing(0.0, 0.0, 0.0, 0.0, handed_off=False)


class Breakdown(Struct, frozen=True):
    """Seconds that add up to `total`, and who did the work."""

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
    """The dispatcher, which writes `legs`, must be on the same clock."""

    began: float  # the request
    legs: list[Leg]
    to_first_token: Tally
    between_tokens: Tally
    first_token: float = 0.0
    last_token: float = 0.0
    stalled: float = 0.0  # by moves

    def note(self, update: Update) -> None:
        """Runs for every token."""
        now = monotonic()
        if self.last_token:
            self.between_tokens.add(now - self.last_token, len(update.tokens))
            if update.timing:
                self.stalled += now - self.last_token
        else:
            self.to_first_token.add(now - self.began)
            self.first_token = now
        self.last_token = now

    def breakdown(self, ended: float) -> Breakdown:
        """The stages up to `decode` are those of the attempt that brought the first token."""
        opening = next((leg for leg in self.legs if leg.timing), None)
        timing = opening.timing if opening and opening.timing else _UNTOLD
        decode = self.last_token - self.first_token - self.stalled
        parts = [timing.queue, timing.prefill_queue, timing.prefill, timing.transfer, decode, self._lost(opening)]
        total = ended - self.began
        queue, prefill_queue, prefill, transfer, decode, lost = (round(part, 6) for part in parts)
        return Breakdown(
            *(queue, prefill_queue, prefill, transfer, decode, lost),
            router=round(max(0.0, total - sum(parts)), 6),
            total=round(total, 6),
            attempts=len(self.legs),
            prefill_node=opening.prefill if opening and timing.handed_off else None,
            decode_node=self.legs[-1].decode if self.legs else None,
        )

    def _lost(self, opening: Leg | None) -> float:
        if not self.legs:
            return 0.0
        last = self.legs[-1]
        given_up = last.ended if last.failure and last.ended else last.started
        if opening is None:
            return given_up - self.legs[0].started
        return opening.started - self.legs[0].started + self.stalled + max(0.0, given_up - self.last_token)
