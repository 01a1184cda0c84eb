"""A model of a step's time, which a node fits to its own steps while it serves.

A step's time is a sum of terms: a fixed cost, and a cost for each row, each token of context and each query-key pair.
A Kalman filter estimates the logarithms of these costs. So they stay positive, and one prior serves any device and
model, as it says much more about the costs' ratios than about their size.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The costs, with their priors in seconds. Steps with and without a chunk have separate costs, as their kernels differ.
_DECODE_STEP, _DECODE_ROW, _DECODE_CONTEXT, _MIXED_STEP, _MIXED_ROW, _MIXED_CONTEXT, _PAIR, _FIRST_SIZE = range(8)
_PRIOR_SECONDS = 5e-3, 1e-5, 4e-8, 3e-3, 2e-5, 4e-8, 8e-10
# The prior's standard deviations, in logarithms: of each cost, and of what the costs in each group have in common.
_OWN_DEVIATION, _SIZE_DEVIATION = 0.4, 0.08
_GROUP_DEVIATIONS = {
    tuple(range(_FIRST_SIZE)): 1.0,
    (_DECODE_ROW, _MIXED_ROW, _PAIR): 1.0,  # arithmetic, as against reading memory
    (_DECODE_CONTEXT, _MIXED_CONTEXT): 1.0,
}
_FORGETTING = 1e-4  # the share of the prior's uncertainty that returns with each step
_OUTLIER_DEVIATIONS = 3  # an error beyond these counts only as far as the step before it had that error too
_MIN_NOISE, _MAX_NOISE, _NOISE_GAIN = 0.01, 0.1, 0.02


class StepWork(NamedTuple):
    """The size of one step. Each span in it is a single decode token, or a prefill chunk."""

    rows: int
    context: int = 0  # tokens that the decode tokens attend to
    prefix: int = 0  # tokens before the chunks
    pairs: int = 0  # query-key pairs in the chunks; 0 if the step has no chunk

    @staticmethod
    def of(spans: Iterable[tuple[int, int]]) -> "StepWork":
        """Each span is its start and its length."""
        rows = context = prefix = pairs = 0
        for start, length in spans:
            rows += length
            if length == 1:
                context += start
            else:
                prefix += start
                pairs += length * start + length * length // 2
        return StepWork(rows, context, prefix, pairs)


class StepCostModel:
    """Predicts the seconds of steps.

    A step with a chunk belongs to the next of `sizes`, which are rows, in rising order. Each size has a factor of its
    own, because a GEMM's time rises in stairs. Up to `padded_rows`, a step is also charged for all rows of its size.
    """

    def __init__(self, sizes: list[int], padded_rows: int = 0) -> None:
        self.sizes, self._padded_rows = np.array(sizes), padded_rows
        self.steps = 0  # that it has been fitted to
        self.noise = 2 * _MIN_NOISE  # the standard deviation of a step's time, relative to it
        self._costs: Floats = np.array([*_PRIOR_SECONDS, *[1.0] * len(sizes)])
        self._prior = np.diag([_OWN_DEVIATION**2] * _FIRST_SIZE + [_SIZE_DEVIATION**2] * len(sizes))
        for group, deviation in _GROUP_DEVIATIONS.items():
            self._prior[np.ix_(group, group)] += deviation**2
        self._covariance = self._prior.copy()
        self._last_excess = {False: 0.0, True: 0.0}  # of the last step without a chunk, and the last with one

    def seconds(self, work: StepWork) -> float:
        return float(self._terms(work)[:_FIRST_SIZE].sum())

    def seconds_by_size(self, work: StepWork, start: int) -> Floats:
        """For each size, the seconds of `work` if it is filled up to that size with a chunk that begins at `start`."""
        costs, tokens = self._costs, self.sizes - work.rows
        gemms = (costs[_MIXED_STEP] + costs[_MIXED_ROW] * self.sizes) * costs[_FIRST_SIZE:]
        context = costs[_MIXED_CONTEXT] * (work.context + work.prefix + start)
        seconds: Floats = gemms + context + costs[_PAIR] * (work.pairs + tokens * (start + tokens / 2))
        return seconds

    def fit(self, work: StepWork, seconds: float) -> None:
        """Takes one measured step. One odd time, as after a pause of the host, hardly moves the costs; two do."""
        if seconds <= 0:  # a late host has seen it end together with the step before, so its time is unknown
            return
        terms, has_chunk = self._terms(work), work.pairs > 0
        predicted = terms[:_FIRST_SIZE].sum()
        shares = terms / predicted  # the derivatives of the time's logarithm
        error = math.log(seconds / predicted)
        bound = _OUTLIER_DEVIATIONS * math.sqrt(shares @ self._covariance @ shares + self.noise**2)
        usual = min(max(error, -bound), bound)
        excess, before = error - usual, self._last_excess[has_chunk]
        repeated = min(excess, before, key=abs) if excess * before > 0 else 0.0
        self._last_excess[has_chunk] = excess

        self._covariance += min(1.0, _FORGETTING + repeated**2) * (self._prior - self._covariance)
        gain = self._covariance @ shares
        variance = shares @ gain + self.noise**2
        self._costs *= np.exp(gain * ((usual + repeated) / variance))
        self._covariance -= np.outer(gain, gain / variance)
        surprise = min(_OUTLIER_DEVIATIONS**2, usual**2 / variance)  # 1 on average, if the noise is as assumed
        self.noise = min(max(self.noise * math.sqrt(1 + _NOISE_GAIN * (surprise - 1)), _MIN_NOISE), _MAX_NOISE)
        self.steps += 1

    def _terms(self, work: StepWork) -> Floats:
        """The seconds that each cost adds to a step, followed by the seconds that each size's factor scales."""
        amounts = np.zeros_like(self._costs)
        if not work.pairs:
            amounts[_DECODE_STEP:_MIXED_STEP] = 1, work.rows, work.context
            return amounts * self._costs
        size = min(int(self.sizes.searchsorted(work.rows)), len(self.sizes) - 1)
        factor = self._costs[_FIRST_SIZE + size]
        rows = self.sizes[size] if work.rows <= self._padded_rows else work.rows
        amounts[_MIXED_STEP:_FIRST_SIZE] = factor, factor * rows, work.context + work.prefix, work.pairs
        terms = amounts * self._costs
        terms[_FIRST_SIZE + size] = terms[_MIXED_STEP] + terms[_MIXED_ROW]
        return terms
