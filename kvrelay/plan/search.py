"""Finds the best split and the best colocated cluster, and puts both under rising load."""

import logging
from concurrent.futures import Executor, Future
from math import inf
from typing import Literal

from msgspec import Struct

from kvrelay.bench.settings import Targets
from kvrelay.plan.estimate import demand
from kvrelay.plan.runs import Run, Study
from kvrelay.settings import PairingPolicy
from kvrelay.sim.profile import Profile
from kvrelay.sim.replay import Layout
from kvrelay.sim.trace import lru_hit_rate

log = logging.getLogger(__name__)

_SEARCH_GPUS = 16  # a larger cluster takes the proportions that are best for this one
_SEARCH_LOAD = 0.95
_STEP_TOKENS = 128, 256, 512, 1024, 2048, 4096, 8192, 16_384
_REQUESTS, _FEWEST_SECONDS = 1000, 30  # in a run at full load


class Plan(Struct, kw_only=True):
    """The planner's result. This is the format of the `--json` file."""

    simulated: Literal[True] = True
    format_version: int = 1
    gpus: int
    targets: Targets
    profile: Profile
    searched: list[Run] = []
    split: list[Run] = []  # by load
    colocated: list[Run] = []
    recommended: Layout | None = None  # the one with the highest goodput, if either has any
    replayed: list[Run] = []  # by pairing policy
    lru_hit_rate: float | None = None  # of one cache as large as the pools of the nodes that compute prompts


class Search:
    """Finds the best prefill/decode split and the best colocated cluster, and runs both at each load."""

    def __init__(self, study: Study, gpus: int, seconds: float | None, processes: Executor) -> None:
        self._study, self._gpus, self._seconds, self._processes = study, gpus, seconds, processes
        self._demand = demand(study.trace, study.profile, study.targets.target_tpot)
        self._runs: dict[tuple[Layout, float], Future[Run]] = {}

    def plan(self, loads: list[float], prefill: int | None, step_tokens: int | None, pairing: PairingPolicy) -> Plan:
        """Searches for whichever of `prefill` and `step_tokens` is None."""
        gpus, search_gpus, max_step_tokens = self._gpus, min(self._gpus, _SEARCH_GPUS), self._study.profile.step_tokens
        searches = []
        if prefill is None:
            splits = [Layout(count, search_gpus - count, None, pairing) for count in range(1, search_gpus)]
            searches.append((splits, round(search_gpus * self._demand.prefill * self._demand.rate) - 1))
        if step_tokens is None:
            sizes = sorted({min(size, max_step_tokens) for size in _STEP_TOKENS})
            searches.append(([Layout(0, search_gpus, size, pairing) for size in sizes], _STEP_TOKENS.index(1024)))
        for best in self._climb(searches):
            prefill, step_tokens = prefill or round(best.prefill * gpus / search_gpus), step_tokens or best.step_tokens
        searched = [run.result() for run in self._runs.values()]

        assert prefill
        layouts = Layout(prefill, gpus - prefill, None, pairing), Layout(0, gpus, step_tokens, pairing)
        curves = [[self._start(layout, load) for load in loads] for layout in layouts]
        split, colocated = ([run.result() for run in curve] for curve in curves)
        peak = max(colocated + split, key=lambda run: run.goodput_per_s)  # on a tie, the simpler cluster
        plan = Plan(gpus=gpus, targets=self._study.targets, profile=self._study.profile, searched=searched)
        plan.split, plan.colocated, plan.recommended = split, colocated, peak.layout if peak.goodput_per_s else None
        return plan

    def _climb(self, searches: list[tuple[list[Layout], int]]) -> list[Layout]:
        """Hill-climbs along each list of candidates, from its start index to a layout that beats both neighbours."""
        positions = [min(max(0, start), len(layouts) - 1) for layouts, start in searches]
        while True:
            rounds = [self._around(layouts, at) for (layouts, _), at in zip(searches, positions, strict=True)]
            best = [max(runs, key=lambda near: _merit(runs[near].result())) for runs in rounds]
            if best == positions:
                return [layouts[at] for (layouts, _), at in zip(searches, positions, strict=True)]
            positions = best

    def _around(self, layouts: list[Layout], at: int) -> dict[int, Future[Run]]:
        nearby = (near for near in (at, at - 1, at + 1) if 0 <= near < len(layouts))
        return {near: self._start(layouts[near], _SEARCH_LOAD) for near in nearby}

    def _start(self, layout: Layout, load: float) -> Future[Run]:
        if (layout, load) not in self._runs:
            rate = (layout.prefill + layout.decode) * self._demand.rate
            seconds = self._seconds or max(_FEWEST_SECONDS, _REQUESTS / rate)
            log.info("simulating %s: %.0f s of %.1f requests/s", layout, seconds, load * rate)
            self._runs[layout, load] = self._processes.submit(self._study.at_rate, layout, load * rate, seconds)
        return self._runs[layout, load]


def replay(study: Study, layouts: list[Layout], processes: Executor) -> Plan:
    """Replays the unscaled trace on each of the layouts, which differ only in their routing policy."""
    prefill, decode = layouts[0].prefill, layouts[0].decode
    runs = processes.map(study.as_recorded, layouts)
    ideal = lru_hit_rate(study.trace, (prefill or decode) * study.profile.pool_tokens)
    plan = Plan(gpus=prefill + decode, targets=study.targets, profile=study.profile)
    plan.replayed, plan.lru_hit_rate = list(runs), ideal
    return plan


def _merit(run: Run) -> tuple[float, float]:
    return run.goodput_per_s, -run.ttft_ms.get("p90", inf)
