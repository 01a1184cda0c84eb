"""What a trace asks of the devices, by arithmetic alone. It only tells the search where to look."""

from statistics import fmean
from typing import NamedTuple

from kvrelay.protocol.errors import StartupError
from kvrelay.sim.profile import Profile, Work
from kvrelay.sim.trace import Request, lru_hit_rate, period


class Demand(NamedTuple):
    """Device seconds that the mean request needs, with full batches and no queueing."""

    prefill: float
    decode: float

    @property
    def rate(self) -> float:
        """Requests per second per device."""
        return 1 / (self.prefill + self.decode)


def demand(trace: list[Request], profile: Profile, target_tpot: float) -> Demand:
    """An analytic estimate, which only tells the search where to start and what full load is."""
    fitting = [each for each in trace if each.prompt_tokens + each.output_tokens <= profile.max_tokens]
    if not fitting:
        raise StartupError(f"no request of the trace fits into a node's {profile.max_tokens:,} tokens")
    times, full = profile.steps, profile.step_tokens
    token = times.seconds(Work(full, pairs=1)) / full
    prefill = fmean(each.prompt_tokens * (token + each.prompt_tokens / 2 * times.pair) for each in fitting)

    steps = [each.output_tokens for each in fitting]
    context = round(fmean([each.prompt_tokens + each.output_tokens / 2 for each in fitting], steps))
    max_batch = min(profile.max_sequences, profile.pool_tokens // context)
    batches = [(rows, times.seconds(Work(rows, rows * context))) for rows in range(1, max_batch + 1)]
    rows, seconds = max((batch for batch in batches if 1000 * batch[1] <= target_tpot), default=batches[0])
    uncached = Demand(prefill, fmean(steps) * seconds / rows)

    # However many copies of the trace a cluster takes, each has the pools of as many nodes as it keeps busy.
    pools = len(trace) / period(trace) / uncached.rate
    return Demand(prefill * (1 - lru_hit_rate(fitting, round(pools * profile.pool_tokens))), uncached.decode)
