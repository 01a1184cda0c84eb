"""Tenants behind one router: their keys, what they cannot do to each other, and their limits."""

import json
import logging
import os
import re
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import count

import anthropic
import openai
import pytest

from kvrelay.router.http.app import Auth
from kvrelay.router.token_cache import TokenCache
from tests.support.cluster import eventually
from tests.support.router_harness import BODIES, GENERATION_BODIES, scrape, submit_of

CHAT = BODIES["/v1/chat/completions"]


@pytest.fixture
def write_keys(tmp_path):
    """Replaces the key file as Kubernetes does a mounted Secret. Each tenant's key is `sk-` and its name."""
    versions = count()
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")

    def write(text=None, **tenants):
        (folder := tmp_path / f"..{next(versions)}").mkdir()
        entries = {name: {"keys": [f"sk-{name}"]} | fields for name, fields in tenants.items()}
        (folder / "keys.yaml").write_text(text or json.dumps({"tenants": entries}))
        (tmp_path / "..next").symlink_to(folder.name)
        os.replace(tmp_path / "..next", tmp_path / "..data")
        return str(tmp_path / "keys.yaml")

    return write


@pytest.fixture
def start(start_router, write_keys, monkeypatch):
    monkeypatch.setattr("kvrelay.router.tenants.key_file.POLL_SECONDS", 0.01)
    return lambda flags=None, **tenants: start_router(
        **{"key_file": write_keys(**tenants), "admin_key": "sk-admin"} | (flags or {})
    )


@pytest.fixture
def router(start):
    return start(a={}, b={})


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("kvrelay.router.tenants.limits.monotonic", lambda: now[0])
    return (now := [1000.0])


def of(router, tenant):
    router.headers = {"Authorization": f"Bearer sk-{tenant}"} if tenant else {}
    return router


def refusal(router, path="/generate", body=BODIES["/generate"]):
    with router.open(path, body) as reply:
        return reply.status, reply.headers["Retry-After"]


def test_a_key_is_needed_and_no_tenant_can_use_an_admin_route(start, router):
    assert [of(router, each).call("/v1/models")[0] for each in (None, "c", "admin", "a")] == [401, 401, 401, 200]
    without_admin_key = start({"admin_key": None}, a={})
    for each, status in [(router, 401), (without_admin_key, 403)]:
        admin = [route for route in each.routes if route.auth is Auth.ADMIN_KEY]
        calls = [(route.public_path.format(id="d"), route.methods.split()[0]) for route in admin]
        assert {of(each, "a").call(path, method=method)[0] for path, method in calls} == {status}
        assert each.call("/abort_request", {"abort_all": True})[0] == status


def test_a_connection_keeps_nothing_of_its_last_tenant(router):
    with closing(HTTPConnection("127.0.0.1", router.port)) as connection:
        for path, headers in [("/generate", {"x-api-key": "sk-a"}), ("/generate", {}), ("/health_generate", {})]:
            connection.request(
                *(("POST", path, '{"text": "a"}') if path == "/generate" else ("GET", path)), headers=headers
            )
            connection.getresponse().read()
    assert [each.options and each.options.tenant for each in router.node.submits] == ["a", None]


def test_only_the_tenants_of_one_group_share_a_cache_on_any_route(start):
    router = start(a={}, b={}, c={"cache_group": "a"}, d={"cache_group": "a"})
    with_tools = CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
    for path, body in [*GENERATION_BODIES.items(), ("/v1/chat/completions", with_tools)]:  # the last runs on a thread
        a, b, c, d = (submit_of(of(router, each), router.node, path, body).options for each in "abcd")
        assert len({"", a.salt, b.salt, c.salt}) == 4 and c.salt == d.salt, path
    assert a.grammar.salt != b.grammar.salt
    own = submit_of(of(router, "b"), router.node, "/generate", {"text": "a", "cache_salt": a.salt}).options
    assert own.salt not in (a.salt, b.salt)


def test_the_routers_token_cache_is_salted_too(router, monkeypatch):
    salts, encode = [], TokenCache.encode
    monkeypatch.setattr(TokenCache, "encode", lambda self, text, salt: salts.append(salt) or encode(self, text, salt))
    for tenant in "ab":
        for path in ("/tokenize", "/v1/messages/count_tokens", "/v1/chat/completions"):
            of(router, tenant).post(path, CHAT)
        for path in ("/v1/completions", "/generate", "/v1/embeddings"):
            of(router, tenant).post(path, GENERATION_BODIES[path])
    assert salts == [salts[0]] * 6 + [salts[-1]] * 6 and salts[0] != salts[-1]


def test_a_session_is_its_tenants_own(router):
    def continues(tenant, name):
        return of(router, tenant).call("/generate", {"text": "a", "session_params": {"id": name}})[0] == 200

    for name in ("s", None):
        name = of(router, "a").post("/open_session", {"session_id": name})
        for guess in (name, f"a/{name}"):
            assert not continues("b", guess)
            router.post("/close_session", {"session_id": guess})
        assert of(router, "b").post("/open_session", {"session_id": name}) == name
        assert continues("a", name)
    assert {"a/s", "b/s"} < {each["session_id"] for each in of(router, "admin").call("/list_sessions")[1]["sessions"]}
    of(router, "a").post("/close_session", {"session_id": "s"})
    assert (continues("a", "s"), continues("b", "s")) == (False, True)
    assert "at most 254 characters" in str(router.call("/open_session", {"session_id": "s" * 255}))


