"""Device profiles: how long a model's steps and transfers take, and how that is fitted to measurements.

A profile is all that the simulator knows of hardware.
"""

from bisect import bisect_left
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from kvrelay.scheduler.step_cost import StepWork

_MIN_STEP_SECONDS = 1e-5  # seconds; noise can make a step's own time seem to be none
_Seconds = Annotated[float, Meta(ge=0, le=1e4)]  # seconds
_Count = Annotated[int, Meta(ge=1, le=2**30)]
TimeCurve = Annotated[list[tuple[_Count, Annotated[float, Meta(ge=1e-6, le=1e4)]]], Meta(min_length=2)]  # rows, seconds


class StepTimes(Struct, frozen=True):
    """A step's time: a curve over its rows, plus a cost per unit of each other field of `StepWork`."""

    decode: TimeCurve  # for a step with only decode tokens
    prompt: TimeCurve  # for a step with a prefill chunk
    context: _Seconds
    prefix: _Seconds
    pair: _Seconds

    def __post_init__(self) -> None:
        for curve in (self.decode, self.prompt):
            if [rows for rows, _ in curve] != sorted({rows for rows, _ in curve}):
                raise ValueError("a curve's rows must rise")

    def seconds(self, work: StepWork) -> float:
        attention = work.context * self.context + work.prefix * self.prefix + work.pairs * self.pair
        return _interpolate(self.prompt if work.pairs else self.decode, work.rows) + attention


class LinkProfile(Struct, frozen=True):
    """The KV transfer link between a prefill node and a decode node."""

    bytes_per_second: Annotated[float, Meta(ge=1)]
    write_seconds: _Seconds  # the latency of any write
    bands: _Count  # groups of layers whose KV is sent while the step still runs


class DeviceProfile(Struct, frozen=True, omit_defaults=True):
    """The speeds and sizes of a node with one device."""

    source: str
    steps: StepTimes
    request_seconds: _Seconds  # outside the steps, until the first token: HTTP, checks and messages
    request_token_seconds: _Seconds  # added for each prompt token
    link: LinkProfile | None
    token_bytes: _Count
    pool_tokens: _Count
    max_tokens: _Count  # of one sequence
    page_size: _Count
    step_tokens: _Count
    max_sequences: _Count
    host_tokens: Annotated[int, Meta(ge=0, le=2**30)] = 0  # in its host cache
    activation_bytes: _Count = 8192  # of a token, between pipeline stages. The default is that of Llama 8B.
    spread_steps: _Count = 1  # over which it may spread a prompt while streams decode
    pads_steps: bool = False  # a short step with a chunk takes as long as the next CUDA graph's rows


def _interpolate(curve: TimeCurve, rows: int) -> float:
    """Linear between the curve's points, constant before the first, and proportional beyond the last."""
    index = bisect_left(curve, (rows, 0))
    if index == len(curve):
        return curve[-1][1] * rows / curve[-1][0]
    (left, low), (right, high) = curve[max(0, index - 1)], curve[index]
    return low + (high - low) * (rows - left) / (right - left) if index else low


class StepSample(NamedTuple):
    work: StepWork
    seconds: float


def fit_step_times(samples: list[StepSample]) -> StepTimes:
    """Fits the step time model to measured steps."""
    decodes, prompts = ([each for each in samples if bool(each.work.pairs) == kind] for kind in (False, True))
    decode, [context] = _fit(decodes, decodes, ["context"])
    prompts = [StepSample(work, seconds - work.context * context) for work, seconds in prompts]
    prompt, [prefix, pair] = _fit(prompts, [each for each in prompts if not each.work.prefix], ["prefix", "pairs"])
    return StepTimes(decode, prompt, context, prefix, pair)


def fit_request_times(ttfts: list[StepSample], steps: StepTimes) -> tuple[float, float]:
    """Fits the overhead per request and per prompt token, in seconds, to TTFTs of requests that took one step."""
    overheads = [seconds - steps.seconds(work) for work, seconds in ttfts]
    tokens = [work.context for work, _ in ttfts]
    per_token = max(0.0, float(np.polyfit(tokens, overheads, 1)[0]))
    return max(0.0, overheads[0] - per_token * tokens[0]), per_token


def _fit(
    samples: list[StepSample], knots: list[StepSample], names: list[str]
) -> tuple[list[tuple[int, float]], list[float]]:
    """Non-negative least squares on relative error: a curve through the rows of `knots`, and a cost for each name."""
    points, rows = sorted({each.work.rows for each in knots}), [each.work.rows for each in samples]
    weights = 1 / np.array([max(each.seconds, _MIN_STEP_SECONDS) for each in samples])
    shares = [np.interp(rows, points, unit) for unit in np.eye(len(points))]
    amounts = np.array([[getattr(each.work, name) for each in samples] for name in names], float)
    scales = amounts.max(axis=1).clip(1)
    while True:
        matrix = np.vstack([*shares, amounts / scales[:, None]]).T * weights[:, None]
        times, costs = np.split(np.linalg.lstsq(matrix, np.ones(len(samples)))[0], [len(points)])
        if costs.min() > -1e-12:
            return list(zip(points, times.clip(_MIN_STEP_SECONDS).tolist(), strict=True)), (
                costs.clip(0) / scales
            ).tolist()
        amounts[costs.argmin()] = 0  # a negative cost is noise, so fit again without it
