"""The prefill lane of a shared node: large chunks that run on one partition of the SMs, beside decode on the other.

A mixed step that is short enough for the ITL target has a small chunk, which wastes the tensor cores and, in an MoE
model, still reads every expert. A lane's chunk lasts for many decode steps. The lane computes all of a prompt but its
last token, which is then a row of a decode step, so it never samples a token that counts.
"""

from collections import deque
from math import inf

from kvrelay.scheduler.deferred_sampling import LaunchEntry
from kvrelay.scheduler.itl_target import ItlTarget
from kvrelay.scheduler.sequence import Sequence, output_rows
from kvrelay.scheduler.step import SmPartition, StepPlan
from kvrelay.scheduler.step_cost import StepWork

MAX_PARTITION_ROWS = 64  # of a decode step; a larger one needs the tensor cores too

_CHUNKS_IN_FLIGHT = 2
_NOISE_MARGIN = 2.5  # in standard deviations; unlike mixed steps, all decode steps may be near the limit
_SWITCH_STEPS = 2  # prefill loses this many steps when it moves between mixed steps and the lane
_STALE_SECONDS = 60.0  # without use, after which the lane forgets its times, and may be tried afresh
# How much longer work takes on a share of the SMs, beside the other phase: a factor, and a power of the share. These
# are from an H100. The lane's own model of step times corrects the factors.
_DECODE_FACTOR, _DECODE_POWER, _PREFILL_POWER = 0.7, -0.75, -1.4


def lane_tokens(step_tokens: int) -> int:
    """The size of the lane's chunks."""
    return max(2, step_tokens // 2)


class PrefillLane:
    """Chooses between the lane and mixed steps, and the partition. While the lane is busy, other steps only decode."""

    def __init__(self, partitions: tuple[SmPartition, ...], target: ItlTarget) -> None:
        """`partitions` begin with the one that has the fewest SMs for decode."""
        self._partitions, self._target = partitions, target
        self.partition = partitions[0]  # it changes only while the lane is idle
        self.in_flight: deque[list[LaunchEntry]] = deque()
        self.outbox: list[StepPlan] = []  # for the step loop to launch
        self._model, self._used_at = target.model.copy(), -inf  # its times are without the slowdowns

    @property
    def has_room(self) -> bool:
        return len(self.in_flight) < _CHUNKS_IN_FLIGHT

    @property
    def ending_prompts(self) -> list[Sequence]:
        """The prompts whose last chunk is in flight. Their last token must wait for it."""
        return [each for launch in self.in_flight for each, end, *_ in launch if end == len(each.tokens) - 1]

    def start(self, plan: StepPlan, entries: list[LaunchEntry], now: float) -> None:
        plan[0].partition, self._used_at = self.partition, now
        self.in_flight.append(entries)
        self.outbox.append(plan)

    def chunk(self, prompt: Sequence, budget: int) -> int:
        """How many of a prompt's tokens the lane can compute next. Never one, which only the decode kernels take."""
        start, end, options = prompt.num_scheduled, len(prompt.tokens) - 1, prompt.options
        if prompt.is_for_peer or (options and (options.media or options.embeds or output_rows(prompt, start, end))):
            return 0
        tokens = end - start if end - start <= budget else min(budget, end - start - 2)
        return tokens if tokens > 1 else 0

    def prefers(self, prompt: Sequence, running: list[Sequence], chunk_tokens: int, now: float) -> bool:
        """Whether the lane would end this prompt sooner than mixed steps. If it is idle, this picks its partition."""
        start, tokens = prompt.num_scheduled, len(prompt.tokens) - prompt.num_scheduled
        if not self.in_flight and 2 * tokens < chunk_tokens:
            return False
        if not self.in_flight and now > self._used_at + _STALE_SECONDS:
            self._model = self._target.model.copy()
        decodes = _coming_decodes(running)
        seconds, allowed = self._model.seconds(decodes), self._target.allowed_seconds(_NOISE_MARGIN * self._model.noise)
        fitting = (each for each in self._partitions if seconds * _decode_slowdown(each) <= allowed)
        partition = next(fitting, None) if decodes.rows <= MAX_PARTITION_ROWS else None
        if not partition or (self.in_flight and partition != self.partition):
            return False
        self.partition, middle = partition, start + tokens // 2
        one_chunk = StepWork.of([(max(0, middle - chunk_tokens // 2), chunk_tokens)])
        in_lane = tokens / chunk_tokens * self._model.seconds(one_chunk) * _prefill_slowdown(partition)
        switch = _SWITCH_STEPS * self._target.seconds * (-1 if self.in_flight else 1)
        return (in_lane + switch) * self._target.prefill_rate(decodes, middle) < tokens

    def note_step(self, plan: StepPlan, seconds: float) -> None:
        """Takes the time of a chunk of the lane, or of a decode step that ran beside one."""
        if partition := plan[0].partition:
            work = StepWork.of((span.start, len(span.tokens)) for span in plan)
            self._model.fit(work, seconds / (_prefill_slowdown if work.pairs else _decode_slowdown)(partition))


def _coming_decodes(running: list[Sequence]) -> StepWork:
    """A decode step of the streams, and of the prompts that will have joined them once the lane's chunks are over."""
    sequences = (each for each in running if len(each.tokens) - 1 <= each.num_scheduled < each.max_kv_length)
    return StepWork.of((each.num_scheduled, 1) for each in sequences for _ in range(1 + len(each.siblings)))


def _decode_slowdown(partition: SmPartition) -> float:
    return float(_DECODE_FACTOR * (partition.decode_sms / sum(partition)) ** _DECODE_POWER)


def _prefill_slowdown(partition: SmPartition) -> float:
    return float((partition.prefill_sms / sum(partition)) ** _PREFILL_POWER)
