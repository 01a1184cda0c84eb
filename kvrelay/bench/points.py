"""Reads the load flags into the points of a sweep: which requests each sends, and when."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, cycle, islice

from msgspec.structs import replace

from kvrelay.bench.datasets import read_sharegpt, read_trace, synthetic
from kvrelay.bench.settings import LoadSettings
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import spelt
from kvrelay.sim.trace import Request

_DEFAULT_REQUESTS = 100
_CONFLICTS = {
    "trace": ("sharegpt", "prompt_tokens", "output_tokens"),
    "sharegpt": ("prompt_tokens", "output_tokens"),
    "rate": ("concurrency", "speedup"),
    "concurrency": ("speedup",),
}


@dataclass(frozen=True, slots=True)
class Point:
    """One load level of a sweep: which requests are sent, and when."""

    name: str
    level: float
    requests: list[Request]
    concurrency: int | None = None  # None is an open loop: each request is sent at its time


def points(load: LoadSettings) -> list[Point]:
    _check(load)
    next_requests, seed = _source(load), load.seed or 0
    if load.rate is not None:
        return [
            Point("rate", rate, _poisson(next_requests(), rate, seed)) for rate in levels(load.rate, "--rate", float)
        ]
    if load.trace and load.concurrency is None:
        speedups = levels(load.speedup or "1", "--speedup", float)
        return [Point("speedup", times, [replace(r, at=r.at / times) for r in next_requests()]) for times in speedups]
    return [
        Point("concurrency", n, next_requests(), int(n)) for n in levels(load.concurrency or "8", "--concurrency", int)
    ]


def _check(load: LoadSettings) -> None:
    for name, others in _CONFLICTS.items():
        for other in others:
            if getattr(load, name) is not None and getattr(load, other) is not None:
                raise StartupError(f"{spelt(other)} does not apply with --{name}")
    if load.speedup is not None and not load.trace:
        raise StartupError("--speedup needs --trace")
    if load.sharegpt and load.prompt_format == "ids":
        raise StartupError("--prompt-format ids does not apply with --sharegpt, which is text")


def _source(load: LoadSettings) -> Callable[[], list[Request]]:
    """A function that returns the requests of one point each time it is called."""
    count, seed = load.requests or _DEFAULT_REQUESTS, load.seed or 0
    if load.trace:
        return read_trace(load.trace)[: load.requests].copy
    if load.sharegpt:
        questions = read_sharegpt(load.sharegpt)
        random.Random(seed).shuffle(questions)
        unasked = cycle(questions)  # a question that was asked at the last point would be in the server's cache
        return lambda: list(islice(unasked, count))
    prompts = _lengths(load.prompt_tokens or "512", "--prompt-tokens")
    return synthetic(count, prompts, _lengths(load.output_tokens or "128", "--output-tokens"), seed).copy


def _poisson(requests: list[Request], rate: float, seed: int) -> list[Request]:
    """Gives the requests Poisson arrival times. The exponential gaps are scaled to the period, so the rate is exact."""
    rng = random.Random(f"arrivals {seed}")
    *times, period = accumulate((rng.expovariate(1) for _ in requests), initial=0.0)
    return [replace(r, at=time / period * len(requests) / rate) for r, time in zip(requests, times, strict=True)]


def levels(text: str, flag: str, kind: Callable[[str], float]) -> list[float]:
    try:
        found = [kind(level) for level in text.split(",")]
    except ValueError:
        found = []
    if not found or not all(0 < level < math.inf for level in found):
        raise StartupError(f"{flag} takes numbers above 0, as in 4 or 1,2,4, not {text!r}")
    return found


def _lengths(text: str, flag: str) -> range:
    ends = re.fullmatch(r"([1-9]\d{0,7})(?:-(\d{1,8}))?", text)
    if not ends or not (lengths := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        raise StartupError(f"{flag} takes a number above 0 or a range, as in 512 or 100-1024, not {text!r}")
    return lengths
