"""The live page in a real browser, against a real cluster."""

import re
from contextlib import ExitStack

import pytest

from tests.support.browser import browser
from tests.support.cluster import Client, Component, eventually, free_port, frozen, run_command
from tests.support.models import fresh_prompt
from tests.support.router_harness import scrape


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
        assert page.texts("#status, #problem") == ["Ready to serve", ""]
        asked = {each["request"]["url"] for each in page.heard("Network.requestWillBeSent")}
        assert {url for url in asked if not url.startswith(f"{split.url}/")} == set()


@pytest.mark.long
def test_the_page_follows_real_nodes_from_their_start_to_their_end(tiny, tmp_path):
    router, bootstrap_port = Client(free_port()), free_port()
    joins = {"model": tiny, "bootstrap": f"127.0.0.1:{bootstrap_port}"}
    with ExitStack() as stack, browser(tmp_path) as page:

        def start(role, name, **flags):
            return stack.enter_context(Component(role, node_id=name, kv_tokens=1024, threads=1, **joins, **flags))

        def shows(status, *rows):
            eventually(lambda: page.texts("#status b") == status.split("; "), seconds=200)
            eventually(
                lambda: " ".join(page.texts("#nodes td:is(:nth-child(1), :nth-child(3))")) == " ".join(rows), 200
            )

        stack.enter_context(Component("bootstrap", port=bootstrap_port, state_file=tmp_path / "state"))
        stack.enter_context(Component("router", port=router.port, **joins))
        eventually(lambda: router.status("/health") == 200)
        page.visit(f"{router.url}/dashboard")
        shows("Waiting for nodes")
        prefill, decode = start("prefill", "p"), start("decode", "d")
        shows("Ready to serve", "p Ready", "d Ready")

        router.post("/pause_generation", {})
        shows("Paused", "p Paused", "d Paused")
        router.post("/continue_generation", {})
        router.post("/release_memory_occupation", {})
        shows("Cannot serve", "p Memory released", "d Memory released")
        router.post("/resume_memory_occupation", {})
        shows("Ready to serve", "p Ready", "d Ready")

        with frozen(decode.process.pid):
            shows("Cannot serve", "d Gone", "p Ready")
        shows("Ready to serve", "p Ready", "d Ready")

        prefill.process.terminate()
        shows("Ready to serve", "d Ready")
        named = start("decode", "d", model_name="other")
        shows("Default model: Ready to serve; other: Ready to serve", "d Ready", "d other Ready")
        assert re.search(r"other +d +ready", run_command("status", url=router.url).stdout)

        page.call("Page.navigate", url="about:blank")  # the router remembers what no page has seen
        named.process.kill()
        eventually(lambda: scrape(router, "?nodes=0&model=other")["nodes{decode,lost}"])
        eventually(lambda: not scrape(router, "?nodes=0&model=other")["nodes{decode,lost}"])
        page.visit(f"{router.url}/dashboard")
        shows("Default model: Ready to serve; other: Cannot serve", "d other Gone", "d Ready")
