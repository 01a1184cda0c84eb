"""Calls etcd's v3 JSON gateway, one member at a time, with TLS and credentials."""

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
import msgspec

from kvrelay.bootstrap.settings import EtcdSettings
from kvrelay.bootstrap.store import StoreAway
from kvrelay.protocol.addresses import http_urls
from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

Json = dict[str, Any]

# gRPC's status codes
_INVALID_ARGUMENT, NOT_FOUND, _PERMISSION_DENIED, FAILED_PRECONDITION, _UNAUTHENTICATED = 3, 5, 7, 9, 16
_DENIALS = (_INVALID_ARGUMENT, _PERMISSION_DENIED, _UNAUTHENTICATED)

_CALL_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=1, sock_read=1)
_LOGIN_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=1, sock_read=3)  # etcd hashes the password, slowly by design
_STREAM_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=1)


class EtcdError(StoreAway):
    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class Denied(EtcdError):
    """An error that a retry will not fix: the certificates, the credentials or the URL are wrong."""


class Gateway:
    """A client of etcd's v3 JSON gateway, with TLS and credentials. It talks to one member at a time."""

    def __init__(self, settings: EtcdSettings) -> None:
        self._urls = deque(http_urls(settings.etcd or "", "--etcd"))
        if (settings.etcd_ca or settings.etcd_cert) and not all(url.startswith("https:") for url in self._urls):
            raise StartupError("--etcd-ca and --etcd-cert need https:// URLs in --etcd")
        self._tls = _tls_context(settings)
        self._credentials = settings.etcd_user and {"name": settings.etcd_user, "password": settings.etcd_password}
        self._token: str | None = None  # empty where etcd wants none
        self._logging_in = asyncio.Lock()
        self._session: aiohttp.ClientSession

    @property
    def url(self) -> str:
        return self._urls[0]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """The context for calls. The next one talks to the next member, with a new token."""
        connector = aiohttp.TCPConnector(ssl=self._tls, use_dns_cache=False)
        try:
            async with aiohttp.ClientSession(connector=connector) as self._session:
                yield
        finally:
            self._urls.rotate(-1)
            self._token = None

    async def call(self, path: str, body: Json, unless: int | None = None) -> Json:
        """Makes one call. An error with the gRPC code `unless` gives an empty reply."""
        headers = await self._authorization()
        try:
            return await self._post(path, body, headers, unless)
        except Denied:
            if not self._credentials:
                raise
        # The token has expired, or etcd's users have changed since it was issued.
        if self._token == headers.get("Authorization", ""):
            self._token = None
        return await self._post(path, body, await self._authorization(), unless)

    async def stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        headers, pending = await self._authorization(), b""
        with _as_etcd_errors():
            async with self._request(path, body, headers, _STREAM_TIMEOUT) as response:
                async for chunk in response.content.iter_any():  # aiohttp's own lines have a length limit
                    *lines, pending = (pending + chunk).split(b"\n")
                    for line in filter(None, lines):
                        yield _parse_reply(response.status, line)

    async def _authorization(self) -> dict[str, str]:
        async with self._logging_in:
            if self._credentials and self._token is None:
                answer = await self._post(
                    "auth/authenticate", self._credentials, {}, FAILED_PRECONDITION, _LOGIN_TIMEOUT
                )
                self._token = answer.get("token", "")
                if not self._token:
                    log.warning("etcd at %s has authentication turned off", self.url)
        return {"Authorization": self._token} if self._token else {}

    async def _post(
        self,
        path: str,
        body: Json,
        headers: dict[str, str],
        unless: int | None,
        limit: aiohttp.ClientTimeout = _CALL_TIMEOUT,
    ) -> Json:
        try:
            with _as_etcd_errors():
                async with self._request(path, body, headers, limit) as response:
                    return _parse_reply(response.status, await response.read())
        except EtcdError as error:
            if unless is None or error.code != unless:
                raise
            return {}

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json, headers: dict[str, str], limit: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise EtcdError("the connection was given up")
        url, data = f"{self.url}/v3/{path}", msgspec.json.encode(body)  # bytes become base64, as etcd wants them
        async with self._session.post(url, data=data, headers=headers, timeout=limit, allow_redirects=False) as reply:
            yield reply


def _parse_reply(status: int, body: bytes) -> Json:
    """Parses both of the gateway's shapes: a plain reply, and a stream's, which is wrapped in `result` or `error`."""
    try:
        answer = msgspec.json.decode(body, type=Json)
    except ValueError:
        if status == 404:  # etcd 3.4 leaves it off when it is given a configuration file
            raise Denied("HTTP 404: it is not etcd, or lacks `enable-grpc-gateway: true`") from None
        kind = Denied if status < 500 else EtcdError
        raise kind(f"HTTP {status}: {body[:200].decode(errors='replace').strip()!r}") from None
    if status == 200 and "error" not in answer:
        result: Json = answer.get("result", answer)
        return result
    error = answer["error"] if isinstance(answer.get("error"), dict) else answer
    code = error.get("code", error.get("grpc_code"))
    raise (Denied if code in _DENIALS else EtcdError)(error.get("message") or f"HTTP {status}", code)


@contextmanager
def _as_etcd_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise EtcdError("it does not answer") from error
    except (aiohttp.ClientError, OSError) as error:
        cause: BaseException | None = error
        while cause and type(cause) not in (ssl.SSLError, ssl.SSLCertVerificationError):
            cause = cause.__cause__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise Denied(f"its certificate is not trusted (see --etcd-ca): {cause.verify_message}") from error
        if isinstance(cause, ssl.SSLError) and "EOF" not in str(cause.reason):
            raise Denied(f"TLS failed (see the URL's scheme and --etcd-cert): {cause.reason}") from error
        raise EtcdError(str(error) or repr(error)) from error


def _tls_context(settings: EtcdSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.etcd_ca)
    except OSError as error:
        raise StartupError(f"cannot load --etcd-ca {settings.etcd_ca}: {error.strerror}") from error
    if settings.etcd_cert:
        try:
            context.load_cert_chain(settings.etcd_cert, settings.etcd_key, password="")  # or OpenSSL would prompt
        except OSError as error:
            files = f"--etcd-cert {settings.etcd_cert} with the key in {settings.etcd_key or settings.etcd_cert}"
            cause = "they are no matching, unencrypted PEM pair" if isinstance(error, ssl.SSLError) else error.strerror
            raise StartupError(f"cannot load {files}: {cause}") from error
    return context
