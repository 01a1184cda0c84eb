"""What the bodies of OpenAI's generating routes share."""

from typing import Literal

from msgspec import Struct

from kvrelay.protocol.messages import Priority
from kvrelay.router.api import bodies, other_servers
from kvrelay.router.api.model_names import LoraPath
from kvrelay.router.api.salts import Salt
from kvrelay.router.media.items import NO_MEDIA
from kvrelay.router.requests.options import Options

UNSUPPORTED: bodies.Unsupported = {**other_servers.OPENAI, **NO_MEDIA}  # a chat has its media in `content`


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(Options, kw_only=True):
    """The fields that the chat and completions APIs share."""

    model: str | None = None
    lora_path: LoraPath = ""
    priority: Priority = 0
    cache_salt: Salt = ""
    extra_key: Salt = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    return_hidden_states: bool | Literal["last"] = False  # the last either way

    def token_limit(self, default: int | None) -> int | None:
        for name in ("max_completion_tokens", "max_tokens"):
            if getattr(self, name) is not None:
                return bodies.token_limit(getattr(self, name), name)
        return default
