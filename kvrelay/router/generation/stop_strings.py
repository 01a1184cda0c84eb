"""Stop strings and `stop_regex`: cuts a text stream at the first match, and never lets a part of one through."""

import re
import time
from functools import lru_cache
from typing import Protocol

import regex

from kvrelay.protocol.errors import RequestError

LOOKBEHIND = 256  # characters already sent that a pattern can still see
MAX_UNROLLED = 2**14  # the compiler writes out every repetition that a match must have
BURST_SECONDS = 0.02
SECONDS_PER_TOKEN = 0.00025

_REPEAT = re.compile(r"([)}]?)(?:\+|\{(\d+))")
_FLAGS = re.compile(r"(?<!\\)(?:\\\\)*\(\?([a-zA-Z0-9-]+)[:)]")
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]", re.DOTALL)

_Match = tuple[int, int, str]  # its start, its end, and the pattern


class StopMatcher(Protocol):
    """The filter that a choice's text passes through, one delta at a time."""

    @property
    def matched(self) -> str | None:
        """The stop string or pattern that has ended the text."""

    def push(self, text: str) -> str: ...

    def end(self, text: str) -> str: ...


class RegexTimeBudget:
    """A token bucket of CPU time for `stop_regex`, shared by a request's choices. Each generated token refills it."""

    seconds = BURST_SECONDS


class StopPatterns:
    """A request's `stop_regex` patterns, searched within limits on their size and their CPU time."""

    def __init__(self, patterns: list[str], budget: RegexTimeBudget, salt: str = "") -> None:
        self._compiled, self._budget = {pattern: _compile(pattern, salt) for pattern in patterns}, budget

    def search(self, text: str, start: int) -> tuple[list[_Match], int]:
        """Each pattern's first match from `start` on, and the first position where more text could still start one."""
        matches, undecided = [], len(text)
        self._budget.seconds = min(BURST_SECONDS, self._budget.seconds + SECONDS_PER_TOKEN)
        for pattern in self._compiled:
            if (found := self._find(pattern, text, start)) and found.partial:
                undecided = min(undecided, found.start())
            elif found:
                matches.append((max(start, found.start()), max(start, found.end()), pattern))
        return matches, max(start, undecided)

    def _find(self, pattern: str, text: str, start: int) -> regex.Match[str] | None:
        """One search, charged to the budget. The timeout of `regex` counts other threads too, so it only retries."""
        while self._budget.seconds > 0:
            began = time.thread_time()
            try:
                return self._compiled[pattern].search(
                    text, start, partial=True, concurrent=False, timeout=BURST_SECONDS
                )
            except (TimeoutError, MemoryError):
                continue
            finally:
                self._budget.seconds -= time.thread_time() - began
        raise RequestError(f"`stop_regex` {pattern!r} takes too long to match")


class StopStringMatcher:
    """Cuts a text stream at the first stop string or pattern. Holds back any text that could be the start of one."""

    def __init__(self, stops: list[str], patterns: StopPatterns | None = None, keep: bool = False) -> None:
        """With `keep`, the match stays in the output."""
        self.matched: str | None = None
        self.held = ""  # the end of the text, while it could be the start of a match
        self._stops, self._patterns, self._keep = stops, patterns, keep
        self._sent = ""

    def push(self, text: str) -> str:
        """Adds text, and returns what is now safe to send."""
        if not text:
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
        text, self.held = self.push(text) + self.held, ""
        return text


@lru_cache(64)
def _compile(pattern: str, _salt: str) -> regex.Pattern[str]:
    """The salt is part of the cache's key, as for a prompt."""
    if set("".join(_FLAGS.findall(pattern))) - set("aimsu-"):
        raise RequestError(f"`stop_regex` {pattern!r} may set only the flags a, i, m, s and u, and may not recurse")
    if _unrolled_size(pattern) > MAX_UNROLLED:
        raise RequestError(f"`stop_regex` {pattern!r} repeats too much: unrolled, it may be over {MAX_UNROLLED} long")
    try:
        regex.compile(pattern, cache_pattern=False)  # so that an error gives a position in the client's text
        compiled = regex.compile(_ESCAPE_OR_SET.sub(_partial_boundary, pattern), cache_pattern=False)
        matches_nothing = compiled.search("", timeout=BURST_SECONDS)
    except Exception as error:  # the parser of `regex` raises several kinds
        raise RequestError(f"`stop_regex` {pattern!r} is not a regular expression: {error}") from None
    if matches_nothing:
        raise RequestError(f"`stop_regex` {pattern!r} matches the empty text, so it would stop every answer at once")
    return compiled


def _partial_boundary(part: re.Match[str]) -> str:
    """Makes a word boundary at the end of the text a partial match. `regex` fails it, though more text may come."""
    return rf"(?:{part[0]}|\Z[\s\S])" if part[0] in (r"\b", r"\B") else part[0]


def _unrolled_size(pattern: str) -> int:
    """An upper bound on the pattern's compiled size, as if each repeated group contained all the rest."""
    size, factor = len(pattern), 1
    for after_group, count in _REPEAT.findall(pattern):
        if after_group:
            factor *= int(count or 1) + 1
        else:
            size += int(count or 1)
    return size * factor
