"""A KV pool that tracks what every page holds, and a hash "model" whose output changes with any wrong entry."""

import struct
from collections.abc import Iterable

import numpy as np

from chaos.sim.violation import Violation
from kvrelay.kvcache.groups import CacheGroup
from kvrelay.kvcache.pool import KvAllocation, PagePool
from kvrelay.kvcache.state_allocations import ABSENT, StateSpan
from kvrelay.protocol.events import TierCopy
from kvrelay.protocol.pages import Pages
from kvrelay.protocol.sampling_params import AuxOutputs, SamplingParams, SequenceOptions
from kvrelay.scheduler.step import DeferredSample, Span, StepResult

VOCAB, HEADS, PAGE, MAX_DRAFT_TOKENS = 50, 2, 4, 5


def cells_of(weights: int, head: int, tokens: Iterable[int], before: int = 0) -> list[int]:
    """A token's KV depends on the weights, the head and every token up to it."""
    return [before := hash((weights, head, before, token)) for token in tokens]


def mask_after(output: list[int]) -> bytes:
    return struct.pack("q", hash(tuple(output)))


def _logits(heads: Iterable[list[int]]) -> int:
    return hash(frozenset(hash(tuple(cells)) for cells in heads))


def _sample(logits: int, sampling: SamplingParams, mask: bytes | None = None, history: Iterable[int] = ()) -> int:
    return hash((logits, sampling.seed, int.from_bytes(mask or b""), *history)) % VOCAB


def _values(numbers: Iterable[int]) -> bytes:
    """Packs numbers into four bytes each, to stand in for float32 values."""
    return b"".join(struct.pack("I", number % 2**32) for number in numbers)


def reference(
    weights: int, prompt: list[int], sampling: SamplingParams, options: SequenceOptions | None
) -> tuple[list[int], AuxOutputs]:
    """The tokens and auxiliary outputs that a single engine without faults would give."""
    options = options or SequenceOptions(len(prompt))
    heads, answer, aux_outputs = [cells_of(weights, head, prompt) for head in range(HEADS)], list[int](), AuxOutputs()
    while len(answer) < sampling.max_new_tokens and not sampling.stop_ids.intersection(answer[-1:]):
        for head, cells in enumerate(heads):
            cells += cells_of(weights, head, answer[-1:], cells[-1])
        mask, history = (
            mask_after(answer) if options.grammar else None,
            prompt + answer if options.logits_params else [],
        )
        answer.append(_sample(_logits(heads), sampling, mask, history))
        aux_outputs.output += _values(
            [_logits(heads) + answer[-1]] if options.outputs and options.outputs.logprobs else []
        )
    if options.outputs and (start := options.outputs.prompt_from):
        aux_outputs.prompt = _values(map(sum, zip(heads[0][start - 1 :], prompt[start:], strict=False)))
    if options.outputs and options.outputs.states_from is not None:
        aux_outputs.states = _values(heads[0][options.outputs.states_from :])
    return answer, aux_outputs


