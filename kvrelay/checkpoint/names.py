"""Tells which tensor or module a saved name means."""

import re

_WRAPPERS = re.compile(r"^((language_|text_)?model\.)*")


def bare(name: str) -> str:
    """A tensor's or a module's name without the prefixes that depend on how the model was saved.

    A model may be saved without a head, and so without `model.`, or as the text model of a multimodal one.
    """
    return _WRAPPERS.sub("", name)
