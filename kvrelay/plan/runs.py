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
    """The result of one simulation, with goodput counted as `kvrelay bench` counts it."""

    layout: Layout
    requests: int  # after the warm-up
    offered_per_s: float
    goodput_per_s: float
    refused: int
    hit_rate: float  # the share of prompt tokens that came from a cache
    handed_off: float  # the share of requests whose prompts a prefill node computed
    ttft_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread


@dataclass(frozen=True)
class Study:
    """A trace, a device profile and SLO targets, which can be run on any cluster layout."""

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
        gc.disable()  # a collection would walk every token of every prompt
        try:
            replies = [each for each in Replay(self.profile, layout, requests).run() if each.request.at >= start]
        finally:
            gc.enable()
        found, offered = summary(replies, self.targets), len(replies) / (end - start)
        return Run(
            layout,
            requests=len(replies),
            offered_per_s=offered,
            goodput_per_s=offered * found.goodput.share,
            refused=sum(found.failures.values()),
            hit_rate=hit_rate(found),
            handed_off=sum(each.handed_off for each in replies) / len(replies),
            ttft_ms=found.ttft_ms,
            tpot_ms=found.tpot_ms,
            e2e_ms=found.e2e_ms,
        )


def summary(replies: list[Answer], targets: Targets) -> Summary:
    seconds = max(reply.ended for reply in replies)
    return summarize("simulated", [_outcome(reply) for reply in replies], seconds, targets)


def hit_rate(run: Summary) -> float:
    cached = sum(each.cached_tokens or 0 for each in run.outcomes)
    return cached / max(1, sum(each.prompt_tokens or 0 for each in run.outcomes))


def _outcome(reply: Answer) -> Outcome:
    request, tokens = reply.request, reply.request.output_tokens
    outcome = Outcome(1000 * request.at, 1000 * (reply.ended - request.at), tokens)
    outcome.prompt_tokens = request.prompt_tokens
    if reply.refusal:
        outcome.error = f"HTTP {reply.refusal.status}: {reply.refusal.reason}"
    else:
        outcome.ttft_ms = 1000 * (reply.first_token - request.at)
        outcome.tpot_ms = 1000 * (reply.ended - reply.first_token) / (tokens - 1) if tokens > 1 else None
        outcome.cached_tokens, outcome.output_tokens, outcome.chunks = reply.cached_tokens, tokens, tokens
    return outcome
