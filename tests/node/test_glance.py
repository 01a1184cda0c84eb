import asyncio
import logging
from contextlib import suppress

from kvrelay.node import glance as module
from kvrelay.node.glance import glance, log_glances
from kvrelay.protocol.figures import Counters, PageCounts, Queues
from kvrelay.protocol.messages import Report

IDLE = PageCounts(100, 100, 0, 0, 0)


def report(sequences=0, **counters):
    return Report(False, sequences, 0, IDLE, Counters(**counters))


def test_the_stats_line_has_current_queue_depths_and_the_growth_of_counters():
    before = Counters(*[1000] * len(Counters.__struct_fields__))
    grown = {"prompt_tokens_computed": 25_000, "kv_bytes_received": 15_000_000, "tokens_generated": 420}
    grown |= {"cache_query_tokens": 400, "cache_hit_tokens": 100, "failed_handoffs": 3, "fallbacks": 2}
    after = Counters(**{name: 1000 + grown.get(name, 0) for name in Counters.__struct_fields__})
    now = Report(False, 15, 0, PageCounts(100, 40, 20, 35, 5), after, queues=Queues(1, 2, 8, 4))
    shared = (
        "running 8, queued 3, in transfer 4; KV 40% used, 5 pages in quarantine; cache hits 25%; "
        "prefill 2,500 tokens/s; transfer 1.5 MB/s"
    )
    lines = [glance(role, Report(False, 0, 0, IDLE, before), now, 10) for role in ("prefill", "decode")]
    assert lines == [shared, f"{shared}; decode 42 tokens/s; 3 failed hand-offs, 2 fallbacks; 0 retractions"]


def test_a_node_is_silent_until_it_works_and_says_once_that_it_is_idle(monkeypatch, caplog):
    monkeypatch.setattr(module, "GLANCE_SECONDS", 0.001)
    reports = [report()] * 3 + [report(sequences=1)] * 2 + [report(tokens_generated=5)] * 4
    with caplog.at_level(logging.INFO), suppress(IndexError):
        asyncio.run(log_glances("decode", lambda: reports.pop(0)))
    assert [line.split("; ")[5] for line in caplog.messages] == [f"decode {n} tokens/s" for n in (0, 0, "5,000", 0)]
