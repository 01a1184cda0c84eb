"""Spreads a prompt over several steps of the streams that are decoding, which raises a GPU's throughput.

A decode step is bound by reading the weights, so it computes a few hundred rows in little more time than a few. A
prompt that is prefilled in one step uses these spare rows once, and one that is spread uses them in every step. In
return its first token comes later: it has `SchedulerLimits.spread_steps` steps from its arrival.
"""

from collections import deque
from math import ceil, inf

from kvrelay.scheduler.sequence import SchedulerLimits, Sequence, matchable_tokens


class ChunkSpreader:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.step = 0  # the number of the step that is being planned
        self._steps, self._most_rows = limits.spread_steps, max(limits.mixed_graph_rows, default=inf)
        self._spare_rows, self._streams_per_prompt = limits.spare_rows, limits.spread_streams_per_prompt

    def applies(self, running: list[Sequence], waiting: deque[Sequence]) -> bool:
        """Whether the next step has prompts, and enough streams. New streams may be of the prompts' own batch."""
        if self._steps == 1 or not (prompts := len(waiting) + sum(each.is_prefilling for each in running)):
            return False
        streams = sum(each.num_scheduled >= each.prompt_length + self._steps for each in running)
        return streams >= self._streams_per_prompt * prompts

    def chunk(self, step: list[tuple[Sequence, int]], prompt: Sequence, wanted: int) -> int:
        """How many of the `wanted` next tokens of a prompt to add to a step that has these tokens of other sequences.

        The step gets the fewest multiples of the spare rows with which the prompt is done in time. But one long step is
        better than many that no CUDA graph holds.
        """
        steps_left = max(1, prompt.queued_at_step + self._steps - self.step)
        needed = (len(prompt.tokens) - prompt.num_scheduled) / steps_left
        decodes = sum(tokens == 1 for _, tokens in step)
        rows = ceil((decodes + needed) / self._spare_rows) * self._spare_rows
        if rows > self._most_rows or _runs_eagerly(prompt):
            return wanted
        return min(wanted, max(0, rows - sum(tokens for _, tokens in step)))


def _runs_eagerly(prompt: Sequence) -> bool:
    """Whether it has inputs or outputs that no CUDA graph takes."""
    options = prompt.options
    return options is not None and bool(
        options.media or options.embeds or matchable_tokens(prompt) < len(prompt.tokens)
    )
