"""One simulated run, judged as `kvrelay bench` judges a real one."""

import gc
from dataclasses import dataclass

from msgspec import Struct

from kvrelay.bench.settings import Targets
from kvrelay.bench.summary import Outcome, Spread, Summary, summarize
from kvrelay.protocol.errors import StartupError
from kvrelay.sim.profile import Profile
from kvrelay.sim.replay import Answer, Layout, Replay
from kvrelay.sim.trace import Request, period, scaled

_WARM_UP = 0.25  # the share of a scaled run in which queues and batches fill; its requests are not counted


class Run(Struct):
    layout: Layout
    requests: int  # that are counted
    offered_per_s: float
    goodput_per_s: float
    refused: int
    hit_rate: float  # the share of prompt tokens that nobody computed
    handed_off: float  # the share of requests whose prompts a prefill node computed
    ttft_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread


@dataclass(frozen=True)
class Study:
    """What all runs have in common."""

    trace: list[Request]
    profile: Profile
    targets: Targets

    def as_recorded(self, layout: Layout) -> Run:
        return self._run(layout, self.trace, 0, period(self.trace))

    def at_rate(self, layout: Layout, rate: float, seconds: float) -> Run:
        return self._run(layout, scaled(self.trace, rate, seconds), _WARM_UP * seconds, seconds)

    def _run(self, layout: Layout, requests: list[Request], start: float, end: float) -> Run:
        if not requests or requests[-1].at < start:
            raise StartupError(f"no request arrives between {start:g} and {end:g} s; give more --seconds or --loads")
        gc.collect()
        gc.disable()  # it would go through every token of every prompt, again and again
        try:
            answers = [each for each in Replay(self.profile, layout, requests).run() if each.request.at >= start]
        finally:
            gc.enable()
        found, offered = summary(answers, self.targets), len(answers) / (end - start)
        rates = offered, offered * found.goodput.share
        shares = hit_rate(found), sum(each.handed_off for each in answers) / len(answers)
        latencies = found.ttft_ms, found.tpot_ms, found.e2e_ms
        return Run(layout, len(answers), *rates, sum(found.failures.values()), *shares, *latencies)


def summary(answers: list[Answer], targets: Targets) -> Summary:
    seconds = max(answer.ended for answer in answers)
    return summarize("simulated", None, seconds, list(map(_outcome, answers)), [], [], 0.0, targets)


def hit_rate(run: Summary) -> float:
    cached = sum(each.cached_tokens or 0 for each in run.outcomes)
    return cached / max(1, sum(each.prompt_tokens or 0 for each in run.outcomes))


def _outcome(answer: Answer) -> Outcome:
    request, tokens = answer.request, answer.request.output_tokens
    outcome = Outcome(1000 * request.at, 1000 * (answer.ended - request.at), tokens)
    outcome.prompt_tokens = request.prompt_tokens
    if answer.refusal:
        outcome.error = f"HTTP {answer.refusal.status}: {answer.refusal.reason}"
    else:
        outcome.ttft_ms = 1000 * (answer.first_token - request.at)
        outcome.tpot_ms = 1000 * (answer.ended - answer.first_token) / (tokens - 1) if tokens > 1 else None
        outcome.cached_tokens, outcome.output_tokens, outcome.chunks = answer.cached_tokens, tokens, tokens
    return outcome
