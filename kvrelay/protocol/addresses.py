"""How hosts and ports are written down."""

import ipaddress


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
