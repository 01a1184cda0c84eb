"""Signed requests: what goes over the wire, what the server takes, and peers of the last release."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import pytest
from aiohttp import web

from kvrelay.bootstrap import signatures
from kvrelay.bootstrap.server import BootstrapServer
from kvrelay.bootstrap.signatures import RequestSigner, SignatureError
from kvrelay.bootstrap.store import MemoryStore
from kvrelay.net.auth import NO_AUTH, ClusterAuth
from kvrelay.net.http import serving
from kvrelay.settings import TrustSettings
from tests.support import last_release
from tests.support.background import in_background
from tests.support.bootstrap import Member, Replica, node
from tests.support.cluster import Client, eventually

AUTH = ClusterAuth.from_settings(TrustSettings("sesame"))
UPGRADING = ClusterAuth.from_settings(TrustSettings("sesame", allow_bearer_token=True))


@asynccontextmanager
async def served(app):
    listener = socket.create_server(("127.0.0.1", 0))
    async with serving(app, listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def server(auth=AUTH):
    return served(BootstrapServer(MemoryStore(None), auth).app)


def proxy(target, seen, edit_reply=lambda body: body):
    """Serves `target` under /prefix, and notes each request."""

    async def forward(request):
        headers = {"Authorization": request.headers["Authorization"]}
        seen.append((request.method, request.raw_path.removeprefix("/prefix"), headers, await request.read()))
        async with aiohttp.request(request.method, target + seen[-1][1], headers=headers, data=seen[-1][3]) as reply:
            kept = {name: text for name, text in reply.headers.items() if name != "Content-Length"}
            return web.Response(status=reply.status, headers=kept, body=edit_reply(await reply.read()))

    app = web.Application()
    app.router.add_route("*", "/prefix/{rest:.*}", forward)
    return served(app)


def signed_session(url, auth=AUTH):
    return aiohttp.ClientSession(middlewares=[RequestSigner(auth, [url])])


async def status_of(url, method, path, headers, body):
    async with aiohttp.request(method, url + path, headers=headers, data=body) as reply:
        return reply.status


def test_no_request_holds_a_credential_or_works_twice():
    seen = []
    with in_background(server()) as (_, url), in_background(proxy(url, seen)) as (_, front):
        with Member(f"{front}/prefix", "a", auth=AUTH) as member:
            member.sees("a")
        assert {method for method, *_ in seen} == {"GET", "POST", "DELETE"}
        assert not [each for each in ("sesame", AUTH.token, AUTH.signing_key.hex()) if each in repr(seen)]
        assert {asyncio.run(status_of(url, *request)) for request in seen} == {401}


def test_a_signature_holds_only_for_its_own_request():
    async def statuses():
        async with server() as url, signed_session(url) as session:
            await session.get(f"{url}/nodes")  # for the challenge
            held, body = {}, msgspec.json.encode(node("a"))

            async def hold_back(request, _send):
                held["Authorization"] = request.headers["Authorization"]
                raise aiohttp.ClientError

            with pytest.raises(aiohttp.ClientError):
                await session.post(f"{url}/nodes", data=body, middlewares=[*session._middlewares, hold_back])
            changed = [("PUT", "/nodes", body), ("POST", "/models/m/nodes", body), ("POST", "/nodes", body + b" ")]
            requests = [*changed, ("POST", "/nodes", body)]
            return [await status_of(url, method, path, held, data) for method, path, data in requests]

    assert asyncio.run(statuses()) == [401, 401, 401, 204]


def test_a_changed_reply_is_not_believed():
    async def read():
        async with (
            server() as url,
            proxy(url, [], lambda body: body + b" ") as front,
            signed_session(f"{front}/prefix") as session,
        ):
            await session.get(f"{front}/prefix/nodes")

    with pytest.raises(SignatureError, match="not signed"):
        asyncio.run(read())


def test_a_client_follows_new_challenges_and_old_requests_stay_refused(monkeypatch):
    monkeypatch.setattr(signatures, "USES_PER_CHALLENGE", 2)

    async def statuses():
        seen = []
        async with server() as url, proxy(url, seen) as front, signed_session(f"{front}/prefix") as session:
            first = [(await session.get(f"{front}/prefix/nodes")).status for _ in range(9)]
            return first, len(seen), {await status_of(url, *request) for request in seen}

    assert asyncio.run(statuses()) == ([200] * 9, 10, {401})


@pytest.mark.parametrize("theirs", [NO_AUTH, ClusterAuth.from_settings(TrustSettings("other"))], ids=["none", "other"])
def test_a_server_with_another_secret_refuses_and_is_not_sent_the_token(theirs):
    async def read(seen):
        async with (
            server(theirs) as url,
            proxy(url, seen) as front,
            signed_session(f"{front}/prefix", UPGRADING) as session,
        ):
            return (await session.get(f"{front}/prefix/nodes")).status

    assert asyncio.run(read(seen := [])) == 401
    assert AUTH.token not in repr(seen)


@pytest.mark.parametrize(("auth", "status"), [(AUTH, 401), (UPGRADING, 200)], ids=["default", "upgrading"])
def test_the_last_releases_token_is_taken_only_if_it_is_allowed(auth, status):
    with in_background(server(auth)) as (_, url):
        assert asyncio.run(status_of(url, "GET", "/nodes", {"Authorization": f"Bearer {AUTH.token}"}, b"")) == status


def test_a_client_keeps_its_lease_through_the_upgrade_of_its_server(tmp_path, monkeypatch):
    async def read_by_default(url, seen):
        async with proxy(url, seen) as front, signed_session(f"{front}/prefix") as session:
            await session.get(f"{front}/prefix/nodes")

    with monkeypatch.context() as patch:
        patch.chdir(last_release.check_out(tmp_path))  # `python -m` looks here first
        old = Replica(cluster_secret="sesame")
    with old, Member(old.wait().url, "a", auth=UPGRADING) as member:
        member.sees("a")
        assert Client(old.port, admin_key=AUTH.token).status("/nodes") == 200
        with pytest.raises(SignatureError, match="needs --allow-bearer-token"):
            asyncio.run(read_by_default(old.url, seen := []))
        assert AUTH.token not in repr(seen)
        old.process.kill()
        old.process.wait()
        with Replica(old.port, cluster_secret="sesame") as new:
            with Member(new.wait().url, "b", auth=AUTH) as other:
                other.sees("a", "b")
                eventually(lambda: "b" in member.names)
            assert "a" not in member.dropped
