"""Validates an API key for use in an HTTP header."""

from kvrelay.protocol.errors import StartupError


def bearer_token(given: str | None, flag: str) -> str | None:
    """The key without surrounding whitespace, such as the line break of a file. A router strips its own likewise."""
    if not given:
        return None
    if not ((key := given.strip()) and key.isprintable()):
        raise StartupError(f"{flag} takes one line of text")
    return key
