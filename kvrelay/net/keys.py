"""Makes a key, as people give it, fit for an HTTP header."""

from kvrelay.protocol.errors import StartupError


def bearer_token(typed: str | None, flag: str) -> str | None:
    """A key that was read from a file ends in a line break. A router strips its own likewise."""
    if not typed:
        return None
    if not ((key := typed.strip()) and key.isprintable()):
        raise StartupError(f"{flag} takes one line of text")
    return key
