"""The live page in a real browser, against a real cluster."""

import re

from tests.support.browser import browser
from tests.support.cluster import eventually
from tests.support.models import fresh_prompt


def test_a_prompt_from_the_page_crosses_the_cluster_and_moves_every_plot(split, tmp_path):
    with browser(tmp_path) as page:
        page.visit(f"{split.url}/dashboard")
        page.shows("#summary", "1 prefill · 1 decode · 0 in flight")
        page.click("#as-chat")
        page.type("#prompt", "0123456789" * 9)
        page.type("#max-tokens", "8")
        page.click("#send")
        page.shows("#usage", "90 tokens in, 0 cached")
        page.shows("#timings", "prefill-0 → decode-0")
        page.shows("#events div", "Prompt tokens 90")
        for figure in ("#timings", "#stages"):
            [stages] = page.texts(f"{figure} .legend")
            assert re.sub(r"[\d.]+ m?s ", "", stages) == "queue prefill queue prefill transfer decode"
        split.generate(fresh_prompt(20), 4)  # the page's own answer may have ended at its first token
        eventually(lambda: all(page.texts(".plot:not(:nth-child(4)) .scale")))  # the fourth has gauges
        assert page.texts("#notice, #problem") == ["", ""]
        asked = {each["request"]["url"] for each in page.heard("Network.requestWillBeSent")}
        assert {url for url in asked if not url.startswith(f"{split.url}/")} == set()
