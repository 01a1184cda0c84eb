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
    """It uses no proxy, sends no credentials, keeps no cookies and inflates nothing."""

    def __init__(self, hosts: str | None) -> None:
        self._allowed = {place for entry in (hosts or "").replace(",", " ").split() for place in _places(entry)}

    async def fetch(self, address: str, on_bytes: Callable[[int], None]) -> bytes:
        """`on_bytes` hears of each part as it comes, and raises when it is too much."""
        try:
            url = self._checked(URL(address))
            async with asyncio.timeout(FETCH_SECONDS), _session() as session:
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await _body(reply, on_bytes)
                        url = self._checked(url.join(URL(reply.headers["Location"])), "redirects to")
        except TimeoutError:
            raise Unfit(f"did not arrive within {FETCH_SECONDS} seconds") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:  # their texts can quote what the host has said
            raise Unfit(f"cannot be fetched: {type(error).__name__}") from None
        raise Unfit(f"redirects over {MAX_REDIRECTS} times")

    def _checked(self, url: URL, verb: str = "is") -> URL:
        """The very object that is checked is then dialled, so no two parsers can disagree."""
        if url.scheme not in ("http", "https") or url.raw_user or url.raw_password:
            raise Unfit(f"{verb} a URL that is not http or https, or has a user; local paths are never read")
        if (url.raw_host, url.port) not in self._allowed:
            raise Unfit(f"{verb} a URL whose host is not in the router's --media-hosts; send a data URL")
        return url


def _places(entry: str) -> list[tuple[str, int]]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and not set(entry) & set("/*@?#"):
            return [(url.raw_host, port) for port in ([url.explicit_port] if url.explicit_port else [80, 443])]
    except ValueError:
        pass
    raise StartupError(f"--media-hosts takes HOST or HOST:PORT, without scheme, path or wildcard, not {entry!r}")


def _session() -> aiohttp.ClientSession:
    headers = {"Accept-Encoding": "identity"}
    return aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), headers=headers, auto_decompress=False)


async def _body(reply: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise Unfit(f"cannot be fetched: its host answers {reply.status}")
    parts = []
    async for part in reply.content.iter_any():
        on_bytes(len(part))
        parts.append(part)
    return b"".join(parts)
