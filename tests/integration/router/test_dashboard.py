"""The live page in a real browser, against a router with stand-in nodes."""

import json
import re
from typing import get_args

import msgspec
import pytest
from tokenizers import Tokenizer

from kvrelay.protocol.desired_state import NodeState, NodeStatus
from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import AssignRole, NodeReport, Refused, SequenceUpdate, SequenceUpdates
from kvrelay.protocol.stats import Counters, PageCounts, QueueLengths
from kvrelay.router.catalog import LOADING
from tests.support.browser import browser
from tests.support.cluster import eventually, run_command
from tests.support.fakes import record
from tests.support.router_harness import WORD, RouterHarness, scrape

MARKUP = '<img src=x onerror="throw 1">\\n"} 1'
USUAL = NodeReport(False, 0, 0, PageCounts(10, 4, 3, 2, 1), Counters(), queues=QueueLengths(1, 2, 4, 5), partners=1)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def join(router, nodes):
    """Makes these the cluster's nodes, given as records with their reports."""

    def follow():
        router.dispatcher.registry.nodes.clear()
        router.dispatcher.registry.rankings.clear()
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
    page.run("document.getElementById('prompt').value = ''")  # Stop works although the form is no longer valid
    page.press("#stop", clicks=2)
    eventually(lambda: router.node.aborted == [stopped])
    eventually(lambda: page.texts("#ending, #problem") == ["Stopped by you.", ""])

    page.type("#prompt", "Again")
    page.click("#send")
    failed = router.node.rooms(2)[1]
    router.node.tell(SequenceUpdates([SequenceUpdate(failed, markup, 0, None)]), Refused(failed, "out of luck", 400))
    page.shows("#problem", "out of luck")
    assert page.texts("#answer, #ending") == [MARKUP, "Cut off by an error."]


def test_a_double_click_sends_once_and_an_answer_says_how_it_ended(page, router):
    router.node.mode = "hold"
    page.visit(f"{router.url}/dashboard")
    page.shows("#status", "Ready to serve")  # which moves the button
    for number, (finish, ending) in enumerate(
        [("length", "Cut at the limit of tokens."), ("stop", ""), (None, "Aborted by the server.")]
    ):
        page.press("#send", clicks=2)
        router.node.tell(SequenceUpdates([SequenceUpdate(router.node.rooms(number + 1)[-1], [WORD], 0, finish)]))
        if not finish:
            page.until("document.getElementById('answer').textContent")
            assert router.node.aborted == []
            router.post("/abort_request", {"abort_all": True})
        page.until("!document.getElementById('send').disabled")
        assert page.texts("#ending") == [ending]
    assert len(router.node.submits) == 3


@pytest.mark.parametrize("width", [360, 1280])
def test_a_streaming_answer_stays_in_view_but_can_be_scrolled(page, router, chat_model, width):
    def write(last_line):
        tokens = Tokenizer.from_file(str(chat_model / "tokenizer.json")).encode("a\n" * 20 + last_line).ids
        router.node.tell(SequenceUpdates([SequenceUpdate(router.node.rooms(1)[0], tokens, 0, None)]))
        page.shows("#answer", last_line)
        return page.run("[answer.scrollTop > 0, answer.scrollHeight - answer.scrollTop - answer.clientHeight < 2]")

    router.node.mode = "hold"
    page.visit(f"{router.url}/dashboard", width=width)
    page.shows("#status", "Ready to serve")
    assert page.is_in_view("#status") and page.is_in_view("#nodes")
    page.type("#max-tokens", "500")
    page.press("#send")
    assert write("first") == [True, True]
    assert page.is_in_view("#answer") and page.is_in_view("#stop")
    page.run("answer.scrollTop = 0; scrollTo(0, 0)")
    assert (write("second"), page.run("scrollY")) == ([False, False], 0)
    page.run("answer.scrollTop = answer.scrollHeight")
    assert write("third") == [True, True]
    page.press("#stop")


def test_each_state_is_in_words_and_decides_whether_the_cluster_can_serve(page, chat_tokenizer):
    cases = {
        "ready": ("Ready", "Ready to serve"),
        "paused": ("Paused", "Paused"),
        "updating": ("Updating", "Updating"),
        "released": ("Memory released", "Cannot serve"),
        "out_of_service": ("Out of service", "Cannot serve"),
    }
    assert cases.keys() == set(get_args(NodeState))
    with RouterHarness(chat_tokenizer).running() as router:
        page.visit(f"{router.url}/dashboard")
        known = page.run("import('./dashboard/status.js').then(({ STATES }) => Object.keys(STATES))")
        assert set(known) == {"missing", *re.findall(r"nodes{decode,(\w+)}", " ".join(scrape(router)))}
        for state, (words, verdict) in cases.items():
            report = msgspec.structs.replace(USUAL, status=NodeStatus(state), partners=int(state == "ready"))
            join(router, [(record(role, role), report) for role in ("prefill", "decode")])
            wanted = [verdict, words, words]
            eventually(lambda wanted=wanted: page.texts("#status b, #nodes td:nth-child(3)") == wanted)


