"""Tells which tensor or module a saved name means."""

import re

_WRAPPERS = re.compile(r"^((language_|text_)?model\.)*")


def bare(name: str) -> str:
    """A model may be saved without a head, and so without its prefix, or as the text model of a larger one."""
    return _WRAPPERS.sub("", name)
