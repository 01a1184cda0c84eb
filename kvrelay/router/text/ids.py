"""A prompt of token ids that is still JSON: decoded all at once, a large batch would stall every stream."""

from dataclasses import dataclass

import msgspec

from kvrelay.protocol.errors import MalformedRequest, PromptTooLong


@dataclass(frozen=True, slots=True)
class Ids:
    """A prompt of token ids, still as undecoded JSON: decoding a large batch all at once would stall every stream."""

    json: msgspec.Raw
    field: str  # its name in the request body, for errors

    def __len__(self) -> int:
        """The size of the JSON in characters."""
        return len(self.json)

    def decode(self, limit: int) -> list[int]:
        text = bytes(self.json)
        if (count := text.count(b",") + 1) > limit:
            raise PromptTooLong(f"a prompt of {count} ids cannot fit the limit of {limit} tokens")
        try:
            return msgspec.json.decode(text, type=list[int], strict=b'"' in text)  # takes 2.0, but not "2"
        except ValueError as error:
            raise MalformedRequest(f"`{self.field}`: {error}") from None
