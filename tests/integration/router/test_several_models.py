"""Each route picks the model that a request names. All nodes here have one config and one tokenizer."""

import json
import shutil

import pytest

from kvrelay.protocol.desired_state import AdapterReport, LoraAdapter
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.messages import Drain, NodeReport
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.catalog import LOADING
from kvrelay.router.http.app import Auth
from kvrelay.router.http.responses import json_response
from tests.support.cluster import eventually
from tests.support.router_harness import BODIES, GENERATION_BODIES, scrape, submit_of

CHAT = BODIES["/v1/chat/completions"]


@pytest.fixture
def other(router, chat_model, tmp_path):
    """The node of a model with its own template and defaults."""
    shutil.copytree(chat_model, folder := tmp_path / "other")
    (folder / "chat_template.jinja").write_text("other {{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.25, "do_sample": True}))
    return router.add_model("org/other", folder)


def test_every_dialect_reaches_only_the_named_models_nodes(router, other):
    for path, body in GENERATION_BODIES.items():
        for name, node, idle in [
            ("org/other", other, router.node),
            ("tiny", router.node, other),
            (None, router.node, other),
        ]:
            before = len(idle.submits)
            submit_of(router, node, path, body | {"model": name})
            assert len(idle.submits) == before, (path, name)
        status, reply = router.call(path, body | {"model": "other"})
        assert (status, "'tiny', 'org/other' are" in str(reply["error"]["message"])) == (404, True), path
        assert router.call(path, body | {"model": 7})[0] == 400


def test_a_model_has_its_own_template_and_defaults(router, other, chat_tokenizer):
    assert router.post("/v1/chat/completions", CHAT | {"model": "org/other"})["model"] == "org/other"
    assert router.post("/v1/chat/completions", CHAT)["model"] == "tiny"
    sent = [node.submits[-1] for node in (other, router.node)]
    assert [(chat_tokenizer.decode(each.prompt), each.sampling.temperature) for each in sent] == [
        ("other a", 0.25),
        ("user: a\n", 1.0),
    ]
    assert router.post("/tokenize", CHAT | {"model": "org/other"})["tokens"] == sent[0].prompt
    assert router.call("/model_info?model=org/other")[1]["served_model_name"] == "org/other"


def test_a_clients_default_name_stands_for_the_default_model(router, other):
    submit_of(router, router.node, "/v1/messages", GENERATION_BODIES["/v1/messages"] | {"model": "claude-x"})
    submit_of(router, router.node, "/v1/responses", {"input": "a", "model": "gpt-5"})
    assert router.call("/v1/completions", {"prompt": "a", "model": "gpt-5"})[0] == 404


def test_models_and_their_adapters_are_listed(router, other):
    adapters = AdapterReport(1, {"lora": LoraAdapter("/path", "digest")}, frozenset({"digest"}))
    other.tell(NodeReport(False, 0, 0, PageCounts(1, 1, 0, 0, 0), Counters(), adapters=adapters))
    names = ["tiny", "org/other", "org/other:lora"]
    eventually(lambda: [each["id"] for each in router.call("/v1/models")[1]["data"]] == names)
    assert [router.call(f"/v1/models/{name}")[1]["id"] for name in names] == names
    assert submit_of(router, other, "/generate", {"text": "a", "model": names[2]}).options.adapter == "digest"
    assert [router.call("/generate", {"text": "a", "model": name})[0] for name in ("lora", "tiny:lora")] == [404, 404]
    router.headers = {"anthropic-version": "2023-06-01"}
    assert [each["id"] for each in router.call("/v1/models")[1]["data"]] == names


def test_every_admin_command_goes_to_its_model_and_never_to_another(router, other):
    for model in router.catalog.running:

        async def say_name(_request, name=model.name):
            return json_response(name)

        model.handlers = dict.fromkeys(model.handlers, say_name)
    commands = [each for each in router.routes if each.auth is Auth.ADMIN_KEY and each.name in model.handlers]
    assert {"/pause_generation", "/flush_cache", "/v1/load_lora_adapter"} <= {each.path for each in commands}
    for route in commands:

        def call(query, body, route=route):
            return router.call(route.path + query, body, method=route.methods.split()[-1])

        assert [call("", None), call("", {})] == [(200, "tiny")] * 2
        assert [call("?model=org/other", None), call("", {"model": "org/other"})] == [(200, "org/other")] * 2
        assert [call("?model=typo", None)[0], call("?model=tiny", {"model": "org/other"})[0]] == [404, 400]


def test_a_router_that_does_not_know_a_model_runs_no_command_for_it(router):
    assert router.call("/pause_generation", {"model": "org/other"})[0] == 404
    router.catalog.pending["org/other"] = LOADING
    assert router.call("/pause_generation", {"model": "org/other"})[0] == 503
    assert [router.call("/generate", {"text": "a", "model": "org/other"})[0], router.status("/ready")] == [503, 503]


def test_a_session_belongs_to_its_model(router, other):
    router.post("/open_session", {"session_id": "s", "model": "org/other"})
    turn = {"text": "a", "session_params": {"id": "s"}}
    assert [router.call("/generate", turn | {"model": name})[0] for name in ("tiny", "org/other")] == [400, 200]
    assert [router.call(f"/list_sessions{query}")[1]["total"] for query in ("", "?model=org/other")] == [0, 1]
    assert router.post("/purge_sessions", {"all": True, "model": "org/other"}) == {"purged": 1}


def test_a_stored_response_is_found_without_its_model_and_goes_on_with_another(router, other, chat_tokenizer):
    stored = router.post("/v1/responses", {"input": "first", "model": "org/other"})
    assert router.call(f"/v1/responses/{stored['id']}") == (200, stored)
    router.post("/v1/responses", {"input": "second", "previous_response_id": stored["id"]})
    assert chat_tokenizer.decode(router.node.submits[-1].prompt).startswith("user: first\nassistant: ")
    assert [router.call(f"/v1/responses/{stored['id']}", method=each)[0] for each in ("DELETE", "GET")] == [200, 404]


def test_aborting_all_of_one_model_spares_the_others(router, other):
    router.node.mode = other.mode = "hold"
    with (
        router.sent("/generate", {"text": "a"}) as own,
        router.sent("/generate", {"text": "a", "model": "org/other", "rid": "r"}) as named,
    ):
        rooms = [node.rooms(1) for node in (router.node, other)]
        router.post("/abort_request", {"abort_all": True, "model": "tiny"})
        assert (own.getresponse().status, router.node.aborted, other.aborted) == (200, rooms[0], [])
        router.post("/abort_request", {"rid": "r"})
        assert (named.getresponse().status, other.aborted) == (200, rooms[1])


def test_nodes_and_usage_are_shown_by_model(router, other):
    router.post("/generate", {"input_ids": [1, 2, 3], "model": "org/other"})
    router.settle()
    series = scrape(router)
    assert (series["usage_prompt_tokens_total{org/other,}"], series["nodes{decode,ready}"]) == (3, 2)
    assert {"token_usage{d,decode}", "token_usage{org/other,d,decode}"} <= series.keys()
    assert "token_usage{d,decode}" not in scrape(router, "?model=org/other")
    assert [node.get("model") for node in router.call("/cluster")[1]["nodes"]] == [None, "org/other"]
    assert [router.call(f"/cluster/nodes/d/drain{query}", {})[0] for query in ("", "?model=org/other")] == [409, 202]
    assert [("d", Drain()) in node.asked for node in (router.node, other)] == [False, True]


def test_a_plain_router_has_no_usage_series(router):
    router.post("/generate", {"text": "a"})
    router.settle()
    assert not any(name.startswith("usage_") for name in scrape(router))


def test_files_that_are_not_the_nodes_are_refused(router, chat_model, monkeypatch):
    monkeypatch.setattr("tests.support.router_harness.tokenizer_digest", lambda _: "another")
    with pytest.raises(StartupError, match="another tokenizer or config than the nodes"):
        router.add_model("b", chat_model)
