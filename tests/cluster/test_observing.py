"""What real nodes tell of a request reaches its reply and the router's metrics."""

import pytest

from tests.router.api.door import scrape
from tests.support.models import fresh_prompt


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
