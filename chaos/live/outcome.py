"""What a run came to, and whether that is a pass."""

from dataclasses import dataclass

from chaos.live.blows import Blow
from chaos.live.load import Answer, Verdict
from chaos.live.watch import Life


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a scenario's run observed, and whether it passed."""

    title: str
    answers: list[Answer]
    near_ties: int
    needs_retries: bool
    retries: int
    moves: int
    local_retries: int
    rested: int
    node_fallbacks: int
    prefill_tokens: int
    local_tokens: int  # of prompts
    kv_bytes: int
    blows: list[Blow]
    spared: int
    leaks: list[str]
    lives: list[Life]  # only the long-lived ones
    deaths: list[str]  # processes that ended though nobody killed them; a restart would hide a crash or a leak
    tracebacks: int

    def judged(self, verdict: Verdict) -> list[Answer]:
        return [answer for answer in self.answers if answer.verdict == verdict]

    def problems(self) -> list[str]:
        """Why the run has failed. Empty if it has passed."""
        found = [
            f"{len(answers)} {answers[0].verdict} answers, such as: {answers[0].detail}"
            for answers in (self.judged("wrong"), self.judged("failed"))
            if answers
        ]
        found += self.leaks
        found += [f"the memory of {process.name} has grown" for process in self.lives if not process.is_flat]
        found += [f"{name} ended by itself" for name in self.deaths]
        if self.tracebacks:
            found.append(f"the log has {self.tracebacks} tracebacks")
        if not self.kv_bytes:
            found.append("no KV was received, so no hand-off was tested")
        if self.needs_retries and not self.retries:
            found.append("nothing was retried, so no fault was tested")
        return found
