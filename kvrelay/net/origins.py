"""Checks of `Host` and `Origin`, which keep other sites' pages in a browser away from a server that has no key.

Such a page can send a form or a `fetch` to any address (cross-site request forgery). If its owner points the site's
name at this host, it can also read the replies (DNS rebinding). Programs send none of the headers that mark a page.
"""

import ipaddress
import re
import socket
from collections.abc import Container
from functools import lru_cache
from http import HTTPStatus

from aiohttp import HttpVersion11, web

from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import RequestError, StartupError

PROBE_PATHS = "/health", "/ready", "/started"  # they show nothing, and load balancers send them any `Host`

_FORWARDING_HEADER = re.compile(r"(x-)?(forwarded|original-forwarded|envoy)(-.+)?|via|.*(real|client|connecting)-ip")


def parse_allowed_hosts(text: str | None) -> frozenset[str]:
    """The names in `--allowed-hosts`."""
    names = frozenset(filter(None, (name.strip().lower().removesuffix(".") for name in (text or "").split(","))))
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise StartupError(f"--allowed-hosts takes names without a scheme, port or wildcard, not {name!r}")
    return names


def check_host(request: web.Request, on_loopback: bool, allowed: Container[str] = ()) -> None:
    """Refuses a `Host` that another site may have pointed at this server.

    A server that is not on loopback has names that it cannot know, so it checks only requests that have an `Origin`.
    A name without a dot, such as a proxy's name for its upstream, cannot be registered.
    """
    name = _host_name(request.headers.get("Host", ""))
    if is_own_name(name) or name in allowed:
        return
    if "Origin" in request.headers or (on_loopback and "." in name):
        raise _forbidden(f"the `Host` {name[:200]!r} may be another site's; a router needs it in --allowed-hosts")


def check_origin(request: web.Request, allowed: Container[str] = ()) -> None:
    """Refuses a request from a page of another origin. Another port of the same host is another origin."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site == "same-origin" or (origin is None and site in (None, "none")):
        return
    if origin is None or not (_is_same_origin(request, origin) or _host_name(_authority(origin)) in allowed):
        raise _forbidden("another site's page is not served without a key; a router needs its name in --allowed-hosts")


def is_direct(request: web.Request) -> bool:
    """Whether a request to a loopback address shows no sign of a proxy, or of a page that is not the server's own.

    Browsers mark a cross-site GET only if it names a loopback address, so any other `Host` counts against it, even
    0.0.0.0. So does HTTP/1.0, which is the only sign of an nginx that is left at its defaults.
    """
    headers = request.headers
    return (
        is_loopback(_host_name(headers.get("Host", "")))
        and request.version >= HttpVersion11
        and headers.get("Sec-Fetch-Site") in (None, "none", "same-origin")
        and all(_is_same_origin(request, headers[name]) for name in ("Origin", "Referer") if name in headers)
        and not any(_FORWARDING_HEADER.fullmatch(name.lower()) for name in headers)
    )


@lru_cache(256)
def is_own_name(name: str) -> bool:
    """Whether the name is an IP address or one of this host's, which no other site can have."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname().lower()) or name.endswith(".localhost")
    return True


def _host_name(authority: str) -> str:
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().removesuffix(".")


def _authority(url: str) -> str:
    """The host and port of a URL. `Origin: null` has none."""
    return url.partition("://")[2].partition("/")[0].lower()


def _is_same_origin(request: web.Request, url: str) -> bool:
    """The scheme is not compared, as a proxy may have ended TLS."""
    return _authority(url) == request.headers.get("Host", "").lower() != ""


def _forbidden(cause: str) -> RequestError:
    return RequestError(cause, HTTPStatus.FORBIDDEN)
