import json

import numpy as np
import pytest

from kvrelay.bench.datasets import TraceRequest, read_sharegpt, read_trace
from kvrelay.bench.settings import LoadSettings
from kvrelay.bench.sweep import sweep_points
from kvrelay.protocol.errors import StartupError

RECORDS = [
    {"timestamp": 3500, "input_length": 600, "output_length": 0, "hash_ids": [0, 1]},
    {"timestamp": 1500, "input_length": 20, "output_length": 5},
]
LINES = [json.dumps(record) for record in RECORDS]


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "data").write_bytes(text.encode(encoding))
        return tmp_path / "data"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n",
        json.dumps(RECORDS),
        json.dumps([{"hash_ids": None} | record for record in RECORDS]),
        json.dumps(RECORDS, indent=2),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(file, text):
    assert read_trace(file(text)) == [TraceRequest(20, 5), TraceRequest(600, 1, at=2, blocks=(0, 1))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LINES[0]}\r\n\r\n{LINES[1][:-1]}\r\n{LINES[0]}", "data, line 3: Expecting"),
        (f'[\n{LINES[0]},\n{{"timestamp": 1}}]', "data, line 3: .*`input_length`"),
        (LINES[1].replace("20", "-20"), "data, line 1: .*input_length"),
        (LINES[1].replace("20", "1700000000000"), "data, line 1: .*input_length"),
        (LINES[1].replace("1500", "NaN"), "data, line 1: .*timestamp"),
        ("timestamp,input_length\n1,2", "data, line 1"),
        ("[]\n", "data has no requests"),
    ],
)
def test_a_bad_record_is_named_by_its_line(file, text, message):
    with pytest.raises(StartupError, match=message):
        read_trace(file(text))


@pytest.mark.parametrize(("tokens", "warnings"), [(513, 0), (512, 1), (32, 1)])
def test_ids_that_cannot_each_stand_for_512_tokens_get_a_warning(file, caplog, tokens, warnings):
    read_trace(file(json.dumps(RECORDS[0] | {"input_length": tokens})))
    assert caplog.text.count("more hash_ids than") == warnings


def test_a_file_that_is_not_utf_8_is_named(file):
    with pytest.raises(StartupError, match=r"cannot read .*data: 'utf-8'"):
        read_trace(file(LINES[0], "utf-16"))


def chats(*conversations):
    return json.dumps([{"conversations": [{"from": who, "value": text} for who, text in c]} for c in conversations])


def test_sharegpt_gives_each_first_answered_question(file):
    late = [("gpt", "Hello"), ("human", "Hm"), ("Human", "Why is it?"), ("gpt", "Because."), ("human", "So?")]
    assert read_sharegpt(file(chats([], [("human", "Anyone?")], late))) == [TraceRequest(3, 2, text="Why is it?")]


def test_each_point_asks_other_sharegpt_questions(file):
    path = file(chats(*([("human", str(n)), ("gpt", "Yes")] for n in range(6))))
    sweep = sweep_points(LoadSettings(sharegpt=path, concurrency="1,2", requests=3))
    assert sorted(request.text for point in sweep for request in point.requests) == list("012345")


def test_a_trace_is_sped_up_or_cut_or_retimed(file):
    def times(**flags):
        return [
            [r.at for r in point.requests]
            for point in sweep_points(LoadSettings(trace=file("\n".join(LINES)), **flags))
        ]

    assert times(speedup="1,4") == [[0, 2], [0, 0.5]]
    assert times(requests=1) == [[0]]
    assert times(rate="100")[0][1] < 0.02


def test_arrivals_are_poisson_and_lengths_cover_their_range():
    [point] = sweep_points(LoadSettings(rate="50", requests=5000, prompt_tokens="3-5"))
    gaps = np.diff([request.at for request in point.requests])
    assert (gaps.mean(), gaps.std()) == pytest.approx((1 / 50, 1 / 50), rel=0.05)
    assert {request.prompt_tokens for request in point.requests} == {3, 4, 5}


def test_whole_numbers_may_have_a_point_or_quotes(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text('{"timestamp": "5", "input_length": 700.0, "output_length": "9"}')
    [request] = read_trace(path)
    assert (request.prompt_tokens, request.output_tokens) == (700, 9)
