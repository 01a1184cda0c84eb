import msgspec
import pytest

from kvrelay.protocol.messages import Refused, Timing, Update, Updates
from kvrelay.router.observe.tally import Tally
from tests.router.api.door import BODIES, WORD, scrape
from tests.support.cluster import events, eventually, generate_body
from tests.support.fakes import record

TIMING = Timing(queue=0.25, prefill_queue=0.5, prefill=1, transfer=2, handed_off=False)


def statuses(door):
    door.settle()
    counts = scrape(door).items()
    return {int(name[-4:-1]): count for name, count in counts if name.startswith("num_requests_total") and count}


def test_tokens_and_stages_are_counted(door):
    door.node.mode = "hold"
    with door.sent("/generate", generate_body([5] * 8, 4)) as connection:
        [room] = door.node.rooms(1)
        door.node.tell(Updates([Update(room, [WORD], 2, None, TIMING)]), Updates([Update(room, [WORD] * 2, 2, None)]))
        live = eventually(lambda: (now := scrape(door))["inter_token_latency_seconds_count"] == 2 and now)
        assert (live["requests_in_flight"], live["time_to_first_token_seconds_count"]) == (1, 1)
        door.node.tell(Updates([Update(room, [WORD], 2, "length")]))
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
    assert scrape(door).items() >= expected.items()


def test_generation_requests_count_under_their_status(open_door):
    door = open_door(api_key="key")
    assert door.call("/generate", {"text": "a"})[0] == 401
    assert statuses(door) == {401: 1}
    door.headers = {"Authorization": "Bearer key"}
    for path, body in BODIES.items():
        assert [door.call(path, body)[0], door.call(path, {})[0]] == [200, 400]
    assert [door.status(path) for path in ("/v1/models", "/health", "/nowhere")] == [200, 200, 404]
    door.node.mode = "full"
    door.call("/generate", {"text": "a"})
    assert statuses(door) == {200: 3, 400: 3, 401: 1, 429: 1}
    assert scrape(door)["e2e_request_latency_seconds_count"] == 3


def test_a_stream_counts_under_the_error_that_ends_it(door):
    door.node.mode = "hold"
    with door.sent("/generate", {"text": "a", "stream": True}) as connection:
        door.node.tell(Updates([Update(door.node.rooms(1)[0], [WORD], 0, None)]))
        reply = connection.getresponse()
        for attempt in range(1, 5):
            door.node.tell(Refused(door.node.rooms(attempt)[-1], "it broke", 502))
        assert (reply.status, events(reply.read())[-1]["code"]) == (200, 503)
    assert statuses(door) == {503: 1}
    assert scrape(door).items() >= {"retries_total": 3, "moves_total": 3, "local_retries_total": 3}.items()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_counts_as_aborted(door, stream):
    door.node.mode = "hold"
    with door.sent("/generate", {"text": "a", "stream": stream}):
        door.node.tell(Updates([Update(door.node.rooms(1)[0], [WORD], 0, None)]))
    assert statuses(door) == {499: 1}
    assert scrape(door)["num_aborted_requests_total"] == 1


def test_the_nodes_series_follow_unless_they_are_declined(door):
    assert scrape(door).items() >= {"pages{d,decode,free}": 1, "nodes{decode,ready}": 1}.items()
    assert not [name for name in scrape(door, "?nodes=0") if name.startswith("pages")]


def test_a_node_that_is_there_twice_is_shown_once_and_a_lost_one_is_only_counted(door):
    roster = door.dispatcher.roster
    roster.nodes["again"] = type(roster.nodes["d"])(msgspec.structs.replace(record("again", "decode"), id="d"))
    assert scrape(door)["nodes{decode,starting}"] == 1
    roster.nodes["again"].report = roster.nodes["d"].report
    assert scrape(door)["nodes{decode,ready}"] == 2
    del roster.nodes["again"]
    roster.nodes["d"].lost = True
    assert (scrape(door)["nodes{decode,lost}"], "pages{d,decode,free}" in scrape(door)) == (1, False)


def test_what_is_sorted_later_falls_into_the_same_buckets():
    at_once, later = Tally(), Tally()
    for seconds in (0, 0.5, 0.75, 1, 1, 4096):
        at_once.add(seconds)
        later.unsorted.append(seconds)
    assert later.read() == later.read() == at_once.read()
