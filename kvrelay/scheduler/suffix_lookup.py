"""Suffix lookup: proposes what followed a sequence's last tokens before, in that sequence or in another request.

A hash table of fixed size maps each n-gram to the place where it last occurred. A place is checked against the tokens
and the scope there, so a collision or an evicted text only loses a match.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from kvrelay.scheduler.sequence import Sequence

KEPT_TOKENS = 2**20  # of sequences that have left the node
INDEXED_AT_ONCE = 2048  # tokens of all sequences in a step. More take several steps, so that none is delayed by much.

_ALWAYS_INDEXED = 32  # tokens of each sequence, whatever the others have taken. No step gives it as many new ones.
_NGRAM_SIZES = (12, 4, 2)  # that a lookup tries, in this order
_TABLE_SIZE = 2**22
_POSITION_BITS = 26  # of a place; the others have the number of its text

Scope = tuple[str, str]  # a sequence's cache scope and its tenant


@dataclass(slots=True)
class _Text:
    """The tokens of one sequence that have been indexed."""

    number: int
    scope: Scope
    tokens: "array[int]" = field(default_factory=lambda: array("i"))


class SuffixLookup:
    """The index of one node. A sequence is matched only with those of its own cache salt, adapter and tenant."""

    def __init__(self) -> None:
        self._table = array("q", [0]) * _TABLE_SIZE
        self._texts: dict[int, _Text] = {}  # by number
        self._running: dict[Sequence, _Text] = {}
        self._kept, self._kept_tokens = deque[_Text](), 0
        self._numbers, self._budget = count(1), INDEXED_AT_ONCE

    def begin_step(self) -> None:
        self._budget = INDEXED_AT_ONCE

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        """Up to `most` draft tokens. Where a match runs out, the lookup goes on from the tokens drafted so far."""
        if not (text := self._running.get(sequence)):
            options = sequence.options
            text = _Text(next(self._numbers), (options.cache_scope, options.tenant) if options else ("", ""))
            self._running[sequence] = self._texts[text.number] = text
        self._budget -= self._index(text, sequence.tokens, max(self._budget, _ALWAYS_INDEXED))
        suffix, drafts = sequence.tokens[-_NGRAM_SIZES[0] :], list[int]()
        while len(drafts) < most and (found := self._continuation(text.scope, suffix + drafts, most - len(drafts))):
            drafts += found
        return drafts

    def is_behind(self, sequences: list[Sequence]) -> bool:
        """Whether part of a prompt is still to be indexed, so that a lack of matches says little."""
        texts = ((each, self._running[each]) for each in sequences if each in self._running)
        return any(len(each.tokens) - len(text.tokens) > _ALWAYS_INDEXED for each, text in texts)

    def release(self, sequence: Sequence) -> None:
        """Keeps the text of a sequence that leaves, in place of the oldest ones."""
        if not (text := self._running.pop(sequence, None)):
            return
        self._index(text, sequence.tokens, INDEXED_AT_ONCE)
        self._kept.append(text)
        self._kept_tokens += len(text.tokens)
        while self._kept_tokens > KEPT_TOKENS:
            self._kept_tokens -= len(self._texts.pop(self._kept.popleft().number).tokens)

    def _index(self, text: _Text, tokens: list[int], most: int) -> int:
        """Enters the n-grams before each of up to `most` new tokens, and returns the number of those."""
        table, salt, start = self._table, hash(text.scope), len(text.tokens)
        text.tokens.extend(tokens[start : start + most])
        first = max(0, start - _NGRAM_SIZES[0])
        recent, origin = tuple(text.tokens[first:]), (text.number << _POSITION_BITS) + first
        for size in _NGRAM_SIZES:
            for end in range(max(size, start - first), len(recent)):
                table[(hash(recent[end - size : end]) ^ salt) % _TABLE_SIZE] = origin + end
        return len(text.tokens) - start

    def _continuation(self, scope: Scope, context: list[int], most: int) -> list[int]:
        for size in _NGRAM_SIZES:
            ngram = tuple(context[-size:])
            number, end = divmod(self._table[(hash(ngram) ^ hash(scope)) % _TABLE_SIZE], 1 << _POSITION_BITS)
            text = self._texts.get(number)
            if text and text.scope == scope and tuple(text.tokens[end - len(ngram) : end]) == ngram:
                return text.tokens[end : end + most].tolist()
        return []