def _use_window(copy: np.ndarray, table: Pages, cells: list[int], start: int, window: int) -> None:
    for position in range(max(0, start - window + 1), len(cells)):
        page = table[position // PAGE]
        if page == ABSENT or (position < start and copy[page, position % PAGE] != cells[position]):
            raise Violation(1, f"a step uses position {position} in a window's page that does not hold it")
        copy[page, position % PAGE] = cells[position]


def _use_states(copy: np.ndarray, states: StateSpan, cells: list[int], start: int) -> None:
    if (0 if states.source == ABSENT else copy[states.source, 0]) != (cells[start - 1] if start else 0):
        raise Violation(1, f"a step starts from a recurrent state that is not that of {start} tokens")
    for end, page in states.written:
        copy[page, 0] = cells[end - 1]


class CheckedPool(PagePool):
    """The real page pool, plus each page's contents and a generation count that rises when it changes owner."""

    def __init__(
        self, pages: int, slots: int, weights: int, heads_by_rank: list[range], groups: list[CacheGroup]
    ) -> None:
        super().__init__(pages, PAGE, slots, groups)
        self.weights = weights
        # By rank and head, and then by cache group. A state pool's pages repeat cells of the main pool, against which
        # every read is checked: a window's page those of its tokens, and a recurrent state that of its last token.
        self.copies = {
            (rank, head): [np.zeros((size, PAGE), np.int64) for size in (pages, *(group.pages for group in groups))]
            for rank, heads in enumerate(heads_by_rank)
            for head in heads
        }
        self._host: dict[tuple[int, int, int], np.ndarray] = {}  # by rank, head and host page
        self.page_generation, self.slot_generation = np.zeros(pages, np.int64), [0] * slots
        self._kept, self._histories = [0] * slots * (1 + MAX_DRAFT_TOKENS), [list[int]()] * slots

    def cache_prefix(self, allocation: KvAllocation, num_computed: int) -> None:
        self.verify(allocation.pages, allocation.chain.tokens[: num_computed // PAGE * PAGE], "enters the cache")
        self.page_generation[allocation.pages[allocation.prefix.depth : num_computed // PAGE]] += 1
        super().cache_prefix(allocation, num_computed)

    def release(self, allocation: KvAllocation, num_computed: int = 0) -> None:
        self.page_generation[allocation.own_pages] += 1
        self.slot_generation[allocation.slot] += 1
        super().release(allocation, num_computed)

    def verify(self, pages: Pages, tokens: list[int], doing: str) -> None:
        expected = [cells_of(self.weights, head, tokens) for head in range(HEADS)]
        for (rank, head), (copy, *_) in self.copies.items():
            if copy[pages].ravel()[: len(tokens)].tolist() != expected[head]:
                raise Violation(4, f"KV {doing} before its bytes have landed in rank {rank}, head {head}")

    def predict(self, span: Span, tokens: list[int]) -> int:
        """The token that plain sampling would give after these tokens, from the span's start on. Nothing is written."""
        heads = []
        for (_, head), (copy, *_) in self.copies.items():
            cells: list[int] = copy[span.pages].ravel()[: span.start].tolist()
            heads.append(cells + cells_of(self.weights, head, tokens, cells[-1] if cells else 0))
        return _sample(_logits(heads), span.sampling)

    def compute(self, span: Span, tokens: list[int], result: StepResult) -> None:
        heads = []
        for (_, head), (copy, *state_copies) in self.copies.items():
            cells: list[int] = copy[span.pages].ravel()[: span.start].tolist()
            new = cells_of(self.weights, head, tokens, cells[-1] if cells else 0)
            for position, cell in enumerate(new, span.start):
                copy[span.pages[position // PAGE], position % PAGE] = cell
            heads.append(cells + new)
            for pool, window_copy, table in zip(self.state_pools, state_copies, span.window_pages, strict=False):
                _use_window(window_copy, table, heads[-1], span.start, pool.retention.window or 0)
            if span.states:
                _use_states(state_copies[-1], span.states, heads[-1], span.start)
        if reading := span.output_rows:
            rows = heads[0][span.start :]
            scores = map(sum, zip(rows[reading.first_scored :], reading.targets, strict=False))
            result.aux_outputs[len(result.tokens)] = AuxOutputs(
                b"", _values(scores), _values(rows[reading.first_state :])
            )
        if span.logits_row is not None:
            self._kept[span.logits_row] = _logits(heads)
        result.tokens.append(_sample(_logits(heads), span.sampling) if span.logits_row is None else 0)

    def copy_tiers(self, copy: TierCopy, parts: tuple[int, ...]) -> int:
        """Saves or loads pages. Each host page has an equal part of a page's cells."""
        pages = [(group, page) for group, own in enumerate(copy.pages.by_group) for page in own]
        for key, copies in self.copies.items():
            cells = (part for group, page in pages for part in np.split(copies[group][page], parts[group]))
            for host, part in zip(copy.host.tolist(), cells, strict=True):
                if copy.kind == "save":
                    self._host[*key, host] = part.copy()
                else:
                    part[:] = self._host[*key, host]
        return len(copy.host)

    def draw(self, draw: DeferredSample, result: StepResult) -> None:
        history = list[int]()
        if draw.history:
            history = ([] if draw.history.logits_params else self._histories[draw.slot]) + draw.history.tokens
            self._histories[draw.slot] = history
        rows = [(draw.logits_row, sampling, draw.mask, history) for sampling in draw.samplings]
        for draft in draw.drafts:
            history = history + [draft.token] * bool(draw.history)
            rows.append((draft.logits_row, draw.samplings[0], draft.mask, history))
        for row, sampling, mask, history in rows:
            result.tokens.append(_sample(self._kept[row], sampling, mask, history))
            if draw.outputs:
                result.aux_outputs[len(result.tokens) - 1] = AuxOutputs(_values([self._kept[row] + result.tokens[-1]]))
