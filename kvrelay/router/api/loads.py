"""`/get_load` and `/v1/loads`. Each decode node stands where SGLang has a data-parallel rank."""

from datetime import UTC, datetime

from aiohttp import web
from msgspec import Struct

from kvrelay import __version__
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Report
from kvrelay.router.api.replies import json_reply
from kvrelay.router.requests.service import Service


class Load(Struct, frozen=True):
    """One decode node's load, in the fields that SGLang has for a data-parallel rank."""

    dp_rank: int
    node: str
    num_reqs: int
    num_running_reqs: int
    num_waiting_reqs: int  # for pages, for their prefill, or for its transfer
    num_used_tokens: int
    num_total_tokens: int  # and those still to be computed
    num_tokens: int  # the older name for that
    max_total_num_tokens: int
    token_usage: float
    gen_throughput: float
    cache_hit_rate: float
    spec_accept_length: float


def routes(service: Service) -> list[web.RouteDef]:
    async def bare(_request: web.Request) -> web.Response:
        return json_reply(loads_of(service))

    async def stamped(request: web.Request) -> web.Response:
        if request.query.get("format", "json") != "json":
            raise RequestError("`format` can only be json; Prometheus text is at /metrics")
        loads = loads_of(service)
        if (rank := request.query.get("dp_rank")) and not (loads := [e for e in loads if str(e.dp_rank) == rank]):
            raise RequestError(f"`dp_rank` {rank[:200]!r} is not the number of a decode node")
        return json_reply({"timestamp": datetime.now(UTC), "version": __version__, "loads": loads})

    return [web.get("/get_load", bare), web.get("/v1/loads", stamped)]


def loads_of(service: Service) -> list[Load]:
    """Returns the load of each ready decode node, as of its last report."""
    nodes = sorted(service.dispatcher.roster.rankings.get(service.tokenizer.digest, ()), key=lambda n: n.record.id)
    return [_load(rank, node.record, node.report) for rank, node in enumerate(nodes) if node.report]


def _load(rank: int, record: NodeRecord, report: Report) -> Load:
    pages, page_size, counters = report.pages, record.fingerprint.page_size, report.counters
    used = (pages.held + pages.quarantined) * page_size
    return Load(
        dp_rank=rank,
        node=record.id,
        num_reqs=report.sequences,
        num_running_reqs=report.queues.running,
        num_waiting_reqs=report.sequences - report.queues.running,
        num_used_tokens=used,
        num_total_tokens=used + report.queued_tokens,
        num_tokens=used + report.queued_tokens,
        max_total_num_tokens=pages.total * page_size,
        token_usage=pages.usage,
        gen_throughput=report.tokens_per_second,
        cache_hit_rate=counters.cache_hit_tokens / max(1, counters.cache_query_tokens),
        spec_accept_length=counters.guesses.accept_length,
    )
