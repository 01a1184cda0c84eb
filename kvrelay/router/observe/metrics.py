"""The router's own Prometheus series."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.observe.tally import Tally
from kvrelay.router.observe.timeline import STAGES
from kvrelay.router.observe.visit import CLIENT_LEFT, Visit
from kvrelay.router.roster import NodeView

_COUNTERS = {
    "num_aborted_requests": "Requests whose client left.",
    "prompt_tokens": "Prompt tokens of the sequences that got a token.",
    "generation_tokens": "Tokens generated for clients.",
    "cached_tokens": "Prompt tokens that no node had to compute.",
    "retries": "Attempts after a failed one.",
    "moves": "Retries in the middle of an answer.",
    "local_retries": "Retries without a prefill node.",
    "rested": "First attempts without a prefill node, as their pairs were resting.",
}
_STATUSES = 200, 400, 429, CLIENT_LEFT, 500, 503  # shown from 0 on, or `rate` would miss the first of each
_STATES = "starting", "ready", "draining", "lost"


def state_of(node: NodeView) -> str:
    if node.report is None:
        return "starting"
    return "lost" if node.lost else "draining" if node.report.draining else "ready"


class RouterMetrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.in_flight = 0
        self.to_first_token, self.between_tokens = Tally(), Tally()
        self._dispatcher = dispatcher
        self._end_to_end, self._stages = Tally(), {stage: Tally() for stage in STAGES}
        self._statuses = Counter(dict.fromkeys(_STATUSES, 0))
        self._tokens = Counter[str]()

    def count(self, visit: Visit) -> None:
        self.between_tokens.sort(at_least=4096)
        self._statuses[visit.status] += 1
        if visit.status == 200:
            self._end_to_end.add(visit.ended - visit.began)
        for choice in visit.choices:
            if not choice.tokens:
                continue
            self._tokens["prompt_tokens"] += len(choice.prompt)
            self._tokens["generation_tokens"] += len(choice.tokens)
            self._tokens["cached_tokens"] += choice.cached_tokens
            breakdown = choice.timeline.breakdown()
            for stage, tally in self._stages.items():
                if breakdown.prefill_node or stage != "transfer":
                    tally.add(getattr(breakdown, stage))

    def collect(self) -> Iterator[Metric]:
        yield from self._histograms()
        yield from self._counters()
        yield from self._gauges()

    def _histograms(self) -> Iterator[Metric]:
        for name, tally, text in (
            ("time_to_first_token", self.to_first_token, "From a request's head to a sequence's first token."),
            ("inter_token_latency", self.between_tokens, "Between a sequence's tokens, as they reach the router."),
            ("e2e_request_latency", self._end_to_end, "From head to last byte, of the requests that succeeded."),
        ):
            yield HistogramMetricFamily(f"kvrelay_{name}_seconds", text, *tally.read())
        stages = HistogramMetricFamily(
            "kvrelay_per_stage_req_latency_seconds", "A sequence's time in each stage.", labels=["stage"]
        )
        for stage, tally in self._stages.items():
            stages.add_metric([stage], *tally.read())
        yield stages

    def _counters(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("kvrelay_num_requests", "Generation requests that ended.", labels=["status"])
        for status, count in sorted(self._statuses.items()):
            requests.add_metric([str(status)], count)
        yield requests
        values = dict(self._tokens, **asdict(self._dispatcher.counts), num_aborted_requests=self._statuses[CLIENT_LEFT])
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"kvrelay_{name}", text, values.get(name, 0))

    def _gauges(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvrelay_requests_in_flight", "Generation requests under way.", self.in_flight)
        hit_rate = self._tokens["cached_tokens"] / max(1, self._tokens["prompt_tokens"])
        yield GaugeMetricFamily("kvrelay_cache_hit_rate", "The cached share of all prompt tokens so far.", hit_rate)
        nodes = GaugeMetricFamily("kvrelay_nodes", "The nodes that this router knows of.", labels=["role", "state"])
        known: list[object] = [(node.record.role, state_of(node)) for node in self._dispatcher.roster.nodes.values()]
        for labels in product(("prefill", "decode"), _STATES):
            nodes.add_metric(labels, known.count(labels))
        yield nodes
