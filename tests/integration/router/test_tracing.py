import socket
import subprocess
import sys
import threading
import time

import pytest

from kvrelay.protocol.errors import OperatorError
from kvrelay.protocol.messages import AttemptTiming, Refused, SequenceUpdate, SequenceUpdates
from kvrelay.router.observability import tracing
from kvrelay.router.observability.observers import RequestObservers
from kvrelay.settings import RouterSettings
from tests.support.cluster import eventually
from tests.support.collector import collector
from tests.support.router_harness import WORD

TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture
def traced(start_router):
    with collector() as receiver:
        router = start_router(otlp_endpoint=receiver.url)

        def spans():
            router.settle()
            router.observers.close()
            return receiver.spans

        router.spans = spans
        yield router


def test_a_request_is_traced_across_its_attempts_and_nodes(traced):
    router, began = traced, time.time_ns()
    router.node.mode, router.headers = "hold", {"Traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "mine"}
    with router.sent("/generate", {"text": "private"}) as connection:
        router.node.tell(Refused(router.node.rooms(1)[0], "it broke", 502))
        room = router.node.rooms(2)[1]
        [routed] = router.dispatcher._attempts
        routed.attempt_records[1].prefill = "p"
        seen = time.monotonic()
        eventually(lambda: time.monotonic() > seen + 0.015)  # The attempt must last as long as the node says.
        router.node.tell(
            SequenceUpdates(
                [SequenceUpdate(room, [WORD], 0, "stop", AttemptTiming(0.001, 0.002, 0.004, 0.008, handed_off=True))]
            )
        )
        connection.getresponse().read()
    spans = {span.id: span for span in router.spans()}
    [root] = [span for span in spans.values() if span.parent == PARENT]
    assert (root.name, root.service, root.attributes["kvrelay.request_id"]) == (
        "POST /generate",
        "kvrelay-router",
        "mine",
    )
    assert began - 10**6 < root.start < root.end < time.time_ns() + 10**6
    assert ({span.trace for span in spans.values()}, "private" in str(spans)) == ({TRACE}, False)
    others = [span for span in spans.values() if span is not root]
    assert sorted((spans[span.parent].name, span.name, span.service, span.node, span.error) for span in others) == [
        ("POST /generate", "attempt", "kvrelay-decode", "d", ""),
        ("POST /generate", "attempt", "kvrelay-decode", "d", "it broke"),
        ("attempt", "decode", "kvrelay-decode", "d", ""),
        ("attempt", "handoff", "kvrelay-prefill", "p", ""),
        ("attempt", "queue", "kvrelay-decode", "d", ""),
        *(("handoff", name, "kvrelay-prefill", "p", "") for name in ("prefill", "prefill_queue", "transfer")),
    ]
    assert all(spans[span.parent].start <= span.start <= span.end <= spans[span.parent].end + 1000 for span in others)
    lasted = {span.name: round((span.end - span.start) / 1e6) for span in others}
    assert lasted.items() >= {"queue": 1, "prefill_queue": 2, "prefill": 4, "transfer": 8, "handoff": 14}.items()


def test_no_span_and_no_warning_quotes_the_client(traced, caplog):
    traced.node.mode = "hold"
    traced.headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "private words"}
    with traced.sent("/generate", {"text": "a"}) as connection:
        traced.node.tell(Refused(traced.node.rooms(1)[0], "cannot parse (private", 400))
        assert connection.getresponse().status == 400
    traced.node.loop.call_soon_threadsafe(traced.dispatcher.registry.rankings.clear)
    status, reply = traced.call("/generate", {"text": "a", "lora_path": "private"})
    assert (status, "private" in reply["message"]) == (503, True)
    assert {span.error for span in traced.spans()} == {"", "the node found the request invalid", "Service Unavailable"}
    assert "private" not in caplog.text


@pytest.mark.parametrize(("header", "parents"), [(f"00-{TRACE}-{PARENT}-00", []), ("nonsense", [""])])
def test_an_unsampled_request_leaves_nothing_and_a_bad_header_starts_a_trace(traced, header, parents):
    traced.headers = {"traceparent": header}
    traced.post("/generate", {"text": ["a"] * 20})
    assert [span.parent for span in traced.spans() if span.name != "attempt"] == parents
    assert len(traced.spans()) == len(parents) * (1 + tracing.MAX_SEQUENCES)


def test_a_collector_that_never_answers_holds_up_nothing(start_router, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setattr(tracing, "_EXIT_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        router = start_router(otlp_endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}")
        router.post("/generate", {"text": "a"})
        with silent.accept()[0]:
            router.post("/generate", {"text": "a"})
            (closing := threading.Thread(target=router.observers.close)).start()
            eventually(lambda: not closing.is_alive(), seconds=20)
            caplog.set_level("CRITICAL", "opentelemetry")  # the exporter is about to find its connection broken


@pytest.mark.parametrize("endpoint", ["collector:4318", "grpc://collector", "http://", "http://[", "http://a:b"])
def test_an_endpoint_that_is_no_url_is_refused(endpoint):
    with pytest.raises(OperatorError, match="--otlp-endpoint must be"):
        RequestObservers(RouterSettings(otlp_endpoint=endpoint))


def test_the_extra_is_needed_only_for_traces():
    script = """
import sys
sys.modules["opentelemetry"] = sys.modules["torch"] = None
from kvrelay.router.observability.observers import RequestObservers, RouterSettings
RequestObservers(RouterSettings())
print("off is fine")
RequestObservers(RouterSettings(otlp_endpoint="http://127.0.0.1:1"))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ("off is fine" in result.stdout, "pip install 'kvrelay[otel]'" in result.stderr) == (True, True)
