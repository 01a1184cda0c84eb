"""Cuts a stream of text at the first stop string or pattern, and never lets a fragment of one through."""

from typing import Protocol

from kvrelay.router.text.patterns import Patterns

LOOKBEHIND = 256  # characters already sent that a pattern can still see


class Stops(Protocol):
    """The filter that a choice's text passes through, one delta at a time."""

    @property
    def matched(self) -> str | None:
        """The stop string or pattern that has ended the text."""

    def push(self, text: str) -> str: ...

    def end(self, text: str) -> str: ...


class StopStrings:
    """Cuts a text stream at the first stop string or pattern. Holds back any text that could be the start of one."""

    def __init__(self, stops: list[str], patterns: Patterns | None = None, keep: bool = False) -> None:
        """With `keep`, the match stays in the output."""
        self.matched: str | None = None
        self.held = ""  # the end of the text, while it could be the start of a match
        self._stops, self._patterns, self._keep = stops, patterns, keep
        self._sent = ""

    def push(self, text: str) -> str:
        """Adds text, and returns what is now safe to send."""
        if not (text and (self._stops or self._patterns)):
            return text
        text = self.held + text
        found = [(at, at + len(stop), stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        end = len(text)
        if self._patterns:
            behind = len(self._sent)
            matches, undecided = self._patterns.search(self._sent + text, behind)
            found += [(start - behind, after - behind, pattern) for start, after, pattern in matches]
            end = undecided - behind
        if found:
            start, after, self.matched = min(found)
            self.held = ""
            return text[: after if self._keep else start]
        for stop in self._stops:
            at = text.find(stop[0], max(0, len(text) - len(stop)), end)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, end)
            end = end if at < 0 else at
        if self._patterns:
            self._sent = (self._sent + text[:end])[-LOOKBEHIND:]
        self.held = text[end:]
        return text[:end]

    def end(self, text: str) -> str:
        """Adds the last text, and returns all that is left to send."""
        return self.push(text) + self.held
