"""`cache_salt` and `extra_key`: only requests that agree in both share cached pages."""

from hashlib import sha256
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api.bodies import MAX_PROMPTS

_One = Annotated[str, Meta(max_length=1024)]
Salt = _One | Annotated[list[_One | None], Meta(max_length=MAX_PROMPTS)]  # for all prompts, or for each


class Salted(Protocol):
    cache_salt: Salt
    extra_key: Salt


def salts_of(body: Salted, prompts: int) -> list[str]:
    """What the nodes get for each prompt: a digest, so that the client's own words go no further."""
    if isinstance(body.cache_salt, str) and isinstance(body.extra_key, str):
        return [_joined(body.cache_salt, body.extra_key)] * prompts
    return [*map(_joined, _each(body.cache_salt, prompts, "cache_salt"), _each(body.extra_key, prompts, "extra_key"))]


def _joined(salt: str, key: str) -> str:
    return sha256(msgspec.json.encode([salt, key])).hexdigest() if salt or key else ""


def _each(value: Salt, prompts: int, name: str) -> list[str]:
    if isinstance(value, str):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return [each or "" for each in value]
