"""Requests as a browser sends them for other sites' pages, and as programs and proxies send them."""

import json
import socket

import pytest
from aiohttp.test_utils import make_mocked_request

from kvrelay.bootstrap.server import BootstrapServer
from kvrelay.bootstrap.store import MemoryStore
from kvrelay.net.auth import NO_AUTH
from kvrelay.net.http import check_host, parse_allowed_hosts, serving
from kvrelay.protocol.errors import OperatorError, RequestError
from tests.support.background import in_background
from tests.support.cluster import Client
from tests.support.router_harness import reply_on

REBOUND = {"Host": "evil.example:8000", "Origin": "http://evil.example:8000"}
OTHER_SITES = [
    REBOUND,
    REBOUND | {"Sec-Fetch-Site": "same-origin"},
    {"Host": "evil.example:8000"},  # a GET after rebinding has no other mark
    {"Host": "localhost.evil.example"},
    {"Host": "127.0.0.1.evil.example"},
    {"Host": "evil", "Origin": "http://evil"},
    {"Origin": "https://evil.example"},
    {"Origin": "null"},
    {"Origin": ""},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "http://localhost:1", "Host": "localhost:8000"},
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site"},
]
DIRECT = [
    {},
    {"Host": "LocalHost:9000"},  # through `ssh -L` or `kubectl port-forward`
    {"Host": "[::1]:8000", "Origin": "http://[::1]:8000", "Referer": "http://[::1]:8000/dashboard"},
    {"Sec-Fetch-Site": "none"},
    {"Sec-Fetch-Mode": "cors"},  # Node's `fetch`
]
INDIRECT = [
    {"Host": "upstream"},
    {"Host": "10.0.0.7:8000"},
    {"Host": "0.0.0.0:8000"},
    {"Referer": "http://evil.example/"},
    {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},  # the dashboard, if a proxy rewrites `Host`
    *({name: "10.0.0.7"} for name in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Via")),
    {"CF-Connecting-IP": "10.0.0.7"},
]


def status(client, headers, path, body=None, method=None):
    client.headers = headers
    with client.open(path, body, method) as reply:
        return reply.status


def client_and_admin(router, headers):
    return status(router, headers, "/generate", {"text": "a"}), status(router, headers, "/cluster")


def test_no_route_but_the_probes_serves_another_sites_page(router):
    for path, method in router.operations():
        for headers in OTHER_SITES:
            is_open = path in ("/health", "/ready") or (
                path.startswith("/dashboard") and "evil" not in str(headers.get("Host"))
            )
            asked = path.format(id="d", file="main.js")
            assert status(router, headers, asked, method=method) == (200 if is_open else 403), (path, headers)
    assert router.node.submits == router.node.asked == []


def test_without_a_key_clients_may_come_through_a_proxy_but_admins_may_not(router):
    for headers in DIRECT:
        assert client_and_admin(router, headers) == (200, 200), headers
    for headers in INDIRECT:
        assert client_and_admin(router, headers) == (200, 403), headers
        assert status(router, headers, "/abort_request", {"abort_all": True}) == 403
    with router.raw(b"GET /cluster HTTP/1.0\r\nHost: 127.0.0.1:8000\r\n\r\n") as line:
        assert "through a proxy" in json.load(reply_on(line))["error"]["message"]


def test_allowed_hosts_open_client_routes_alone(start_router):
    router = start_router(allowed_hosts="llm.example, App.Example")
    for headers in [{"Host": "llm.example"}, {"Origin": "https://app.example:8443", "Sec-Fetch-Site": "cross-site"}]:
        assert client_and_admin(router, headers) == (200, 403)
    assert client_and_admin(router, {"Host": "llm.example", "Origin": "https://evil.example"}) == (403, 403)
    for typed in ("*", "https://llm.example", "llm.example:443"):
        with pytest.raises(OperatorError, match="--allowed-hosts"):
            parse_allowed_hosts(typed)


def test_a_key_is_enough_from_anywhere(start_router):
    keyed, half_open = start_router(api_key="client", admin_key="admin"), start_router(admin_key="admin")
    for headers in (REBOUND, {"Origin": "null", "Via": "proxy"}):
        assert client_and_admin(keyed, headers | {"Authorization": "Bearer client"}) == (200, 401)
        assert client_and_admin(keyed, headers | {"Authorization": "Bearer admin"}) == (401, 200)
        assert client_and_admin(half_open, headers | {"Authorization": "Bearer admin"}) == (200, 200)
        assert client_and_admin(half_open, headers | {"Authorization": "Bearer guess"}) == (403, 401)


def test_off_loopback_any_name_is_served_but_not_to_a_rebound_page():
    check_host(make_mocked_request("POST", "/", {"Host": "router.default.svc"}), on_loopback=False)
    check_host(make_mocked_request("POST", "/", {"Host": "10.0.0.7", "Origin": "http://10.0.0.7"}), on_loopback=False)
    with pytest.raises(RequestError, match="--allowed-hosts"):
        check_host(make_mocked_request("POST", "/", REBOUND), on_loopback=False)


@pytest.mark.parametrize("path", ["/nodes", "/metrics"])
def test_the_other_servers_have_the_same_guard(path):
    app = BootstrapServer(MemoryStore(), NO_AUTH).app
    with socket.create_server(("127.0.0.1", 0)) as listener, in_background(serving(app, listener)):
        client = Client(listener.getsockname()[1])
        for headers in OTHER_SITES:
            assert (status(client, headers, path), status(client, headers, "/health")) == (403, 200), headers
            assert status(client, headers, "/wishes", {"version": 1}, "PUT") == 403
        assert {status(client, headers, path) for headers in DIRECT} == {200}
