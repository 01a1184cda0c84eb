"""`cache_salt` and `extra_key`: only requests that agree in both share cached pages."""

from hashlib import sha256
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta

from kvrelay.router.api.bodies import MAX_PROMPTS, per_prompt

_OneSalt = Annotated[str, Meta(max_length=1024)]
Salt = _OneSalt | Annotated[list[_OneSalt | None], Meta(max_length=MAX_PROMPTS)]  # for all prompts, or for each


class Salted(Protocol):
    cache_salt: Salt
    extra_key: Salt


def salts_of(body: Salted, prompts: int) -> list[str]:
    """Returns a digest of `cache_salt` and `extra_key` for each prompt. Only prompts that agree in both share KV pages.

    The nodes get a digest so that the client's own text goes no further.
    """
    if isinstance(body.cache_salt, str) and isinstance(body.extra_key, str):
        return [_salt_digest(body.cache_salt, body.extra_key)] * prompts
    salts, keys = per_prompt(body.cache_salt, prompts, "cache_salt"), per_prompt(body.extra_key, prompts, "extra_key")
    return [_salt_digest(salt or "", key or "") for salt, key in zip(salts, keys, strict=True)]


def _salt_digest(salt: str, key: str) -> str:
    return sha256(msgspec.json.encode([salt, key])).hexdigest() if salt or key else ""
