"""The reference sampler, which a CPU uses: temperature, top-k, top-p and min-p.

Sampling is an argmax over the logits plus Gumbel noise that is keyed by seed and position, so it needs no state.
"""

import numpy as np
from torch import Tensor

from kvrelay.engine.batch import KEY_HIGH, KEY_LOW, LOG_MIN_P, LOGITS_ROW, TEMPERATURE, TOP_K, TOP_P
from kvrelay.scheduler.step import NO_TOKEN


def sample(logits: Tensor, sampling: Tensor, saved_logits: Tensor) -> Tensor:
    """Samples one token for each row of `logits`, by the same row of the sampling table.

    A row that the table marks for deferred sampling is copied to `saved_logits` instead. A row whose highest logit is
    not finite, or that holds a NaN, gives `NO_TOKEN`.
    """
    peaks, tokens = logits.max(dim=-1)
    tokens = tokens.masked_fill_(~peaks.isfinite(), NO_TOKEN).int()
    table = sampling.cpu().numpy()
    floats, keys = table.view(np.float32), table.view(np.uint32)
    for row in np.flatnonzero(table[:, LOGITS_ROW]).tolist():
        saved_logits[table[row, LOGITS_ROW] - 1] = logits[row]
    is_sampled = (floats[:, TEMPERATURE] > 0) & (table[:, LOGITS_ROW] == 0) & (tokens.cpu().numpy() != NO_TOKEN)
    for row in np.flatnonzero(is_sampled).tolist():
        scores = logits[row].float().cpu().numpy()
        scores = (scores - scores.max()) / floats[row, TEMPERATURE]
        threshold = max(_top_k_top_p_threshold(scores, table[row, TOP_K], floats[row, TOP_P]), floats[row, LOG_MIN_P])
        candidates = np.flatnonzero(scores >= threshold)
        noise = _gumbel(candidates.astype(np.uint32), keys[row, KEY_LOW], keys[row, KEY_HIGH])
        tokens[row] = int(candidates[np.argmax(scores[candidates] + noise)])
    return tokens


def _top_k_top_p_threshold(scores: np.ndarray, top_k: int, top_p: float) -> float:
    """The lowest score that survives top-k and then top-p, as in `transformers`. Ties are kept together."""
    if 0 < top_k < len(scores):
        scores = scores[~(scores < np.partition(scores, -top_k)[-top_k])]
    if top_p >= 1:
        return float(scores.min())
    scores = np.sort(scores)[::-1]
    mass = np.cumsum(np.exp(scores), dtype=np.float64)
    return float(scores[np.searchsorted(mass, top_p * mass[-1])])


def _gumbel(tokens: np.ndarray, key_low: np.uint32, key_high: np.uint32) -> np.ndarray:
    bits = _mix(_mix(tokens ^ key_low) + key_high)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23  # exact in float32, and neither 0 nor 1
    return np.asarray(-np.log(-np.log(uniform)))


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ (x >> 16))
