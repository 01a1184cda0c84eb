"""The line that a node logs now and then, for whoever has no Prometheus at hand."""

import asyncio
import logging
from collections.abc import Callable

from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.messages import Report

log = logging.getLogger(__name__)

GLANCE_SECONDS = 10


async def log_glances(role: RoleName, report: Callable[[], Report]) -> None:
    """Logs a line of statistics periodically, for operators without Prometheus. An idle node logs it only once."""
    before, logged = report(), None
    while True:
        await asyncio.sleep(GLANCE_SECONDS)
        now = report()
        line = glance(role, before, now, GLANCE_SECONDS)
        if now.sequences or now.counters != before.counters or logged not in (None, line):
            log.info("%s", logged := line)
        before = now


def glance(role: RoleName, before: Report, now: Report, seconds: float) -> str:
    """Queue depths and KV usage as of `now`, and throughput since `before`."""

    def delta(counter: str) -> int:
        return int(getattr(now.counters, counter) - getattr(before.counters, counter))

    queues, transferred = now.queues, delta("kv_bytes_sent") + delta("kv_bytes_received")
    parts = [
        f"running {queues.running}, queued {queues.arrival + queues.prefill}, in transfer {queues.transfer}",
        f"KV {now.pages.usage:.0%} used, {now.pages.quarantined} pages in quarantine",
        f"cache hits {delta('cache_hit_tokens') / max(1, delta('cache_query_tokens')):.0%}",
        f"prefill {delta('prompt_tokens_computed') / seconds:,.0f} tokens/s",
        f"transfer {transferred / seconds / 1e6:,.1f} MB/s",
    ]
    if role == "decode":
        parts.append(f"decode {delta('tokens_generated') / seconds:,.0f} tokens/s")
        parts.append(f"{delta('failed_handoffs')} failed hand-offs, {delta('fallbacks')} fallbacks")
        parts.append(f"{delta('retractions')} retractions")
    return "; ".join(parts)
