"""The live page in a real browser, against a router with stand-in nodes."""

import json

import msgspec
import pytest
from tokenizers import Tokenizer

from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import NodeReport, Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.stats import Counters, PageCounts, QueueLengths
from tests.support.browser import browser
from tests.support.cluster import eventually
from tests.support.fakes import record
from tests.support.router_harness import RouterHarness, scrape

MARKUP = '<img src=x onerror="throw 1">\\n"} 1'


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def join(router, nodes):
    """Makes these the cluster's nodes, given as records with their reports."""

    def follow():
        router.dispatcher.registry.nodes.clear()
        router.dispatcher.registry.follow({node.incarnation: node for node, _ in nodes})
        for node, report in nodes:
            router.dispatcher.handle(Received(node.incarnation, report))

    router.node.send = lambda *_: None  # it would answer probes with a report of its own
    router.node.loop.call_soon_threadsafe(follow)


def test_the_files_are_open_and_allow_nothing_from_elsewhere(start_router):
    router = start_router(api_key="key")
    for path in ("/dashboard", "/dashboard/", "/dashboard/main.js"):
        with router.open(path) as reply:
            assert (reply.status, reply.url) == (200, router.url + path.rstrip("/"))
            assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert [router.status(f"/dashboard/{name}") for name in ("more.js", "..%2Fapp.py")] == [404, 404]


def test_a_prompt_asks_for_the_key_streams_as_text_stops_and_fails_in_words(page, start_router, chat_model):
    router = start_router(api_key="kéy")
    router.node.mode = "hold"
    markup = Tokenizer.from_file(str(chat_model / "tokenizer.json")).encode(MARKUP).ids
    page.visit(f"{router.url}/dashboard")
    assert not page.run("document.getElementById('key').checkVisibility()")
    page.click("#send")
    page.shows("#problem", "needs its API key")
    page.type("#key", "wrong")
    page.click("#send")
    page.shows("#problem", "not this router's API key")

    page.type("#key", "kéy")
    page.click("#send")
    [stopped] = router.node.rooms(1)
    router.node.tell(SequenceUpdates([SequenceUpdate(stopped, markup, 0, None)]))
    page.shows("#answer", MARKUP)
    page.click("#send")
    eventually(lambda: router.node.aborted == [stopped] and page.texts("#send, #problem") == ["Send", ""])

    page.click("#send")
    failed = router.node.rooms(2)[1]
    router.node.tell(SequenceUpdates([SequenceUpdate(failed, markup, 0, None)]), Refused(failed, "out of luck", 400))
    page.shows("#problem", "out of luck")
    assert page.texts("#answer") == [MARKUP]


def test_it_shows_a_hundred_nodes_then_none_then_that_the_router_is_away(page, chat_tokenizer):
    usual = NodeReport(False, 0, 0, PageCounts(10, 4, 3, 2, 1), Counters(), queues=QueueLengths(1, 2, 4, 5), partners=1)
    nodes = [(record(f"decode-{number}", "decode"), usual) for number in reversed(range(99))]
    odd = msgspec.structs.replace(record(MARKUP * 3, "prefill"), faults="fail_job=1")
    nodes.append((odd, msgspec.structs.replace(usual, draining=True, partners=0)))
    with RouterHarness(chat_tokenizer).running() as router:
        join(router, nodes)
        page.visit(f"{router.url}/dashboard")
        page.shows("#summary", "0 prefill · 99 decode · 1 draining")
        names = [f"{odd.id} draining, unpaired, injects faults", *(f"decode-{number}" for number in range(99))]
        assert page.texts("#nodes td:first-child") == names
        page.shows("#nodes tr", "decode-7 decode 3 5 4 0 0 kB/s 30%")
        page.shows(".plot", "396 running 495 in hand-off 297 waiting")
        pool = "held 2 pages, quarantined 1 pages, cached 3 pages, free 4 pages"
        assert page.run("document.querySelector('#nodes .bar').title") == pool

        ink, light = "getComputedStyle(document.body).color", page.run("getComputedStyle(document.body).color")
        page.visit(f"{router.url}/dashboard", width=360, scheme="dark")
        page.shows("#summary", "99 decode")
        assert page.run(ink) != light
        assert page.run("[...document.querySelectorAll('html, .scroll')].every((e) => e.scrollWidth <= e.clientWidth)")

        join(router, [])
        page.shows("#notice", "No node has joined")
    page.shows("#notice", "The router does not answer")


def test_every_server_error_counts_as_failed(page, router):
    page.visit(f"{router.url}/dashboard")
    page.shows("#events div", "Failed (5xx) 0")
    router.node.mode = "hold"
    page.click("#send")
    router.node.tell(Refused(router.node.rooms(1)[0], "out of luck", 500))
    page.shows("#events div", "Failed (5xx) 1")


def readings(page, router, texts, question):
    """Gives the page's arithmetic one scrape every 2 s."""
    page.visit(f"{router.url}/dashboard")
    return page.run(f"""import("./dashboard/metrics.js").then(({{ History }}) => {{
        const history = new History();
        return {json.dumps(texts)}.map((text, at) => {{
            history.add(text, 2 * at);
            const grown = history.last(3);
            return String({question});
        }});
    }})""")


def test_a_counter_that_starts_again_or_comes_back_makes_no_spike(page, router):
    steps = [{"a": 100}, {"a": 110}, {"a": 4}, {"a": 8, "b": 900}, {"b": 904}, {"a": 500, "b": 904}]
    line = 'kvrelay_x_total{{node="{}",role="decode"}} {}\n'.format
    texts = ["".join(line(*each) for each in step.items()) for step in steps]
    assert readings(page, router, texts, "grown.rate('x_total')") == ["NaN", "5", "2.5", "1", "2", "1"]


def test_a_percentile_is_of_recent_requests_alone(page, router):
    def histogram(*counts):
        buckets = [f'kvrelay_x_bucket{{le="{le}"}} {n}\n' for le, n in zip((2, 10, "+Inf"), counts, strict=True)]
        return "".join([*buckets, f"kvrelay_x_count {counts[-1]}\n"])

    texts = [histogram(50, 50, 50), *[histogram(50, 54, 54)] * 3, histogram(50, 54, 55)]
    assert readings(page, router, texts, "grown.quantile('x', 0.5)") == ["NaN", "6", "6", "NaN", "10"]


def test_a_page_on_another_port_can_use_no_route_though_the_dashboard_can(page, start_router):
    router, other = start_router(), start_router()
    page.visit(f"{other.url}/v1/models")
    for path, options in [("/generate", {"method": "POST", "body": '{"text": "a"}'}), ("/flush_cache", {})]:
        page.run(
            f"fetch('{router.url}{path}', {json.dumps(options | {'mode': 'no-cors'})}).then(() => null, () => null)"
        )
    router.settle()
    assert (scrape(router, "?nodes=0")["num_requests_total{403}"], router.node.submits, router.node.asked) == (
        1,
        [],
        [],
    )
    page.run(f"location = '{router.url}/dashboard'")
    page.shows("#summary", "1 decode")
    page.click("#send")
    page.shows("#usage", "2 out")
