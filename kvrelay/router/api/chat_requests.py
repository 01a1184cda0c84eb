"""The body of a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvrelay.protocol.errors import RequestError
from kvrelay.router.api import bodies, openai_requests

MAX_MESSAGES = 4096

UNSUPPORTED: bodies.Unsupported = openai_requests.UNSUPPORTED


class TextPart(Struct):
    type: Literal["text"]
    text: str


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls:
            raise RequestError("`tool_calls` is not supported")
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role} message needs `content`")
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message = {"role": "system" if self.role == "developer" else self.role, "content": text or ""}
        return message | ({"name": self.name} if self.name else {})


class ChatRequest(openai_requests.Request, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
