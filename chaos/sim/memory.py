"""What every page holds, and a model so small that one wrong cell in any rank changes its answer."""

from collections.abc import Iterable

import numpy as np

from chaos.sim.clock import Violation
from kvrelay.kvcache.pool import Holding, PagePool
from kvrelay.protocol.events import Pages
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.step import Span

VOCAB, HEADS, PAGE = 50, 2, 4


def cells_of(weights: int, head: int, tokens: Iterable[int], before: int = 0) -> list[int]:
    """A token's KV depends on the weights, the head and every token up to it."""
    return [before := hash((weights, head, before, token)) for token in tokens]


def _sample(heads: Iterable[list[int]], sampling: Sampling) -> int:
    return hash((frozenset(hash(tuple(cells)) for cells in heads), sampling.seed)) % VOCAB


def reference(weights: int, prompt: list[int], sampling: Sampling) -> list[int]:
    """The answer of one engine."""
    heads, answer = [cells_of(weights, head, prompt) for head in range(HEADS)], list[int]()
    while len(answer) < sampling.max_new_tokens and not sampling.stop_ids.intersection(answer[-1:]):
        answer.append(_sample(heads, sampling))
        for head, cells in enumerate(heads):
            cells += cells_of(weights, head, answer[-1:], cells[-1])
    return answer


class Memory(PagePool):
    """The real pool, with the pages' contents beside it, and a count of the times that each has changed hands."""

    def __init__(self, pages: int, slots: int, weights: int, heads_by_rank: list[range]) -> None:
        super().__init__(pages, PAGE, slots)
        self.weights = weights
        self.copies = {
            (rank, head): np.zeros((pages, PAGE), np.int64)
            for rank, heads in enumerate(heads_by_rank)
            for head in heads
        }
        self.page_tenancy, self.slot_tenancy = np.zeros(pages, np.int64), [0] * slots

    def share(self, holding: Holding, tokens: list[int], landed: int) -> None:
        self.verify(holding.pages, tokens[: landed // PAGE * PAGE], "enters the cache")
        self.page_tenancy[holding.pages[holding.prefix.depth : landed // PAGE]] += 1
        super().share(holding, tokens, landed)

    def release(self, holding: Holding) -> None:
        self.page_tenancy[holding.own_pages] += 1
        self.slot_tenancy[holding.slot] += 1
        super().release(holding)

    def verify(self, pages: Pages, tokens: list[int], doing: str) -> None:
        expected = [cells_of(self.weights, head, tokens) for head in range(HEADS)]
        for (rank, head), copy in self.copies.items():
            if copy[pages].ravel()[: len(tokens)].tolist() != expected[head]:
                raise Violation(4, f"KV {doing} before its bytes have landed in rank {rank}, head {head}")

    def compute(self, span: Span, tokens: list[int]) -> int:
        heads = []
        for (_, head), copy in self.copies.items():
            cells: list[int] = copy[span.pages].ravel()[: span.start].tolist()
            new = cells_of(self.weights, head, tokens, cells[-1] if cells else 0)
            for position, cell in enumerate(new, span.start):
                copy[span.pages[position // PAGE], position % PAGE] = cell
            heads.append(cells + new)
        return _sample(heads, span.sampling)
