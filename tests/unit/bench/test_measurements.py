"""From the arrival times of a stream's chunks to latencies and goodput, on a fake clock."""

import json

import pytest
import uvloop

from kvrelay.bench import interference, report, workloads
from kvrelay.bench.client import StreamRecorder, TargetServer
from kvrelay.bench.results import BenchResults, Measurement, RequestOutcome, goodput, percentiles_of, summarize
from kvrelay.bench.settings import SloTargets
from kvrelay.bench.workloads import CompletionTimer
from kvrelay.protocol.errors import StartupError
from tests.support.mock_server import MockServer


def event(text, finish=None, tokens=None):
    chunk = {"choices": [{"text": text, "finish_reason": finish}], "usage": tokens and {"completion_tokens": tokens}}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def played(*arrivals):
    stream = StreamRecorder(4)
    stream.sent = 10
    for now, data in arrivals:
        stream.feed(data, now) if data else stream.forget_gaps()
    stream.end(now)
    return stream


def test_a_chunk_arrives_with_its_last_byte_and_only_text_counts():
    stream = played(
        (20, b": ping\n\n" + event("") + event("a")[:9]),
        (30, event("a")[9:]),
        (40, event("bc")),
        (90, event("d")),
        (95, event("", "length", tokens=4)),
    )
    assert stream.gaps().tolist() == [10, 50]
    assert stream.outcome() == RequestOutcome(
        10, 85, 4, ttft_ms=20, tpot_ms=20, longest_gap_ms=50, output_tokens=4, chunks=3
    )


def test_counted_tokens_share_their_chunks_gap_and_early_gaps_can_be_forgotten():
    start = [(30, event("a", tokens=1)), (130, event("b", tokens=2))]
    end = (150, event("cd", "length", tokens=4))
    assert played(*start, end).gaps().tolist() == [100, 10, 10]
    steady = played(*start, (140, None), end).outcome()
    assert (steady.ttft_ms, steady.tpot_ms, steady.longest_gap_ms) == (20, 10, 10)


@pytest.mark.parametrize("tokens", [None, 1, 4])
def test_a_reply_of_one_chunk_has_no_tpot(tokens):
    outcome = played((30, event("", "length")), (31, event("", tokens=tokens))).outcome()
    assert (outcome.error, outcome.ttft_ms, outcome.tpot_ms) == (None, 20, None)


def test_goodput_counts_the_requests_that_meet_every_target():
    times = [(100, 10, 30), (101, 10, 30), (100, 11, 30), (100, 10, 31), (100, None, None)]
    outcomes = [RequestOutcome(0, 0, 0, None, *each) for each in times] + [RequestOutcome(0, 0, 0, "HTTP 429")]
    assert goodput(outcomes, 2, SloTargets(100, 10, 30)).requests_per_s == 1
    assert goodput(outcomes, 2, SloTargets(100, 10)).share == 0.5


def test_percentiles():
    expected = {"mean": 500, "p50": 500, "p90": 900, "p99": 990, "p99.9": 999, "max": 1000}
    assert percentiles_of([None, *range(1001)]) == pytest.approx(expected)


def test_limits_failures_and_a_late_client_are_shown(tmp_path, capsys):
    failed = RequestOutcome(0, 5, 1, "HTTP 503: [down]")
    load = summarize("decoders", [failed], 1, SloTargets(), client_lag_ms=[80], client_cpu=0.5)
    figure = Measurement("single", "ms a step", {"kvrelay": [4, 5, 7], "transformers": [9]}, limit=4)
    report.show_results({"": BenchResults(SloTargets(), figures=[figure], loads=[load])}, tmp_path / "plot.svg")
    printed = " ".join(capsys.readouterr().out.split())
    assert "single ms a step 5.00 (4.00 to 7.00) 9.00 (9.00 to 9.00) 4.00 80%" in printed
    assert "decoders: 1 failed: HTTP 503: [down] decoders: the client may be the bottleneck: 80 ms late" in printed
    assert all(word in (tmp_path / "plot.svg").read_text() for word in ("single", "limit", "decoders"))


def test_measurements_of_one_name_have_a_panel_for_each_unit(tmp_path):
    figures = [Measurement("--workers 1", unit, {"kvrelay": [1]}) for unit in ("tokens/s", "cores busy")]
    report.show_results({"": BenchResults(SloTargets(), figures=figures)}, tmp_path / "plot.svg")
    assert all(figure.unit in (tmp_path / "plot.svg").read_text() for figure in figures)


def test_long_prompts_stop_when_a_decoder_has_ended():
    with MockServer(faults={0: "full"}).running() as mock:
        run = interference.measure_interference(
            TargetServer(f"{mock.url}/v1"), {}, interference.at_intervals, [(90, 2), (5, 9), (5, 9)], 1, SloTargets()
        )
        decoders, long = uvloop.run(run)
    assert (len(decoders.outcomes), sum(decoders.failures.values()), long.outcomes) == (2, 1, [])


@pytest.mark.parametrize(("faults", "cause"), [({}, "2 of the streams ended before"), ({3: "full"}, "HTTP 429")])
def test_a_backlog_counts_only_if_all_of_it_was_prefilled_beside_the_streams(faults, cause):
    with MockServer(faults=faults).running() as mock, pytest.raises(StartupError, match=cause):
        server, lengths = TargetServer(f"{mock.url}/v1"), [(90, 1), (5, 9), (5, 9)]
        uvloop.run(interference.measure_interference(server, {}, interference.without_pause, lengths, 1, SloTargets()))


def test_a_backlog_s_rate_is_from_its_first_request_to_its_last_reply():
    starts = [run + 400 * number for run in (0, 9000) for number in range(interference.BACKLOG_PROMPTS)]
    outcomes = [RequestOutcome(start, 1000 if start < 9000 else 2000, 1) for start in starts]
    assert interference.backlog_rates(summarize("long prompts", outcomes, 13, SloTargets()), 100) == [200, 150]


@pytest.mark.parametrize(("fault", "cause"), [("full", "HTTP 429: request 0 found"), ("hang up", "no whole answer")])
def test_a_named_workload_s_failed_request_is_told_in_one_line(fault, cause):
    [single] = workloads.find_workloads("single")
    with MockServer(faults={0: fault}).running() as mock, pytest.raises(StartupError, match=cause):
        CompletionTimer(TargetServer(f"{mock.url}/v1"), {})(single, [(4, 2)])
