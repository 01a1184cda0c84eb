"""What real nodes tell of a request reaches its reply and the router's metrics."""

import pytest

from tests.support.models import fresh_prompt
from tests.support.router_harness import scrape


def test_a_reply_tells_where_its_time_went(split):
    before = scrape(split)
    timings = split.generate(fresh_prompt(100), 8)["meta_info"]["timings"]
    who = [timings.pop(name) for name in ("attempts", "prefill_node", "decode_node", "failed_attempts")]
    assert who == [1, "prefill-0", "decode-0", 0]
    assert min(timings[name] for name in ("prefill", "decode", "router")) > 0
    assert timings.pop("total") == pytest.approx(sum(timings.values()), abs=1e-5)
    after = scrape(split)
    for name, rise in {"generation_tokens_total": 8, "prefill_tokens_total{prefill-0,prefill}": 100}.items():
        assert after[name] - before[name] == rise


def test_no_part_logs_what_a_refused_request_held(split):
    for params in [
        {"regex": "(hushword"},
        {"regex": "(?<=hushword)a"},
        {"json_schema": '{"type": "string", "format": "hushword", "pattern": "(hushword"}'},
        {"ebnf": 'root ::= hushword "a"'},
        {"stop_regex": "(hushword"},
        {"custom_logit_processor": "hushword"},
        {"custom_logit_processor": "disallowed_tokens", "custom_params": {"token_ids": ["hushword"]}},
    ]:
        assert split.call("/generate", {"text": "hushword", "sampling_params": params})[0] == 400, params
    assert "the node found the request invalid" in split.up.output()
    assert "hushword" not in split.up.output()
