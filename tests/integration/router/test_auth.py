import logging
import socket

import openai
import pytest
from typer.testing import CliRunner

from kvrelay.cli import app
from kvrelay.net.http import healthy
from kvrelay.router.http.app import Route, RouteDoc
from kvrelay.router.http.responses import openai_error
from tests.support.cluster import Client, Component, eventually, free_port
from tests.support.router_harness import BODIES, reply_on, request_head

API_KEY, ADMIN_KEY = "sk-for-clients", "sk-for-admins"


@pytest.fixture
def router(start_router):
    return start_router(api_key=API_KEY, admin_key=ADMIN_KEY)


def call(router, key, path, body=None):
    router.headers = {"Authorization": f"Bearer {key}"} if key else {}
    return router.call(path, body)


@pytest.mark.parametrize("path", [*BODIES, "/v1/models"])
def test_a_client_route_takes_the_api_key_alone(router, path):
    for key in (None, ADMIN_KEY, API_KEY[:-1], API_KEY + "é"):
        status, reply = call(router, key, path, BODIES.get(path))
        assert (status, "sk-" in str(reply)) == (401, False)
        assert reply["error"]["type"] == ("Unauthorized" if path == "/generate" else "authentication_error")
    assert not router.node.submits
    assert call(router, API_KEY, path, BODIES.get(path))[0] == 200


def test_the_key_is_checked_before_the_body_comes(router):
    with router.raw(request_head("/generate", 100)) as line:
        reply = reply_on(line)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_probes_are_open_and_admin_routes_take_the_admin_key_alone(router):
    assert [call(router, None, path)[0] for path in ("/health", "/ready")] == [200, 200]
    for path, body, served in [
        ("/cluster", None, 200),
        ("/cluster/nodes/d/drain", {}, 202),
        ("/cluster/nodes/d/role", {"role": "decode"}, 200),
        ("/configure_logging", None, 200),
        ("/configure_logging", {}, 200),
        ("/v1/load_lora_adapter", {}, 400),
        ("/v1/unload_lora_adapter", {}, 400),
    ]:
        assert [call(router, key, path, body)[0] for key in (None, API_KEY, ADMIN_KEY)] == [401, 401, served]
    assert [call(router, key, "/flush_cache", body)[0] for key in (None, API_KEY) for body in (None, {})] == [401] * 4


def test_a_new_or_unknown_route_is_closed(start_router, monkeypatch):
    new = Route("GET", "/cluster/new", healthy, RouteDoc("Say nothing of auth"), errors=openai_error)
    monkeypatch.setattr("kvrelay.router.openai.models.routes", lambda _: [new])
    router = start_router(api_key=API_KEY)
    assert [call(router, key, "/cluster/new")[0] for key in (None, API_KEY)] == [401, 200]
    assert [call(router, key, "/health/more")[0] for key in (None, API_KEY)] == [401, 404]


def test_the_openai_client_knows_each_refusal(router):
    def chat(key):
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0, http_client=http) as client:
            return client.chat.completions.create(model="default", **BODIES["/v1/chat/completions"])

    assert chat(API_KEY).usage.completion_tokens == 2
    with pytest.raises(openai.AuthenticationError):
        chat("wrong")
    router.node.mode = "full"
    with pytest.raises(openai.RateLimitError):
        chat(API_KEY)


def test_a_key_in_a_broken_header_is_not_logged(router, caplog):
    caplog.set_level(logging.DEBUG)
    with router.raw(
        f"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {API_KEY}\0\r\n\r\n".encode()
    ) as line:
        assert reply_on(line).status == 400
    assert API_KEY not in caplog.text


def test_the_command_heeds_its_flags(chat_model):
    client, flags = Client(free_port()), {"model": chat_model, "api_key": API_KEY, "max_requests": 1}
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Component(
            "router", port=client.port, bootstrap=f"http://127.0.0.1:{silent.getsockname()[1]}", **flags
        ) as router,
    ):
        eventually(lambda: client.status("/health") == 200)
        assert [call(client, key, "/generate", {"text": "a"})[0] for key in (None, API_KEY)] == [401, 503]
        assert call(client, API_KEY, "/server_info")[1]["max_requests"] == 1
        assert [call(client, key, "/cluster")[0] for key in (None, API_KEY)] == [401, 200]
        assert API_KEY not in router.output()


def test_the_api_key_alone_guards_every_admin_route_and_opens_none_to_a_proxy(start_router):
    router = start_router(api_key=API_KEY)
    operations = call(router, API_KEY, "/openapi.json")[1]["paths"]
    guarded = [
        (path.format(id="d"), method.upper())
        for path, methods in operations.items()
        for method in methods
        if methods[method]["security"] == [{"admin-key": []}]
    ]
    assert ("/get_weights_by_name", "POST") in guarded
    for headers, status in [({}, 401), ({"Authorization": f"Bearer {API_KEY}", "X-Forwarded-For": "10.0.0.7"}, 403)]:
        router.headers = headers
        assert {router.call(path, method=method)[0] for path, method in guarded} == {status}
        assert router.call("/abort_request", {"abort_all": True})[0] == status
    shown = CliRunner().invoke(app, ["status", "--url", router.url, "--api-key", API_KEY], catch_exceptions=False)
    assert "ready" in shown.output
