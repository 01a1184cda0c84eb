"""Turns measured steps into a profile's step times."""

from typing import NamedTuple

import numpy as np

from kvrelay.sim.profile import StepTimes, Work

_SHORTEST = 1e-5  # seconds; noise can make a step's own time seem to be none


class Sample(NamedTuple):
    work: Work
    seconds: float


def step_times(samples: list[Sample]) -> StepTimes:
    """Fits the step time model to measured steps."""
    decodes, prompts = ([each for each in samples if bool(each.work.pairs) == kind] for kind in (False, True))
    decode, [context] = _fit(decodes, decodes, ["context"])
    prompts = [Sample(work, seconds - work.context * context) for work, seconds in prompts]
    prompt, [prefix, pair] = _fit(prompts, [each for each in prompts if not each.work.prefix], ["prefix", "pairs"])
    return StepTimes(decode, prompt, context, prefix, pair)


def request_times(ttfts: list[Sample], steps: StepTimes) -> tuple[float, float]:
    """Fits the overhead per request and per prompt token, in seconds, to TTFTs of requests that took one step."""
    overheads = [seconds - steps.seconds(work) for work, seconds in ttfts]
    tokens = [work.context for work, _ in ttfts]
    per_token = max(0.0, float(np.polyfit(tokens, overheads, 1)[0]))
    return max(0.0, overheads[0] - per_token * tokens[0]), per_token


def _fit(samples: list[Sample], knots: list[Sample], names: list[str]) -> tuple[list[tuple[int, float]], list[float]]:
    """Non-negative least squares on relative error: a curve through the rows of `knots`, and a cost for each name."""
    points, rows = sorted({each.work.rows for each in knots}), [each.work.rows for each in samples]
    weights = 1 / np.array([max(each.seconds, _SHORTEST) for each in samples])
    shares = [np.interp(rows, points, unit) for unit in np.eye(len(points))]
    amounts = np.array([[getattr(each.work, name) for each in samples] for name in names], float)
    scales = amounts.max(axis=1).clip(1)
    while True:
        matrix = np.vstack([*shares, amounts / scales[:, None]]).T * weights[:, None]
        times, costs = np.split(np.linalg.lstsq(matrix, np.ones(len(samples)))[0], [len(points)])
        if costs.min() > -1e-12:
            return list(zip(points, times.clip(_SHORTEST).tolist(), strict=True)), (costs.clip(0) / scales).tolist()
        amounts[costs.argmin()] = 0  # a negative cost is noise, so fit again without it