def test_a_stored_response_is_its_tenants_own(router, monkeypatch):
    monkeypatch.setattr("kvrelay.router.openai.responses.routes.CANCEL_SECONDS", 0.01)
    stored = of(router, "a").post("/v1/responses", {"input": "a"})
    path, item = f"/v1/responses/{stored['id']}", {"type": "item_reference", "id": stored["output"][0]["id"]}
    calls = [
        (path, None, "GET"),
        (f"{path}/input_items", None, "GET"),
        (f"{path}/cancel", None, "POST"),
        ("/v1/responses", {"input": "b", "previous_response_id": stored["id"]}, "POST"),
        ("/v1/responses", {"input": [item, {"role": "user", "content": "b"}]}, "POST"),
        (path, None, "DELETE"),
    ]
    for tenant, status in [("b", 404), ("a", 200)]:
        assert {of(router, tenant).call(path, body, method=method)[0] for path, body, method in calls} == {status}


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 4), ("MAX_BYTES", 10_000)])
def test_a_tenant_that_fills_the_store_evicts_only_its_own_responses(router, monkeypatch, limit, value):
    monkeypatch.setattr(f"kvrelay.decode_node.response_store.{limit}", value)
    ids = [of(router, each).post("/v1/responses", {"input": "a"})["id"] for each in "a" + "b" * 20]
    found = [of(router, each).call(f"/v1/responses/{ids[at]}")[0] for each, at in [("a", 0), ("b", 1), ("b", -1)]]
    assert found == [200, 404, 200]


def test_a_tenant_that_opens_many_sessions_leaves_room_for_others(start, start_router, monkeypatch):
    def opened(router, prefix=""):
        return [router.call("/open_session", {"session_id": f"{prefix}{n}"})[0] for n in range(9)].count(200)

    monkeypatch.setattr("kvrelay.decode_node.session_store.MAX_SESSIONS", 8)
    router = start(a={}, b={})
    assert [opened(of(router, each)) for each in "ab"] == [4, 2]
    assert opened(start_router(), "no-tenant/") == 8


def test_only_its_tenant_and_the_operator_can_abort_a_request(router):
    router.node.mode, body = "hold", {"text": "a", "rid": "r"}
    with of(router, "a").sent("/generate", body) as first:
        router.node.rooms(1)
        for guess in ("r", "a/r"):
            of(router, "b").post("/abort_request", {"rid": guess})
        with router.sent("/generate", body) as second:
            rooms = router.node.rooms(2)
            assert router.node.aborted == []
            router.post("/abort_request", {"rid": "r"})
            assert (second.getresponse().status, router.node.aborted) == (200, rooms[1:])
        of(router, "admin").post("/abort_request", {"rid": "a/r"})
        assert first.getresponse().status == 200


def test_a_tenant_sees_only_its_models_and_the_first_is_its_default(start, chat_model):
    router = start(a={"models": ["x"]}, b={"models": ["tiny"]}, c={})
    node = router.add_model("x", chat_model)
    listed = [[model["id"] for model in of(router, each).call("/v1/models")[1]["data"]] for each in "abc"]
    assert listed == [["x"], ["tiny"], ["tiny", "x"]]
    for name in (None, "default", "x"):
        submit_of(of(router, "a"), node, "/generate", {"text": "a", "model": name})
    for tenant, forbidden in [("a", "tiny"), ("b", "x")]:
        for path, body in [*GENERATION_BODIES.items(), ("/tokenize", CHAT), ("/open_session", {})]:
            refused, unknown = (of(router, tenant).call(path, body | {"model": name}) for name in (forbidden, "?"))
            assert (refused[0], str(refused).replace(f"'{forbidden}'", "'?'")) == (404, str(unknown)), path
        assert [router.call(path + forbidden)[0] for path in ("/v1/models/", "/get_load?model=")] == [404, 404]
    assert not router.node.submits


def test_priority_is_capped(start):
    router = start(a={}, b={"max_priority": 5, "weight": 3}, c={"max_priority": -1})
    sent = [
        submit_of(of(router, each), router.node, "/generate", {"text": "a", "priority": asked})
        for each, asked in [("a", 9), ("a", -3), ("b", 9), ("c", None)]
    ]
    assert [(each.priority, each.options.weight) for each in sent] == [(0, 1), (-3, 1), (5, 3), (-1, 1)]


