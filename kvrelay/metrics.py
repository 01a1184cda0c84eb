"""Prometheus metrics. A node's come from its `NodeReport`, so that the node and every router export the same values."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import get_args

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from kvrelay.protocol.directory import AssignedRole, NodeRecord, RoleName
from kvrelay.protocol.messages import NodeReport
from kvrelay.protocol.stats import TRANSFER_BOUNDS

_NodeReport = tuple[NodeRecord, NodeReport]
_Series = tuple[str, RoleName | None, Callable[[NodeReport], float], str]  # name, role (None: both), getter, help

_GAUGES: list[_Series] = [
    ("num_running_reqs", None, lambda r: r.queues.running, "Sequences that are being computed."),
    ("num_queue_reqs", None, lambda r: r.queues.prefill, "Sequences that wait for this node to compute their prompt."),
    ("num_decode_prealloc_queue_reqs", "decode", lambda r: r.queues.arrival, "Sequences that wait for pages."),
    ("num_decode_transfer_queue_reqs", "decode", lambda r: r.queues.transfer, "Sequences that wait for their KV."),
    ("num_grammar_queue_reqs", "decode", lambda r: r.queues.grammar, "Sequences whose grammar is being compiled."),
    ("num_prefill_bootstrap_queue_reqs", "prefill", lambda r: r.queues.arrival, "Jobs of unknown decode nodes."),
    ("num_prefill_inflight_queue_reqs", "prefill", lambda r: r.queues.transfer, "Jobs with only writes left."),
    ("queued_tokens", None, lambda r: r.queued_tokens, "Prompt tokens whose KV is not here yet."),
    ("token_usage", None, lambda r: r.pages.usage, "The share of the pool that is held or in quarantine."),
    ("gen_throughput", "decode", lambda r: r.tokens_per_second, "Tokens generated in the last second."),
    ("spec_accept_length", "decode", lambda r: r.counters.spec_stats.accept_length, "Tokens per speculative step."),
    ("spec_accept_rate", "decode", lambda r: r.counters.spec_stats.accept_rate, "Share of draft tokens accepted."),
    ("tail_usage", None, lambda r: r.tail_pages.usage if r.tail_pages else 0, "token_usage for windows or states."),
    ("host_cache_tokens", None, lambda r: r.host_cache.total, "Tokens that the host cache has room for now."),
    ("host_cache_used_tokens", None, lambda r: r.host_cache.used, "Tokens that the host cache holds."),
    ("partners", None, lambda r: r.partners, "Nodes of the other role that this one pairs with."),
    ("spent", None, lambda r: r.needs_restart, "1 while it waits to restart, for pages stuck in quarantine."),
    ("writer_backoff", None, lambda r: r.only_peers is not None, "1 while it takes no new peer, as writes timed out."),
    ("draining", None, lambda r: r.draining, "1 once the node takes no new work."),
]
_COUNTERS: list[_Series] = [
    ("prefill_tokens", None, lambda r: r.counters.prompt_tokens_computed, "Prompt tokens computed."),
    ("cache_hit_tokens", None, lambda r: r.counters.cache_hit_tokens, "Prompt tokens found in this node's cache."),
    ("host_hit_tokens", None, lambda r: r.counters.host_hit_tokens, "Of those, the ones loaded from host memory."),
    ("storage_hit_tokens", None, lambda r: r.counters.storage_hit_tokens, "Tokens fetched from storage."),
    ("cache_query_tokens", None, lambda r: r.counters.cache_query_tokens, "Prompt tokens looked up in the cache."),
    ("decode_tokens", "decode", lambda r: r.counters.tokens_generated, "Tokens sent to routers."),
    ("spec_draft_tokens", "decode", lambda r: r.counters.spec_stats.made, "Draft tokens verified."),
    ("spec_accepted_tokens", "decode", lambda r: r.counters.spec_stats.accepted, "Draft tokens accepted."),
    ("retractions", "decode", lambda r: r.counters.retractions, "Sequences retracted (preempted) to free pages."),
    ("chunks_cut", "decode", lambda r: r.counters.chunks_cut, "Prompt chunks shortened to keep --target-itl."),
    ("role_changes", "decode", lambda r: r.assignment.number, "Roles that routers have assigned to this node."),
    ("fallbacks", "decode", lambda r: r.counters.fallbacks, "Prompts computed here, as their prefill node could not."),
    ("kv_sent_bytes", "prefill", lambda r: r.counters.kv_bytes_sent, "KV written, also for hand-offs that failed."),
    ("kv_transfer_bytes", "decode", lambda r: r.counters.kv_bytes_received, "KV of the hand-offs that succeeded."),
    ("num_transfer_failed_reqs", "decode", lambda r: r.counters.failed_handoffs, "Hand-offs that failed."),
    ("fetched_tokens", "prefill", lambda r: r.counters.fetched_tokens, "Prompt tokens fetched from decode nodes."),
    ("failed_fetches", "prefill", lambda r: r.counters.failed_fetches, "Offered prefixes that were computed again."),
    ("kv_fetched_bytes", "prefill", lambda r: r.counters.kv_bytes_fetched, "KV of the fetches that succeeded."),
    ("kv_sent_back_bytes", "decode", lambda r: r.counters.kv_bytes_sent_back, "KV written for prefill nodes' fetches."),
]


class CallbackCollector:
    """A Prometheus collector that calls a function at each scrape."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


