"""The line that a node logs now and then, for whoever has no Prometheus at hand."""

import asyncio
import logging
from collections.abc import Callable

from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.messages import Report

log = logging.getLogger(__name__)

GLANCE_SECONDS = 10


async def log_glances(role: RoleName, report: Callable[[], Report]) -> None:
    """An idle node says so once."""
    before, said = report(), None
    while True:
        await asyncio.sleep(GLANCE_SECONDS)
        now = report()
        line = glance(role, before, now, GLANCE_SECONDS)
        if now.sequences or now.counters != before.counters or said not in (None, line):
            log.info("%s", said := line)
        before = now


def glance(role: RoleName, before: Report, now: Report, seconds: float) -> str:
    def grown(counter: str) -> int:
        return int(getattr(now.counters, counter) - getattr(before.counters, counter))

    queues, moved = now.queues, grown("kv_bytes_sent") + grown("kv_bytes_received")
    parts = [
        f"running {queues.running}, queued {queues.arrival + queues.prefill}, in transfer {queues.transfer}",
        f"KV {now.pages.usage:.0%} used, {now.pages.quarantined} pages in quarantine",
        f"cache hits {grown('cache_hit_tokens') / max(1, grown('cache_query_tokens')):.0%}",
        f"prefill {grown('prompt_tokens_computed') / seconds:,.0f} tokens/s",
        f"transfer {moved / seconds / 1e6:,.1f} MB/s",
    ]
    if role == "decode":
        parts.append(f"decode {grown('tokens_generated') / seconds:,.0f} tokens/s")
        parts.append(f"{grown('failed_handoffs')} failed hand-offs, {grown('fallbacks')} fallbacks")
        parts.append(f"{grown('retractions')} retractions")
    return "; ".join(parts)