def test_the_request_rate_holds_in_every_dialect_until_retry_after_has_passed(start, clock):
    router = of(start(a={"requests_per_minute": 2}, b={}), "a")
    assert [refusal(router) for _ in range(3)] == [(200, None), (200, None), (429, "30")]
    assert {refusal(router, *each) for each in [*GENERATION_BODIES.items(), ("/tokenize", CHAT)]} == {(429, "30")}
    assert router.call("/generate", {"text": "a"})[1]["error"]["retryable"]
    for library, url, send in [
        (openai.OpenAI, f"{router.url}/v1", lambda client: client.chat.completions.create),
        (anthropic.Anthropic, router.url, lambda client: client.messages.create),
    ]:
        errors = openai.RateLimitError, anthropic.RateLimitError
        with library(base_url=url, api_key="sk-a", max_retries=0) as client, pytest.raises(errors) as refused:
            send(client)(model="tiny", max_tokens=1, **CHAT)
        assert refused.value.response.json()["error"]["type"] == "rate_limit_error"
    assert router.call("/abort_request", {"rid": "r"})[0] == router.call("/v1/models")[0] == 200
    assert refusal(of(router, "b"))[0] == 200
    clock[0] += 30
    assert [refusal(of(router, "a"))[0] for _ in range(2)] == [200, 429]


def test_prompt_and_output_count_against_the_token_rate_unless_the_cluster_is_full(start, clock):
    router, body = of(start(a={"tokens_per_minute": 60}), "a"), {"input_ids": [1] * 48}  # and 2 tokens of output
    for _ in range(3):
        submit_of(router, router.node, "/generate", body)
    assert [refusal(router, body=body) for _ in range(3)] == [(200, None), (200, None), (429, "40")]
    clock[0] += 41
    assert refusal(router, body=body)[0] == 200


@pytest.mark.parametrize(
    ("tenants", "admitted"),
    [
        ({"a": {"max_requests": 2}, "b": {}}, [2, 5]),
        ({"a": {}, "b": {}, "c": {}}, [6, 3, 2]),
        ({"a": {"weight": 3}, "b": {}}, [9, 2]),
        ({"a": {}, "b": {}, "c": {"weight": 0.001}}, [11, 1, 0]),
        ({"a": {}}, [12]),
    ],
)
def test_a_flood_leaves_slots_for_other_tenants(start, tenants, admitted):
    router, found = start({"max_requests": 12}, **tenants), []
    router.node.mode = "hold"
    with ExitStack() as stack:
        for tenant in tenants:
            before = len(router.node.submits)
            for _ in range(13):
                stack.enter_context(of(router, tenant).sent("/generate", {"text": "a"}))
            total = 13 * (len(found) + 1)
            eventually(lambda: len(router.node.submits) + scrape(router)["num_requests_total{429}"] == total)  # noqa: B023
            found.append(len(router.node.submits) - before)
    assert found == admitted
    router.settle()
    router.node.mode = "answer"
    assert refusal(of(router, "a"))[0] == 200


def test_usage_is_counted_by_tenant_and_no_key_is_shown(start, caplog):
    caplog.set_level(logging.DEBUG)
    router = start({"log_requests": True, "log_requests_level": 3}, a={"requests_per_minute": 2}, b={})
    for tenant in "aaabc":
        of(router, tenant).call("/generate", {"input_ids": [1, 2, 3]})
    router.settle()
    usage = {name: value for name, value in scrape(of(router, "admin")).items() if re.match("usage_.*_total", name)}
    assert {name: value for name, value in usage.items() if name.endswith("a}")} == {
        "usage_requests_total{tiny,200,a}": 2,
        "usage_requests_total{,429,a}": 1,
        "usage_prompt_tokens_total{tiny,a}": 6,
        "usage_generation_tokens_total{tiny,a}": 4,
        "usage_cached_tokens_total{tiny,a}": 0,
    }
    logged = str([vars(record) for record in caplog.records])
    assert "'tenant': 'b'" in logged and "sk-" not in logged + str(scrape(router))


def test_a_tenants_usage_is_shown_only_to_it_and_to_the_operator(start):
    def shown_to(key):
        names = [name for name in scrape(of(router, key)) if name.startswith("usage_requests_total")]
        return [name[-2] for name in names]

    router = start({"metrics_key": "sk-metrics"}, a={}, b={})
    for tenant in "ab":
        of(router, tenant).post("/generate", {"text": "a"})
    router.settle()
    assert [*map(shown_to, [None, "wrong", "a", "metrics", "admin"])] == [[], [], ["a"], ["a", "b"], ["a", "b"]]
    assert [of(router, "metrics").call(path)[0] for path in ("/v1/models", "/cluster")] == [401, 401]


def test_a_changed_file_takes_effect_and_a_bad_one_does_not(router, write_keys, caplog):
    def statuses():
        return [of(router, each).call("/v1/models")[0] for each in "abc"]

    write_keys(b={}, c={})
    eventually(lambda: statuses() == [401, 200, 200])
    write_keys("tenants:\n  a:\n    keys: [sk-a]\n    sk-misplaced: 1\n")
    eventually(lambda: not scrape(router)["key_file_valid"] and "line 4: a tenant has no such field" in caplog.text)
    assert (statuses(), "sk-" in caplog.text) == ([401, 200, 200], False)
    caplog.clear()
    write_keys(a={})
    eventually(lambda: statuses() == [200, 401, 401] and scrape(router)["key_file_valid"])
