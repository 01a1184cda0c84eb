"""What a decode node knows of a sequence that the scheduler does not."""

from dataclasses import dataclass

from kvrelay.protocol.events import FindMask, Guide
from kvrelay.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class Job:
    """What a decode node knows of a sequence beyond what the scheduler does."""

    sequence: Sequence
    prefill: str | None
    arrived: float
    deadline: float  # for the prefill node to show up in the directory
    reported: int  # how many of the sequence's tokens the router has
    local_below: int = 0  # uncached tokens, by the router's costs
    judged_at: int = -1  # the pool's version when it was last found worth a hand-off
    guide: Guide | None = None
    grammar_position: int = 0  # how many of the sequence's tokens its grammar has consumed

    def forked(self, fork: Sequence) -> "Job":
        return Job(fork, self.prefill, self.arrived, self.deadline, fork.prompt_length)

    def mask_order(self, now: float) -> FindMask | None:
        """Asks for the next grammar mask.

        A new handle first consumes the output so far, so a grammar survives a move.
        """
        sequence, extras = self.sequence, self.sequence.extras
        if not (extras and extras.grammar):
            return None
        if self.guide is None:
            self.guide = Guide(extras.grammar, sequence.sampling.stop_ids, sequence.request, sequence.priority)
        seen = max(self.grammar_position, extras.output_start)
        self.grammar_position, sequence.mask_asked_at = len(sequence.tokens), now
        return FindMask(sequence.room, self.guide, sequence.tokens[seen:])
