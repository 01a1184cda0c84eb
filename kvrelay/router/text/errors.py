"""The refusal that a client can answer by shortening its prompt."""

from kvrelay.protocol.errors import RequestError


class PromptTooLong(RequestError):
    """The prompt, alone or with the new tokens that are asked for, has more tokens than a sequence may."""
