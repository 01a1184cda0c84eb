"""Formatting and parsing of hosts, ports and URLs."""

import ipaddress
import re

from kvrelay.protocol.errors import StartupError

_LABEL = r"[\w-]{1,63}"
_BASE_URL = re.compile(
    rf"https?://(\[(?P<ipv6>[^\]]+)\]|{_LABEL}(\.{_LABEL})*\.?)(:(?P<port>\d{{1,5}}))?(/[^\s?#]*)?", re.ASCII
)


def url(scheme: str, host: str, port: int | str) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def from_this_host(host: str) -> str:
    """The address at which a process on the same host reaches a server bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def http_url(typed: str) -> str:
    """A base URL from one as people type it: the scheme and a trailing slash are optional."""
    typed = typed.strip().rstrip("/")
    return typed if "://" in typed else f"http://{typed}"


def http_urls(typed: str, flag: str) -> list[str]:
    """The base URLs in the comma-separated value of `flag`, each once."""
    if "@" in typed:  # not quoted, as it may hold a password
        raise StartupError(f"{flag} takes URLs without a user or password")
    entries = [entry.strip() for entry in typed.split(",") if entry.strip()]
    for entry in entries or [typed]:
        if not _is_base_url(http_url(entry)):
            raise StartupError(f"{flag} takes URLs like http://host:port or http://[::1]:port, not {entry!r}")
    return list(dict.fromkeys(map(http_url, entries)))


def one_http_url(typed: str, flag: str) -> str:
    base, *others = http_urls(typed, flag)
    if others:
        raise StartupError(f"{flag} takes one URL")
    return base


def _is_base_url(text: str) -> bool:
    if not (parts := _BASE_URL.fullmatch(text)):
        return False
    try:
        ipaddress.IPv6Address(parts["ipv6"] or "::")
    except ValueError:
        return False
    return 0 < int(parts["port"] or 80) < 2**16
