import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.protocol.desired_state import AdapterReport
from kvrelay.protocol.messages import AttemptTiming, NodeReport, Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.stats import Counters, PageCounts, QueueLengths
from kvrelay.router.observability.latency import LatencyHistogram
from tests.support.cluster import events, eventually, generate_body
from tests.support.fakes import record
from tests.support.router_harness import BODIES, WORD, scrape

TIMING = AttemptTiming(queue=0.25, prefill_queue=0.5, prefill=1, transfer=2, handed_off=False)


def statuses(router):
    router.settle()
    counts = scrape(router).items()
    return {int(name[-4:-1]): count for name, count in counts if name.startswith("num_requests_total") and count}


def test_tokens_and_stages_are_counted(router):
    router.node.mode = "hold"
    with router.sent("/generate", generate_body([5] * 8, 4)) as connection:
        [room] = router.node.rooms(1)
        router.node.tell(
            SequenceUpdates([SequenceUpdate(room, [WORD], 2, None, TIMING)]),
            SequenceUpdates([SequenceUpdate(room, [WORD] * 2, 2, None)]),
        )
        live = eventually(lambda: (now := scrape(router))["inter_token_latency_seconds_count"] == 2 and now)
        assert (live["requests_in_flight"], live["time_to_first_token_seconds_count"]) == (1, 1)
        router.node.tell(SequenceUpdates([SequenceUpdate(room, [WORD], 2, "length")]))
        connection.getresponse().read()
    expected = {
        "num_requests_total{200}": 1,
        "requests_in_flight": 0,
        "prompt_tokens_total": 8,
        "generation_tokens_total": 4,
        "cached_tokens_total": 2,
        "cache_hit_rate": 0.25,
        "inter_token_latency_seconds_count": 3,
        "e2e_request_latency_seconds_count": 1,
        "per_stage_req_latency_seconds_sum{queue}": 0.25,
        "per_stage_req_latency_seconds_sum{prefill_queue}": 0.5,
        "per_stage_req_latency_seconds_bucket{0.7,prefill}": 0,
        "per_stage_req_latency_seconds_bucket{1.0,prefill}": 1,
        "per_stage_req_latency_seconds_count{transfer}": 0,
        "per_stage_req_latency_seconds_count{decode}": 1,
    }
    assert scrape(router).items() >= expected.items()


def test_generation_requests_count_under_their_status(start_router):
    router = start_router(api_key="key")
    assert router.call("/generate", {"text": "a"})[0] == 401
    assert statuses(router) == {401: 1}
    router.headers = {"Authorization": "Bearer key"}
    for path, body in BODIES.items():
        assert [router.call(path, body)[0], router.call(path, {})[0]] == [200, 400]
    assert [router.status(path) for path in ("/v1/models", "/health", "/nowhere")] == [200, 200, 404]
    router.node.mode = "full"
    router.call("/generate", {"text": "a"})
    assert statuses(router) == {200: 3, 400: 3, 401: 1, 429: 1}
    assert scrape(router)["e2e_request_latency_seconds_count"] == 3


def test_a_stream_counts_under_the_error_that_ends_it(router):
    router.node.mode = "hold"
    with router.sent("/generate", {"text": "a", "stream": True}) as connection:
        router.node.tell(SequenceUpdates([SequenceUpdate(router.node.rooms(1)[0], [WORD], 0, None)]))
        reply = connection.getresponse()
        for attempt in range(1, 5):
            router.node.tell(Refused(router.node.rooms(attempt)[-1], "it broke", 502))
        assert (reply.status, events(reply.read())[-1]["code"]) == (200, 503)
    assert statuses(router) == {503: 1}
    assert scrape(router).items() >= {"retries_total": 3, "moves_total": 3, "local_retries_total": 3}.items()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_counts_as_aborted(router, stream):
    router.node.mode = "hold"
    with router.sent("/generate", {"text": "a", "stream": stream}):
        router.node.tell(SequenceUpdates([SequenceUpdate(router.node.rooms(1)[0], [WORD], 0, None)]))
    assert statuses(router) == {499: 1}
    assert scrape(router)["num_aborted_requests_total"] == 1


def test_the_nodes_series_follow_unless_they_are_declined(router):
    assert scrape(router).items() >= {"pages{d,decode,free}": 1, "nodes{decode,ready}": 1}.items()
    assert not [name for name in scrape(router, "?nodes=0") if name.startswith("pages")]


def test_a_node_that_is_there_twice_is_shown_once_and_a_lost_one_is_only_counted(router):
    registry = router.dispatcher.registry
    registry.nodes["again"] = type(registry.nodes["d"])(msgspec.structs.replace(record("again", "decode"), id="d"))
    assert scrape(router)["nodes{decode,starting}"] == 1
    registry.nodes["again"].report = registry.nodes["d"].report
    assert scrape(router)["nodes{decode,ready}"] == 2
    del registry.nodes["again"]
    registry.nodes["d"].lost = True
    assert (scrape(router)["nodes{decode,lost}"], "pages{d,decode,free}" in scrape(router)) == (1, False)


def test_what_is_sorted_later_falls_into_the_same_buckets():
    at_once, later = LatencyHistogram(), LatencyHistogram()
    for seconds in (0, 0.5, 0.75, 1, 1, 4096):
        at_once.add(seconds)
        later.pending.append(seconds)
    assert later.snapshot() == later.snapshot() == at_once.snapshot()


@pytest.mark.parametrize("path", ["/metrics", "/metrics/gateway"])
def test_an_endpoint_picker_finds_one_series_of_each_gauge_for_all_models(router, chat_model, path):
    for node, sequences, held in ((router.node, 7, 30), (router.add_model("other", chat_model), 5, 10)):
        node.send = lambda *_: None  # it would answer probes with a report of its own
        pages, queues = PageCounts(100, 90 - held, 5, held, 5), QueueLengths(running=2)
        node.tell(NodeReport(False, sequences, 0, pages, Counters(), queues=queues, adapters=AdapterReport(slots=4)))
    eventually(lambda: scrape(router)["vllm:num_requests_running"] == 4)
    with router.open(path) as reply:
        families = [each for each in text_string_to_metric_families(reply.read().decode()) if "vllm:" in each.name]
    assert {(each.type, len(each.samples)) for each in families} == {("gauge", 1)}
    page_size = record("d", "decode").fingerprint.page_size
    assert {each.name: each.samples[0].labels or each.samples[0].value for each in families} == {
        "vllm:num_requests_waiting": 8,
        "vllm:num_requests_running": 4,
        "vllm:kv_cache_usage_perc": 0.25,
        "vllm:cache_config_info": {"block_size": str(page_size), "num_gpu_blocks": "200"},
        "vllm:lora_requests_info": {"max_lora": "8", "running_lora_adapters": "", "waiting_lora_adapters": ""},
    }
