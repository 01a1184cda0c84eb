"""Usage by tenant and model: requests, tokens and TTFT. A router with one model and no tenants counts none."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from msgspec import Struct, field
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from kvrelay.router.generation.output_processor import Choice
from kvrelay.router.observability.latency import HistogramSnapshot, LatencyHistogram
from kvrelay.router.observability.request_log import RequestContext

TOKEN_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts that were computed, once for all their choices.",
    "generation_tokens": "Tokens generated for clients.",
    "cached_tokens": "Prompt tokens that no node had to compute.",
}
_LABELS = ["tenant", "model"]


def count_tokens(counts: Counter[str], choice: Choice) -> None:
    """Adds a choice that a node has answered to the `TOKEN_COUNTERS`."""
    counts["generation_tokens"] += len(choice.tokens)
    if not choice.sample_index:  # the others share its prefill
        counts["prompt_tokens"] += len(choice.prompt)
        counts["cached_tokens"] += choice.cached_tokens


class Usage(Struct, frozen=True):
    """What one tenant has used of one model, on one worker."""

    tenant: str
    model: str  # empty for the requests that were refused before their model was known
    statuses: dict[int, int]
    tokens: dict[str, int]
    ttft: HistogramSnapshot


class _Counts(Struct):
    statuses: Counter[int] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    ttft: LatencyHistogram = field(default_factory=LatencyHistogram)


class UsageCounter:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], _Counts] = {}

    def count(self, context: RequestContext) -> None:
        if (counts := self._counts.get((context.tenant, context.model))) is None:
            counts = self._counts[context.tenant, context.model] = _Counts()
        counts.statuses[context.status] += 1
        for choice in context.choices:
            if choice.timeline.last_token:
                count_tokens(counts.tokens, choice)
                counts.ttft.add(choice.timeline.first_token - context.began)

    def snapshot(self) -> list[Usage]:
        return [
            Usage(tenant, model, dict(counts.statuses), dict(counts.tokens), counts.ttft.snapshot())
            for (tenant, model), counts in self._counts.items()
        ]


def usage_metrics(usages: Iterable[Usage], visible_tenants: Container[str] | None) -> Iterator[Metric]:
    """Sums up the workers' usage. With `visible_tenants`, that of the other tenants is left out."""
    groups: dict[tuple[str, str], list[Usage]] = {}
    for usage in usages:
        if visible_tenants is None or usage.tenant in visible_tenants:
            groups.setdefault((usage.tenant, usage.model), []).append(usage)
    if not groups:
        return
    requests = CounterMetricFamily("kvrelay_usage_requests", "Requests that ended.", labels=[*_LABELS, "status"])
    tokens = {
        name: CounterMetricFamily(f"kvrelay_usage_{name}", text, labels=_LABELS)
        for name, text in TOKEN_COUNTERS.items()
    }
    ttft = HistogramMetricFamily(
        "kvrelay_usage_time_to_first_token_seconds", "The TTFT of the requests that ended.", labels=_LABELS
    )
    for labels, (first, *others) in sorted(groups.items()):
        for status, count in sorted(sum((Counter(each.statuses) for each in others), Counter(first.statuses)).items()):
            requests.add_metric([*labels, str(status)], count)
        if not labels[1]:
            continue
        for name, family in tokens.items():
            family.add_metric(labels, sum(each.tokens.get(name, 0) for each in (first, *others)))
        histogram = sum((each.ttft for each in others), first.ttft)
        ttft.add_metric(labels, histogram.buckets, histogram.seconds)
    yield from (requests, *tokens.values(), ttft)
