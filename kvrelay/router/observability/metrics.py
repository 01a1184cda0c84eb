"""The router's Prometheus metrics."""

from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterator
from dataclasses import asdict
from itertools import product
from operator import attrgetter
from typing import get_args

from msgspec import Struct
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from kvrelay.protocol.desired_state import NodeState
from kvrelay.router.observability.latency import STAGES, HistogramSnapshot, LatencyBreakdown, LatencyHistogram
from kvrelay.router.observability.request_log import CLIENT_LEFT, RequestContext
from kvrelay.router.observability.usage import TOKEN_COUNTERS, Usage, UsageCounter, count_tokens, usage_metrics
from kvrelay.router.routing.dispatcher import RetryCounts
from kvrelay.router.routing.roster import NodeView

_COUNTERS = {
    "num_aborted_requests": "Requests whose client left.",
    **TOKEN_COUNTERS,
    "retries": "Attempts after a failed one.",
    "moves": "Retries in the middle of an answer.",
    "local_retries": "Retries without a prefill node.",
    "rested": "First attempts without a prefill node, because the circuit breaker was open.",
}
_LATENCIES = {
    "time_to_first_token": "From a request's head to a sequence's first token.",
    "inter_token_latency": "Between a sequence's tokens, as they reach the router.",
    "e2e_request_latency": "From head to last byte, of the requests that succeeded.",
}
_STATUSES = 200, 400, 429, CLIENT_LEFT, 500, 503  # shown from 0 on, or `rate` would miss the first of each
_PENDING_LATENCIES = 4096  # that are put into their buckets together
_STATES = "starting", *get_args(NodeState), "draining", "lost", "other_model"


def node_state(node: NodeView) -> str:
    if node.other_model and not node.lost:
        return "other_model"
    if node.report is None:
        return "starting"
    return "lost" if node.lost else "draining" if node.report.draining else node.status.state


class MetricTotals(Struct, frozen=True):
    """The metrics that are summed over a router's workers."""

    counts: dict[str, int]
    statuses: dict[int, int]
    histograms: dict[str, HistogramSnapshot]
    usage: list[Usage]

    def __add__(self, other: "MetricTotals") -> "MetricTotals":
        return MetricTotals(
            {name: count + other.counts[name] for name, count in self.counts.items()},
            {each: self.statuses.get(each, 0) + other.statuses.get(each, 0) for each in self.statuses | other.statuses},
            {name: histogram + other.histograms[name] for name, histogram in self.histograms.items()},
            self.usage + other.usage,
        )


ReadTotals = Callable[[], Awaitable[MetricTotals]]  # of all the router's workers


class RouterMetrics:
    """The metrics of all the router's models together, and their usage by tenant and model."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.ttft, self.itl = LatencyHistogram(), LatencyHistogram()
        self.retries, self._usage = RetryCounts(), UsageCounter()
        self._end_to_end, self._stages = LatencyHistogram(), {stage: LatencyHistogram() for stage in STAGES}
        self._breakdowns: list[LatencyBreakdown] = []  # not yet in `_stages`; counting many at once is cheaper
        self._statuses = Counter(dict.fromkeys(_STATUSES, 0))
        self._tokens = Counter[str]()

    def count(self, context: RequestContext) -> None:
        self.itl.flush(at_least=_PENDING_LATENCIES)
        if len(self._breakdowns) >= _PENDING_LATENCIES:
            self._count_breakdowns()
        self._statuses[context.status] += 1
        if context.tenant or context.model:
            self._usage.count(context)
        if context.status == 200 and context.choices:  # counting tokens generates nothing
            self._end_to_end.add(context.ended - context.began)
        for choice in context.choices:
            if not (choice.tokens or choice.timeline.last_token):
                continue
            count_tokens(self._tokens, choice)
            self._breakdowns.append(choice.timeline.breakdown())

    def _count_breakdowns(self) -> None:
        breakdowns, self._breakdowns = self._breakdowns, []
        handed_off = filter(attrgetter("prefill_node"), breakdowns)
        for stage, latency in self._stages.items():
            latency.pending += map(attrgetter(stage), handed_off if stage == "transfer" else breakdowns)
            latency.flush()

    async def totals(self) -> MetricTotals:
        """Returns this worker's own counts."""
        self._count_breakdowns()
        counts = {name: self._tokens[name] for name in _COUNTERS} | asdict(self.retries)
        counts |= {"num_aborted_requests": self._statuses[CLIENT_LEFT], "in_flight": self.in_flight}
        latencies = zip(_LATENCIES, (self.ttft, self.itl, self._end_to_end), strict=True)
        histograms = {name: latency.snapshot() for name, latency in (*latencies, *self._stages.items())}
        return MetricTotals(counts, dict(self._statuses), histograms, self._usage.snapshot())

    def collect(
        self, totals: MetricTotals, nodes: list[NodeView], visible_tenants: Container[str] | None
    ) -> Iterator[Metric]:
        yield from _histograms(totals.histograms)
        yield from _counters(totals)
        yield from self._gauges(totals.counts, nodes)
        yield from usage_metrics(totals.usage, visible_tenants)

    def _gauges(self, counts: dict[str, int], views: list[NodeView]) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvrelay_requests_in_flight", "Generation requests under way.", counts["in_flight"])
        hit_rate = counts["cached_tokens"] / max(1, counts["prompt_tokens"])
        yield GaugeMetricFamily("kvrelay_cache_hit_rate", "The cached share of all prompt tokens so far.", hit_rate)
        nodes = GaugeMetricFamily("kvrelay_nodes", "The nodes that this router knows of.", labels=["role", "state"])
        known: list[object] = [(node.record.role, node_state(node)) for node in views]
        for labels in product(("prefill", "decode"), _STATES):
            nodes.add_metric(labels, known.count(labels))
        yield nodes


def _histograms(histograms: dict[str, HistogramSnapshot]) -> Iterator[Metric]:
    for name, text in _LATENCIES.items():
        yield HistogramMetricFamily(f"kvrelay_{name}_seconds", text, histograms[name].buckets, histograms[name].seconds)
    stages = HistogramMetricFamily(
        "kvrelay_per_stage_req_latency_seconds", "A sequence's time in each stage.", labels=["stage"]
    )
    for stage in STAGES:
        stages.add_metric([stage], histograms[stage].buckets, histograms[stage].seconds)
    yield stages


def _counters(totals: MetricTotals) -> Iterator[Metric]:
    requests = CounterMetricFamily("kvrelay_num_requests", "Generation requests that ended.", labels=["status"])
    for status, count in sorted(totals.statuses.items()):
        requests.add_metric([str(status)], count)
    yield requests
    for name, text in _COUNTERS.items():
        yield CounterMetricFamily(f"kvrelay_{name}", text, totals.counts[name])
