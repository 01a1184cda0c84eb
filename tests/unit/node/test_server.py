"""A node's stats log, and the server thread's part in a crash."""

import asyncio
import logging
import subprocess
import sys
from contextlib import suppress

from kvrelay.node import server as module
from kvrelay.node.server import format_stats, log_stats
from kvrelay.protocol.messages import NodeReport
from kvrelay.protocol.stats import Counters, PageCounts, QueueLengths

IDLE = PageCounts(100, 100, 0, 0, 0)


CRASH_WHILE_LOADING = """
import http.client, socket
from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.node.server import NodeServer

listener = socket.create_server(("127.0.0.1", 0))
NodeServer(listener, BootstrapClient(f"127.0.0.1:{listener.getsockname()[1]}"))
probe = http.client.HTTPConnection(*listener.getsockname())
probe.request("GET", "/health")
raise RuntimeError(f"out of memory, with health {probe.getresponse().status}")
"""


def report(sequences=0, **counters):
    return NodeReport(False, sequences, 0, IDLE, Counters(**counters))


def test_the_stats_line_has_current_queue_depths_and_the_growth_of_counters():
    before = Counters(*[1000] * len(Counters.__struct_fields__))
    grown = {"prompt_tokens_computed": 25_000, "kv_bytes_received": 15_000_000, "tokens_generated": 420}
    grown |= {"cache_query_tokens": 400, "cache_hit_tokens": 100, "failed_handoffs": 3, "fallbacks": 2}
    after = Counters(**{name: 1000 + grown.get(name, 0) for name in Counters.__struct_fields__})
    now = NodeReport(False, 15, 0, PageCounts(100, 40, 20, 35, 5), after, queues=QueueLengths(1, 2, 8, 4))
    shared = (
        "running 8, queued 3, in transfer 4; KV 40% used, 5 pages in quarantine; cache hits 25%; "
        "prefill 2,500 tokens/s; transfer 1.5 MB/s"
    )
    lines = [format_stats(role, NodeReport(False, 0, 0, IDLE, before), now, 10) for role in ("prefill", "decode")]
    assert lines == [shared, f"{shared}; decode 42 tokens/s; 3 failed hand-offs, 2 fallbacks; 0 retractions"]


def test_a_node_is_silent_until_it_works_and_says_once_that_it_is_idle(monkeypatch, caplog):
    monkeypatch.setattr(module, "STATS_SECONDS", 0.001)
    reports = [report()] * 3 + [report(sequences=1)] * 2 + [report(tokens_generated=5)] * 4
    with caplog.at_level(logging.INFO), suppress(IndexError):
        asyncio.run(log_stats("decode", lambda: reports.pop(0)))
    assert [line.split("; ")[5] for line in caplog.messages] == [f"decode {n} tokens/s" for n in (0, 0, "5,000", 0)]


def test_a_node_that_crashes_before_it_has_registered_exits():
    result = subprocess.run([sys.executable, "-c", CRASH_WHILE_LOADING], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "RuntimeError: out of memory, with health 200")
