"""A KV pool that tracks what every page holds, and a hash "model" whose output changes with any wrong entry."""

import struct
from collections.abc import Iterable

import numpy as np

from chaos.sim.violation import Violation
from kvrelay.kvcache.holding import Holding
from kvrelay.kvcache.pool import PagePool
from kvrelay.kvcache.tail import ABSENT, TailPool
from kvrelay.protocol.events import Pages
from kvrelay.protocol.extras import Details, Extras
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import Draw, Span, StepResult

VOCAB, HEADS, PAGE, MOST_GUESSES = 50, 2, 4, 5


def cells_of(weights: int, head: int, tokens: Iterable[int], before: int = 0) -> list[int]:
    """A token's KV depends on the weights, the head and every token up to it."""
    return [before := hash((weights, head, before, token)) for token in tokens]


def mask_after(output: list[int]) -> bytes:
    return struct.pack("q", hash(tuple(output)))


def _logits(heads: Iterable[list[int]]) -> int:
    return hash(frozenset(hash(tuple(cells)) for cells in heads))


def _sample(logits: int, sampling: Sampling, mask: bytes | None = None, history: Iterable[int] = ()) -> int:
    return hash((logits, sampling.seed, int.from_bytes(mask or b""), *history)) % VOCAB


def _values(numbers: Iterable[int]) -> bytes:
    """Packs numbers into four bytes each, to stand in for float32 values."""
    return b"".join(struct.pack("I", number % 2**32) for number in numbers)


def reference(weights: int, prompt: list[int], sampling: Sampling, extras: Extras | None) -> tuple[list[int], Details]:
    """The tokens and auxiliary outputs that a single engine without faults would give."""
    extras = extras or Extras(len(prompt))
    heads, answer, details = [cells_of(weights, head, prompt) for head in range(HEADS)], list[int](), Details()
    while len(answer) < sampling.max_new_tokens and not sampling.stop_ids.intersection(answer[-1:]):
        for head, cells in enumerate(heads):
            cells += cells_of(weights, head, answer[-1:], cells[-1])
        mask, history = mask_after(answer) if extras.grammar else None, prompt + answer if extras.shaping else []
        answer.append(_sample(_logits(heads), sampling, mask, history))
        details.output += _values([_logits(heads) + answer[-1]] if extras.wanted and extras.wanted.logprobs else [])
    if extras.wanted and (start := extras.wanted.prompt_from):
        details.prompt = _values(map(sum, zip(heads[0][start - 1 :], prompt[start:], strict=False)))
    if extras.wanted and extras.wanted.states_from is not None:
        details.states = _values(heads[0][extras.wanted.states_from :])
    return answer, details


class Memory(PagePool):
    """The real page pool, plus each page's contents and a generation count that rises when it changes owner."""

    def __init__(
        self, pages: int, slots: int, weights: int, heads_by_rank: list[range], tails: TailPool | None
    ) -> None:
        super().__init__(pages, PAGE, slots, tails)
        self.weights = weights
        self.copies = {
            (rank, head): np.zeros((pages, PAGE), np.int64)
            for rank, heads in enumerate(heads_by_rank)
            for head in heads
        }
        # The state pool's pages repeat the main pages' cells, against which every read is checked.
        self.tail_copies = {key: np.zeros((tails.pages if tails else 0, PAGE), np.int64) for key in self.copies}
        self.page_tenancy, self.slot_tenancy = np.zeros(pages, np.int64), [0] * slots
        self._kept, self._histories = [0] * slots * (1 + MOST_GUESSES), [list[int]()] * slots

    def share(self, holding: Holding, landed: int) -> None:
        self.verify(holding.pages, holding.chain.tokens[: landed // PAGE * PAGE], "enters the cache")
        self.page_tenancy[holding.pages[holding.prefix.depth : landed // PAGE]] += 1
        super().share(holding, landed)

    def release(self, holding: Holding) -> None:
        self.page_tenancy[holding.own_pages] += 1
        self.slot_tenancy[holding.slot] += 1
        super().release(holding)

    def verify(self, pages: Pages, tokens: list[int], doing: str) -> None:
        expected = [cells_of(self.weights, head, tokens) for head in range(HEADS)]
        for (rank, head), copy in self.copies.items():
            if copy[pages].ravel()[: len(tokens)].tolist() != expected[head]:
                raise Violation(4, f"KV {doing} before its bytes have landed in rank {rank}, head {head}")

    def compute(self, span: Span, tokens: list[int], result: StepResult) -> int:
        """Returns the token that plain sampling gives."""
        heads = []
        for (rank, head), copy in self.copies.items():
            cells: list[int] = copy[span.pages].ravel()[: span.start].tolist()
            new = cells_of(self.weights, head, tokens, cells[-1] if cells else 0)
            for position, cell in enumerate(new, span.start):
                copy[span.pages[position // PAGE], position % PAGE] = cell
            heads.append(cells + new)
            if span.tail is not None:
                self._use_tail(self.tail_copies[rank, head], span.tail, heads[-1], span.start)
        if reading := span.reading:
            rows = heads[0][span.start :]
            scores = map(sum, zip(rows[reading.first_scored :], reading.targets, strict=False))
            result.details[len(result.tokens)] = Details(b"", _values(scores), _values(rows[reading.first_state :]))
        if span.keep is not None:
            self._kept[span.keep] = _logits(heads)
        result.tokens.append(_sample(_logits(heads), span.sampling) if span.keep is None else 0)
        return _sample(_logits(heads), span.sampling)

    def _use_tail(self, copy: np.ndarray, table: Pages, cells: list[int], start: int) -> None:
        assert self.tails is not None
        window = self.tails.reach.window
        for position in range(max(0, start - (window or 2) + 1), start):
            page = table[position // PAGE]
            if page == ABSENT or copy[page, position % PAGE if window else 0] != cells[position]:
                raise Violation(1, f"a step reads position {position} from a tail page that does not hold it")
        for position in range(start, len(cells)):
            if (page := table[position // PAGE]) != ABSENT:
                copy[page, position % PAGE if window else 0] = cells[position]

    def draw(self, draw: Draw, result: StepResult) -> None:
        logits, history = self._kept[draw.kept], list[int]()
        if draw.history:
            history = ([] if draw.history.shaping else self._histories[draw.slot]) + draw.history.tokens
            self._histories[draw.slot] = history
        for sampling in draw.samplings:
            result.tokens.append(_sample(logits, sampling, draw.mask, history))
            if draw.wanted:
                result.details[len(result.tokens) - 1] = Details(_values([logits + result.tokens[-1]]))