def metrics_response(*collectors: CallbackCollector | CollectorRegistry) -> web.Response:
    return web.Response(body=b"".join(map(generate_latest, collectors)), headers={"Content-Type": CONTENT_TYPE_LATEST})


def node_metrics(reports: list[_NodeReport]) -> Iterator[Metric]:
    """A node with an automatic role has the counters of both roles, but only the gauges of a decode node."""
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, role, read, text in table:
            family = kind(f"kvrelay_{name}", text, labels=_label_names())
            for record, report in reports:
                if role in (None, record.role) or (record.prefills_for_peers and table is _COUNTERS):
                    family.add_metric(_labels(record), read(report))
            yield family

    pages = GaugeMetricFamily("kvrelay_pages", "The pool's pages by state.", labels=_label_names("state"))
    used = GaugeMetricFamily(
        "kvrelay_num_used_tokens", "Pool tokens that are held or quarantined.", labels=_label_names()
    )
    size = GaugeMetricFamily("kvrelay_max_total_num_tokens", "Tokens that the pool holds.", labels=_label_names())
    faults = GaugeMetricFamily("kvrelay_fault_injection", "1 if faults are on.", labels=_label_names("faults"))
    latency = HistogramMetricFamily(
        "kvrelay_kv_transfer_latency_ms", "What a hand-off took beyond its prefill node's work.", labels=_label_names()
    )
    assigned = GaugeMetricFamily(
        "kvrelay_assigned_role", "1 for the role that a node has now.", labels=_label_names("assigned")
    )
    for record, report in reports:
        current = report.assignment.role if record.prefills_for_peers else record.role
        for each in get_args(AssignedRole):
            assigned.add_metric(_labels(record, each), each == current)
        labels, page_size = _labels(record), record.fingerprint.page_size
        for state in ("free", "cached", "held", "quarantined"):
            pages.add_metric(_labels(record, state), getattr(report.pages, state))
        used.add_metric(labels, (report.pages.held + report.pages.quarantined) * page_size)
        size.add_metric(labels, report.pages.total * page_size)
        faults.add_metric(_labels(record, record.faults), bool(record.faults))
        if record.role == "decode":
            bounds = [*(f"{bound * 1000:.1f}" for bound in TRANSFER_BOUNDS), "+Inf"]
            buckets = list(zip(bounds, accumulate(report.transfers.counts), strict=True))
            latency.add_metric(labels, buckets, report.transfers.seconds * 1000)
    yield from (pages, used, size, faults, latency, assigned)


def _label_names(*more: str) -> list[str]:
    return ["node", "role", *more, "model"]


def _labels(record: NodeRecord, *more: str) -> list[str]:
    """A node's label values. That of an unnamed model has one fewer, so its series have no label `model`."""
    return [record.id, record.role, *more, *([record.model_name] if record.card else [])]
