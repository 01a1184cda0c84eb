"""Exports a trace of each request to an OpenTelemetry collector.

The router also creates the nodes' spans, from the durations that they report. So nodes need no exporter, and clocks
need not agree.
"""

import threading
from functools import lru_cache
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Sampler
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay import __version__
from kvrelay.router.observability.request_log import RequestContext
from kvrelay.router.routing.routed_sequence import AttemptRecord

MAX_SEQUENCES = 8  # of a batch, that get spans: making them for a thousand would stall every stream
_EXIT_SECONDS = 2.0  # for the last spans to leave


class TraceExporter:
    def __init__(self, url: str) -> None:
        self._processor = BatchSpanProcessor(OTLPSpanExporter(url))
        self._resource = Resource.create({"service.version": __version__})
        self._router = self._new_tracer({"service.name": "kvrelay-router"}, None)  # sampled as the environment says
        self._node = lru_cache(1024)(self._new_node)

    def observe(self, context: RequestContext) -> None:
        # `tracestate` is left out: it is free text, and OpenTelemetry logs a malformed one.
        carrier = {"traceparent": context.headers.get("traceparent", "")}
        parent = TraceContextTextMapPropagator().extract(carrier, Context())
        name = f"{context.method} {context.route}"
        span = self._router.start_span(name, parent, SpanKind.SERVER, start_time=_nanoseconds(context, context.began))
        if not span.is_recording():
            return
        span.set_attributes(
            {
                "http.request.method": context.method,
                "http.route": context.route,
                "http.response.status_code": context.status,
                "gen_ai.usage.input_tokens": sum(len(c.prompt) for c in context.choices if not c.sample_index),
                "gen_ai.usage.output_tokens": sum(len(choice.tokens) for choice in context.choices),
                "kvrelay.request_id": context.id,
                "kvrelay.sequences": len(context.choices),
                **{f"kvrelay.{name}": value for name, value in context.owners.items()},
            }
        )
        if context.status >= 500:
            span.set_status(StatusCode.ERROR, context.redacted_error)
        for choice in context.choices[:MAX_SEQUENCES]:
            for number, attempt in enumerate(choice.timeline.attempts, 1):
                self._attempt(context, span, attempt, {"kvrelay.sequence": choice.index, "kvrelay.attempt": number})
        span.end(_nanoseconds(context, context.ended))

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that is away."""
        closing = threading.Thread(target=self._processor.shutdown, daemon=True)
        closing.start()
        closing.join(_EXIT_SECONDS)

    def _attempt(
        self, context: RequestContext, request: Span, attempt: AttemptRecord, attributes: dict[str, Any]
    ) -> None:
        ended = attempt.ended or context.ended

        def add(tracer: Tracer, name: str, parent: Span, start: float, end: float, failure: str | None = None) -> Span:
            start, end = (_nanoseconds(context, min(moment, ended)) for moment in (start, end))
            span = tracer.start_span(name, set_span_in_context(parent), attributes=attributes, start_time=start)
            if failure:
                span.set_status(StatusCode.ERROR, failure)
            span.end(end)
            return span

        attributes["kvrelay.room"] = str(attempt.room)
        decode, timing = self._node("decode", attempt.decode), attempt.timing
        attempt_span = add(decode, "attempt", request, attempt.started, ended, attempt.failure)
        if timing is None or attempt.first_token is None:
            if attempt.prefill:  # how far it got is not known
                add(self._node("prefill", attempt.prefill), "handoff", attempt_span, attempt.started, ended)
            return
        stages = {"prefill_queue": timing.prefill_queue, "prefill": timing.prefill, "transfer": timing.transfer}
        on_the_wire = max(0.0, attempt.first_token - attempt.started - timing.queue - sum(stages.values()))
        arrived = attempt.started + on_the_wire / 2
        add(decode, "queue", attempt_span, arrived, at := arrived + timing.queue)
        if attempt.prefill and timing.handed_off:
            prefill = self._node("prefill", attempt.prefill)
            handoff = add(prefill, "handoff", attempt_span, at, at + sum(stages.values()))
            for name, seconds in stages.items():
                add(prefill, name, handoff, at, at := at + seconds)
        else:
            add(decode, "prefill", attempt_span, at, at + timing.prefill)
        add(decode, "decode", attempt_span, attempt.first_token, ended)

    def _new_node(self, role: str, node: str) -> Tracer:
        return self._new_tracer({"service.name": f"kvrelay-{role}", "service.instance.id": node}, ALWAYS_ON)

    def _new_tracer(self, identity: dict[str, str], sampler: Sampler | None) -> Tracer:
        provider = TracerProvider(sampler, self._resource.merge(Resource(identity)), shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("kvrelay")


def _nanoseconds(context: RequestContext, moment: float) -> int:
    return round(context.unix_time * 1e9) + round((moment - context.began) * 1e9)
