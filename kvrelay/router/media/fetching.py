"""Fetches a medium from a host that the operator has listed."""

import asyncio
from collections.abc import Callable

import aiohttp
from yarl import URL

from kvrelay.protocol.errors import StartupError
from kvrelay.router.media.jobs import Unfit

FETCH_SECONDS = 10
MAX_REDIRECTS = 3

_REDIRECTS = 301, 302, 303, 307, 308


class Fetcher:
    """Downloads media from the hosts in --media-hosts. Uses no proxy, credentials, cookies or decompression."""

    def __init__(self, hosts: str | None) -> None:
        self._allowed = {
            endpoint for entry in (hosts or "").replace(",", " ").split() for endpoint in _parse_host(entry)
        }

    async def fetch(self, address: str, on_bytes: Callable[[int], None]) -> bytes:
        """The file at a URL. `on_bytes` is called with the size of each chunk, and raises to stop the download."""
        try:
            url = self._checked(URL(address))
            async with asyncio.timeout(FETCH_SECONDS), _client_session() as session:
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await _read_body(reply, on_bytes)
                        url = self._checked(url.join(URL(reply.headers["Location"])), "redirects to")
        except TimeoutError:
            raise Unfit(f"did not arrive within {FETCH_SECONDS} seconds") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:  # their texts can quote what the host has said
            raise Unfit(f"cannot be fetched: {type(error).__name__}") from None
        raise Unfit(f"redirects over {MAX_REDIRECTS} times")

    def _checked(self, url: URL, verb: str = "is") -> URL:
        """The URL, if it is allowed. The same object is then fetched, so that no two parsers can disagree about it."""
        if url.scheme not in ("http", "https") or url.raw_user or url.raw_password:
            raise Unfit(f"{verb} a URL that is not http or https, or has a user; local paths are never read")
        if (url.raw_host, url.port) not in self._allowed:
            raise Unfit(f"{verb} a URL whose host is not in the router's --media-hosts; send a data URL")
        return url


def _parse_host(entry: str) -> list[tuple[str, int]]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and not set(entry) & set("/*@?#"):
            return [(url.raw_host, port) for port in ([url.explicit_port] if url.explicit_port else [80, 443])]
    except ValueError:
        pass
    raise StartupError(f"--media-hosts takes HOST or HOST:PORT, without scheme, path or wildcard, not {entry!r}")


def _client_session() -> aiohttp.ClientSession:
    headers = {"Accept-Encoding": "identity"}
    return aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), headers=headers, auto_decompress=False)


async def _read_body(reply: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise Unfit(f"cannot be fetched: its host answers {reply.status}")
    parts = []
    async for part in reply.content.iter_any():
        on_bytes(len(part))
        parts.append(part)
    return b"".join(parts)