def test_a_dead_node_keeps_its_row_and_an_error_clears_when_it_returns(page, router):
    def die():
        [node] = registry.nodes.values()
        registry.lose(node, "has died")
        for _ in range(10):  # until its lease has run out
            registry.probe()

    registry, node = router.dispatcher.registry, (router.dispatcher.registry.nodes["d"].record, USUAL)
    join(router, [node])
    page.visit(f"{router.url}/dashboard")
    page.shows("#status", "Ready to serve")
    router.node.loop.call_soon_threadsafe(die)
    page.shows("#nodes tr", "d decode Not answering")
    join(router, [])
    page.shows("#nodes tr", "d decode Gone")
    page.click("#send")
    page.shows("#problem", "503: no decode node is ready")
    assert page.texts("#status") == ["Cannot serve No decode node answers."]
    join(router, [node])
    eventually(lambda: page.texts("#status, #nodes .dot, #problem") == ["Ready to serve", "Ready", ""])


def test_an_error_clears_when_the_router_answers_again(page, router):
    def set_offline(offline):
        page.call(
            "Network.emulateNetworkConditions", offline=offline, latency=0, downloadThroughput=-1, uploadThroughput=-1
        )

    page.visit(f"{router.url}/dashboard")
    page.shows("#status", "Ready to serve")
    set_offline(True)
    try:
        page.click("#send")
        away = ["The router does not answer", "Unknown", "The router does not answer."]
        eventually(lambda: page.texts("#status b, #nodes .dot, #problem") == away)
    finally:
        set_offline(False)
    eventually(lambda: page.texts("#status, #nodes .dot, #problem") == ["Ready to serve", "Ready", ""])


def test_each_model_has_its_verdict_and_a_prompt_goes_to_the_chosen_one(page, router, chat_model):
    other = router.add_model("other", chat_model)
    router.catalog.pending["late"] = LOADING
    page.visit(f"{router.url}/dashboard", width=360)
    page.shows("#status", "other")
    assert page.texts("#status b") == ["Default model: Ready to serve", "late: Starting", "other: Ready to serve"]
    assert page.texts("#nodes td:first-child") == ["d", "d other"]
    page.until("document.getElementById('model').checkVisibility()")
    page.run("document.getElementById('model').value = 'other'")
    page.click("#send")
    page.shows("#usage", "2 out")
    assert (len(other.submits), router.node.submits) == (1, [])


def test_it_shows_a_hundred_nodes_then_none_then_that_the_router_is_away(page, chat_tokenizer):
    nodes = [(record(f"decode-{number}", "decode"), USUAL) for number in reversed(range(99))]
    odd = msgspec.structs.replace(record(MARKUP * 3, "prefill"), faults="fail_job=1")
    nodes.append((odd, msgspec.structs.replace(USUAL, partners=0)))
    with RouterHarness(chat_tokenizer).running() as router:
        join(router, nodes)
        page.visit(f"{router.url}/dashboard")
        page.shows("#summary", "1 prefill · 99 decode")
        names = [odd.id, *(f"decode-{number}" for number in range(99))]
        assert page.texts("#nodes td:first-child") == names
        page.shows("#nodes tr", "prefill Ready unpaired, injects faults")
        page.shows("#nodes tr", "decode-7 decode Ready 3 5 4 0 0 kB/s 30%")
        page.shows(".plot", "396 running 495 in hand-off 297 waiting")
        pool = "held 2 pages, quarantined 1 pages, cached 3 pages, free 4 pages"
        assert page.run("document.querySelector('#nodes .bar').title") == pool

        ink, light = "getComputedStyle(document.body).color", page.run("getComputedStyle(document.body).color")
        page.visit(f"{router.url}/dashboard", width=360, scheme="dark")
        page.shows("#summary", "99 decode")
        assert page.run(ink) != light
        assert page.run("[...document.querySelectorAll('html, .scroll')].every((e) => e.scrollWidth <= e.clientWidth)")

        join(router, [])
        page.shows("#status", "Waiting for nodes")
    page.shows("#status", "The router does not answer")


def test_automatic_roles_show_on_the_page_in_the_status_table_and_in_the_gauges(page, chat_tokenizer):
    def node(name, role):
        member = msgspec.structs.replace(record(name, "decode"), prefills_for_peers=True)
        return member, msgspec.structs.replace(USUAL, assignment=AssignRole(role, 1))

    roles = {"a": "decode", "b": "shared", "c": "prefill"}
    with RouterHarness(chat_tokenizer).running() as router:
        join(router, [node(*each) for each in roles.items()])
        page.visit(f"{router.url}/dashboard")
        page.shows("#summary", "1 prefill · 1 decode · 1 shared")
        assert page.texts("#nodes td:nth-child(2)") == [*roles.values()]
        rows = run_command("status", url=router.url).stdout.splitlines()
        assert dict(row.split()[:2] for row in rows) == {"node": "role"} | roles
        assert scrape(router)["vllm:num_requests_running"] == 2 * USUAL.queues.running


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
    eventually(lambda: page.call("Page.getFrameTree")["frameTree"]["frame"]["url"] == f"{router.url}/dashboard")
    page.shows("#summary", "1 decode")
    page.click("#send")
    page.shows("#usage", "2 out")
