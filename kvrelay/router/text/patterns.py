"""Searches a growing text for a client's regular expressions, within limits on their size and their time."""

import re
import time
from functools import lru_cache

import regex

from kvrelay.protocol.errors import RequestError

MAX_UNROLLED = 2**14  # the compiler writes out every repetition that a match must have
BURST_SECONDS = 0.02
SECONDS_PER_TOKEN = 0.00025

_REPEAT = re.compile(r"([)}]?)(?:\+|\{(\d+))")
_FLAGS = re.compile(r"(?<!\\)(?:\\\\)*\(\?([a-zA-Z0-9-]+)[:)]")
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]", re.DOTALL)

Match = tuple[int, int, str]  # its start, its end, and the pattern


class TimeBudget:
    """Processor time that all choices of a request share. Each token earns some, and little can be saved up."""

    seconds = BURST_SECONDS


class Patterns:
    def __init__(self, patterns: list[str], budget: TimeBudget) -> None:
        self._compiled, self._budget = {pattern: _compile(pattern) for pattern in patterns}, budget

    def search(self, text: str, start: int) -> tuple[list[Match], int]:
        """Each pattern's first match from `start` on, and the first place where more text could still make one."""
        matches, undecided = [], len(text)
        self._budget.seconds = min(BURST_SECONDS, self._budget.seconds + SECONDS_PER_TOKEN)
        for pattern in self._compiled:
            if (found := self._find(pattern, text, start)) and found.partial:
                undecided = min(undecided, found.start())
            elif found:
                matches.append((max(start, found.start()), max(start, found.end()), pattern))
        return matches, max(start, undecided)

    def _find(self, pattern: str, text: str, start: int) -> regex.Match[str] | None:
        """The library's timeout counts other threads' time too, so it is not what decides."""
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


@lru_cache(64)
def _compile(pattern: str) -> regex.Pattern[str]:
    if set("".join(_FLAGS.findall(pattern))) - set("aimsu-"):
        raise RequestError(f"`stop_regex` {pattern!r} may set only the flags a, i, m, s and u, and may not recurse")
    if _unrolled(pattern) > MAX_UNROLLED:
        raise RequestError(f"`stop_regex` {pattern!r} repeats too much: unrolled, it may be over {MAX_UNROLLED} long")
    try:
        regex.compile(pattern, cache_pattern=False)  # so that an error gives a position in the client's text
        compiled = regex.compile(_ESCAPE_OR_SET.sub(_patient, pattern), cache_pattern=False)
        matches_nothing = compiled.search("", timeout=BURST_SECONDS)
    except Exception as error:  # its parser lets several kinds through
        raise RequestError(f"`stop_regex` {pattern!r} is not a regular expression: {error}") from None
    if matches_nothing:
        raise RequestError(f"`stop_regex` {pattern!r} matches the empty text, so it would stop every answer at once")
    return compiled


def _patient(part: re.Match[str]) -> str:
    """The library gives up on a word boundary that fails at the text's end, though more text could make it hold."""
    return rf"(?:{part[0]}|\Z[\s\S])" if part[0] in (r"\b", r"\B") else part[0]


def _unrolled(pattern: str) -> int:
    """An upper bound, as if each repeated group held all the rest."""
    size, factor = len(pattern), 1
    for after_group, count in _REPEAT.findall(pattern):
        if after_group:
            factor *= int(count or 1) + 1
        else:
            size += int(count or 1)
    return size * factor
