"""The policy of a shared node: how many prompt tokens a step may take, so that its streams keep an ITL target.

- While no stream decodes, prompts get whole steps.
- Otherwise a step gets the chunk that prefills fastest, among those with which it is expected to meet the target.
- If decoding alone takes most of the target, or more, prompts still get a quarter of each step.
- A burst of prompts gets whole steps if they stall only the burst's own streams. Chunks would start those one by one,
  and the batch would end much later.
- Prompts wait longer than with whole steps, so a short one may pass a long one in the queue.
"""

from collections import deque
from itertools import chain, islice
from math import inf

from kvrelay.scheduler.sequence import SchedulerLimits, Sequence
from kvrelay.scheduler.step import StepPlan
from kvrelay.scheduler.step_cost import Floats, StepCostModel, StepWork

MIN_PREFILL_SHARE = 1 / 4  # of a step's time
BURST_SEQUENCES = 16  # that wait for their first token
BURST_SECONDS = 0.5  # a stream that was admitted at most this long before a burst showed is a part of it

_MIN_CHUNK = 8
# If even the smallest chunk misses the target, a larger one does not waste the step. But the smallest is still tried in
# one of this many steps, as the model could not otherwise learn that it fits again.
_PROBE_EVERY = 8
_DECODE_CHECK_STEPS = 32  # the target yields to the prompts' least share only if decoding was timed within these
_SIZES_PER_DOUBLING = 4  # of steps that no CUDA graph pads
_DELIVERY_SHARE = 0.03  # of the target, which is left for delays between the node and the client
_NOISE_MARGIN = 2.5  # in standard deviations of a step's time


class ItlTarget:
    def __init__(self, limits: SchedulerLimits) -> None:
        assert limits.target_itl is not None
        self.seconds, graph_rows = limits.target_itl, limits.mixed_graph_rows
        self.model = StepCostModel(_step_sizes(limits.step_tokens, graph_rows), max(graph_rows, default=0))
        self._burst_began, self._steps_since_decode = inf, inf
        self._most_tokens = 2 * _MIN_CHUNK  # it doubles while it limits chunks, so that the model sees small ones first

    def applies(self, running: list[Sequence], waiting: deque[Sequence], now: float) -> bool:
        """Whether the next step has both prompts, and streams to keep to the target. Call it for every step."""
        begun = [each for each in running if each.is_prefilling]
        queued = sum(1 + len(each.siblings) for each in islice(chain(begun, waiting), BURST_SEQUENCES))
        if not begun and (not waiting or waiting[0].denied_at >= 0):  # no prompt waits for the device
            self._burst_began = inf
        elif queued >= BURST_SEQUENCES:
            self._burst_began = min(self._burst_began, now)
        admitted_before = self._burst_began - BURST_SECONDS
        return queued > 0 and any(_is_streaming(each) and each.reserved_at < admitted_before for each in running)

    def chunk(self, step: list[tuple[Sequence, int]], prompt: Sequence, wanted: int) -> int:
        """How many of the `wanted` next tokens of a prompt fit a step that has these tokens of other sequences.

        A step's first prompt gets some, unless the step is to measure decoding alone.
        """
        work = StepWork.of((each.num_scheduled, tokens) for each, tokens in step)
        decodes = StepWork(sum(tokens == 1 for _, tokens in step), work.context)
        if decodes.rows and self._steps_since_decode > _DECODE_CHECK_STEPS and self._floor(decodes) > self._allowed():
            return 0
        tokens, rates = self._choices(decodes, work, prompt.num_scheduled, min(_MIN_CHUNK, wanted))
        if not rates.any():
            return 0
        if tokens[rates > 0][-1] < wanted:
            wanted = int(tokens[rates.argmax()])
        if wanted > self._most_tokens:
            wanted, self._most_tokens = self._most_tokens, 2 * self._most_tokens
        return wanted

    def note_step(self, plan: StepPlan, seconds: float) -> None:
        """Fits the model, which knows no encoder's time. Draft tokens are rows that read no context of their own."""
        if not any(span.media for span in plan):
            spans = ((0 if span.draft_round else span.start, len(span.tokens)) for span in plan)
            self.model.fit(work := StepWork.of(spans), seconds)
            self._steps_since_decode = self._steps_since_decode + 1 if work.pairs else 0

    def _allowed(self) -> float:
        """The longest that a step may be expected to take."""
        return self.seconds * (1 - _DELIVERY_SHARE - _NOISE_MARGIN * self.model.noise)

    def _floor(self, decodes: StepWork) -> float:
        """The time of a step in which prompts get their least share."""
        return self.model.seconds(decodes) / (1 - MIN_PREFILL_SHARE)

    def _choices(self, decodes: StepWork, work: StepWork, start: int, least_tokens: int) -> tuple[Floats, Floats]:
        """For each size of step: the chunk that fills it, and its prompt tokens a second, or 0 if it does not fit."""
        model = self.model
        allowed = max(self._allowed(), self._floor(decodes))
        tokens, seconds = model.sizes - work.rows, model.seconds_by_size(work, start)
        is_possible = tokens >= least_tokens
        if work == decodes and (least := seconds[is_possible].min(initial=inf)) > allowed:
            allowed = least / (1 - MIN_PREFILL_SHARE) if model.steps % _PROBE_EVERY else least
        return tokens, (model.sizes - decodes.rows) / seconds * (is_possible & (seconds <= allowed))


def queue_setback(sequence: Sequence, cached_tokens: int, setback_tokens: int) -> int:
    """The most later arrivals that can pass a sequence. One that was preempted, or is a peer's, keeps its place."""
    is_new = len(sequence.tokens) == sequence.prompt_length and not sequence.is_for_peer
    return (sequence.prompt_length - cached_tokens) // setback_tokens if is_new else 0


def _is_streaming(sequence: Sequence) -> bool:
    """Whether the sequence has a token once the steps in flight are over, and needs another."""
    return not sequence.is_prefilling and sequence.prompt_length <= sequence.num_scheduled < sequence.max_kv_length


def _step_sizes(step_tokens: int, graph_rows: tuple[int, ...]) -> list[int]:
    """The rows that a step with a chunk may have: those of the CUDA graphs, and beyond them a geometric series."""
    powers = range(_SIZES_PER_DOUBLING * step_tokens.bit_length())
    series = (round(_MIN_CHUNK * 2 ** (power / _SIZES_PER_DOUBLING)) for power in powers)
    sizes = [*graph_rows, *(rows for rows in series if rows > max(graph_rows, default=0))]
    return [*(rows for rows in sizes if rows < step_tokens), step_tokens]
