"""Signed requests to the bootstrap server, so that nothing which is overheard can be used again.

The server hands out a random challenge. A request carries an HMAC of that challenge, a nonce and its own contents, and
the server takes each signature once. A reply carries an HMAC of the request's signature and its own contents. No clocks
are compared.

The last release sent a bearer token instead. With `--allow-bearer-token`, both ends use that token with a peer of that
release, and only with such a peer.
"""

import hmac
import logging
import secrets
from collections.abc import Iterable, Mapping
from http import HTTPStatus

import aiohttp
import msgspec
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, web
from aiohttp.typedefs import Handler
from yarl import URL

from kvrelay.net.auth import ClusterAuth
from kvrelay.net.http import has_bearer_token, is_same_secret

log = logging.getLogger(__name__)

USES_PER_CHALLENGE = 2**14  # the server remembers the signatures of two challenges

_SCHEME = "Kvrelay"
_CHALLENGE_HEADER = "Kvrelay-Challenge"
_SIGNATURE_HEADER = "Reply-Signature"
_REFUSAL = "the bootstrap server has another --cluster-secret"  # in the last release's words, which clients look for


class SignatureError(aiohttp.ClientError):
    """The server has not proved that it knows the secret."""


def _sign(key: bytes, *parts: object) -> str:
    return hmac.digest(key, msgspec.msgpack.encode(parts), "sha256").hex()


def _request_signature(key: bytes, challenge: str, nonce: str, method: str, path: str, body: bytes) -> str:
    texts = (text.encode(errors="surrogateescape") for text in (challenge, nonce, method, path))
    return _sign(key, "request", *texts, body)


def _reply_signature(key: bytes, request_signature: str, status: int, headers: Mapping[str, str], body: bytes) -> str:
    """It covers only our own headers, as a proxy may change others."""
    ours = (f"{name.lower()}:{text}" for name, text in headers.items() if name.lower().startswith("kvrelay-"))
    lines = sorted(line.encode(errors="surrogateescape") for line in ours)
    return _sign(key, "reply", request_signature, status, lines, body)


class SignatureVerifier:
    """The server's side."""

    def __init__(self, auth: ClusterAuth) -> None:
        self._auth = auth
        self._challenge = secrets.token_hex(16)
        self._used = {self._challenge: set[str]()}  # signatures, for the current challenge and the one before
        self._has_warned = False

    async def serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Runs the handler for a request that knows the secret, and signs its reply."""
        if self._has_token(request):
            return await handler(request)
        signature = await self._verify(request)
        response = await handler(request)
        assert isinstance(response, web.Response) and isinstance(response.body, bytes | None)
        response.headers[_CHALLENGE_HEADER] = self._challenge
        response.headers[_SIGNATURE_HEADER] = _reply_signature(
            self._auth.signing_key, signature, response.status, response.headers, response.body or b""
        )
        return response

    def _has_token(self, request: web.Request) -> bool:
        """Without a secret the token is empty. A client that has a secret is then refused: it could reach no node."""
        if not has_bearer_token(request, self._auth.token):
            return False
        is_taken = self._auth.allows_token or not self._auth.token
        if self._auth.token and not self._has_warned:
            self._has_warned = True
            advice = "upgrade it" if is_taken else "it is refused without --allow-bearer-token"
            log.warning("%s sends the last release's bearer token; %s", request.remote, advice)
        return is_taken

    async def _verify(self, request: web.Request) -> str:
        """Returns the request's signature, and uses it up."""
        match request.headers.get("Authorization", "").split():
            case [scheme, challenge, nonce, given] if scheme == _SCHEME and challenge in self._used:
                key, body = self._auth.signing_key, await request.read()
                signature = _request_signature(key, challenge, nonce, request.method, request.raw_path, body)
                if key and is_same_secret(signature, given) and self._use(challenge, signature):
                    return signature
        raise web.HTTPUnauthorized(text=_REFUSAL, headers={_CHALLENGE_HEADER: self._challenge})

    def _use(self, challenge: str, signature: str) -> bool:
        used = self._used.get(challenge)  # it may have been replaced while the body arrived
        if used is None or signature in used:
            return False
        used.add(signature)
        if len(used) >= USES_PER_CHALLENGE:
            last, self._challenge = self._challenge, secrets.token_hex(16)
            self._used = {last: self._used[last], self._challenge: set()}
        return True


class RequestSigner:
    """The client's side, as a middleware of aiohttp."""

    def __init__(self, auth: ClusterAuth, servers: Iterable[str]) -> None:
        """A path in one of the `servers`' URLs is a proxy's, so the server does not see it and it is not signed."""
        self._auth = auth
        self._challenges = {f"{URL(server)}".rstrip("/"): "none" for server in servers}  # the last from each
        self._has_warned = False

    async def __call__(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        server = max((each for each in self._challenges if str(request.url).startswith(f"{each}/")), key=len)
        challenge = self._challenges[server]
        response = await self._send_signed(request, send, server)
        if response.status != HTTPStatus.UNAUTHORIZED:
            return response
        if _CHALLENGE_HEADER in response.headers:
            is_outdated = response.headers[_CHALLENGE_HEADER] != challenge
            return await self._send_signed(request, send, server) if is_outdated else response
        if await response.read() == _REFUSAL.encode():
            return await self._send_token(request, send, server)
        return response

    async def _send_signed(self, request: ClientRequest, send: ClientHandlerType, server: str) -> ClientResponse:
        key, challenge, nonce = self._auth.signing_key, self._challenges[server], secrets.token_hex(16)
        body = await request.body.as_bytes() if isinstance(request.body, aiohttp.Payload) else b""
        path = str(request.url).removeprefix(server)
        signature = _request_signature(key, challenge, nonce, request.method, path, body)
        request.headers["Authorization"] = f"{_SCHEME} {challenge} {nonce} {signature}"
        response = await send(request)
        expected = _reply_signature(key, signature, response.status, response.headers, await response.read())
        if response.ok and not is_same_secret(expected, response.headers.get(_SIGNATURE_HEADER, "")):
            raise SignatureError("its reply is not signed with our --cluster-secret")
        if (offered := response.headers.get(_CHALLENGE_HEADER, "")).isalnum():
            self._challenges[server] = offered
        return response

    async def _send_token(self, request: ClientRequest, send: ClientHandlerType, server: str) -> ClientResponse:
        """Each request tries a signature first, so the token is not sent once more after the server's upgrade."""
        if not self._auth.allows_token:
            raise SignatureError("it takes only the last release's bearer token, which needs --allow-bearer-token")
        if not self._has_warned:
            self._has_warned = True
            log.warning("the bootstrap server at %s takes only the last release's bearer token; upgrade it", server)
        request.headers["Authorization"] = f"Bearer {self._auth.token}"
        return await send(request)
