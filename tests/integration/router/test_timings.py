import msgspec
import openai
import pytest

from kvrelay.protocol.messages import AttemptTiming, SequenceUpdate
from kvrelay.router.observability import latency
from kvrelay.router.observability.latency import LatencyHistogram
from kvrelay.router.routing.routed_sequence import AttemptRecord
from tests.support.router_harness import BODIES


def test_a_failed_attempt_and_a_move_count_as_lost(monkeypatch):
    first, second = AttemptTiming(1, 2, 3, 4, handed_off=True), AttemptTiming(5, 0, 5, 0, handed_off=False)
    attempt_records = [
        AttemptRecord(1, "d0", "p0", started=101, ended=108, failure="it broke"),
        AttemptRecord(2, "d0", "p1", 108, first, 119, ended=130, failure="it died"),
        AttemptRecord(3, "d1", None, 130, second, 141, ended=143),
    ]
    monkeypatch.setattr(latency, "monotonic", iter([119, 125, 141, 143, 144]).__next__)
    sequence = latency.SequenceTimeline(100, attempt_records, LatencyHistogram(), LatencyHistogram())
    for timing in (first, None, second, None):
        sequence.record(SequenceUpdate(1, [1], 0, None, timing))
    sequence.end()
    assert msgspec.structs.asdict(sequence.breakdown()) == {
        "queue": 1,
        "prefill_queue": 2,
        "prefill": 3,
        "transfer": 4,
        "decode": 6 + 2,
        "failed_attempts": 7 + 16,
        "router": 3,
        "total": 44,
        "attempts": 3,
        "prefill_node": "p1",
        "decode_node": "d1",
    }


def test_the_openai_client_passes_timings_and_the_id_on(router):
    http, body = openai.DefaultHttpxClient(trust_env=False), {"model": "default", **BODIES["/v1/chat/completions"]}
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", http_client=http) as client:
        whole = client.chat.completions.create(**body)
        *_, last = client.chat.completions.create(**body, stream=True)
        with client.chat.completions.stream(**body) as stream:
            assert list(stream)
        text = client.completions.create(model="default", prompt="a")
    assert [reply.choice_timings[0]["decode_node"] for reply in (whole, last, text)] == ["d"] * 3
    assert whole.id == f"chatcmpl-{whole._request_id}"


@pytest.mark.parametrize(("new_tokens", "attempts"), [(0, 0), (2, 1)])
def test_each_sequence_of_a_batch_has_its_timings(router, new_tokens, attempts):
    seen = router.stream("/generate", {"text": ["a", "b"], "sampling_params": {"max_new_tokens": new_tokens}})
    assert [event["meta_info"]["timings"]["attempts"] for event in seen] == [attempts] * 2
