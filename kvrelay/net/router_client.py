"""Reads a router's `/cluster`, for the CLI and the benchmarks."""

import ssl
from typing import Any

import aiohttp

from kvrelay.protocol.errors import StartupError

_TIMEOUT = aiohttp.ClientTimeout(5)


async def read_cluster(url: str, admin_key: str | None = None, tls: ssl.SSLContext | None = None) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
    try:
        async with aiohttp.request(
            "GET", f"{url}/cluster", headers=headers, timeout=_TIMEOUT, ssl=tls or True
        ) as reply:
            body: dict[str, Any] = await reply.json()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"no kvrelay router answers at {url}: {str(error) or 'timed out'}") from error
    if not reply.ok:
        raise StartupError(f"{url}/cluster answered {reply.status}: {body.get('error', body)}")
    return body
