"""The workloads, and how each turns timed runs into one figure."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvrelay.protocol.errors import StartupError

Lengths = list[tuple[int, int]]  # each sequence's prompt tokens and new tokens
Timer = Callable[[Lengths], float]  # seconds for all those sequences, sent at once on fresh random prompts


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    unit: Literal["ms a step", "prompt tokens/s", "output tokens/s"]
    lengths: Lengths

    def measure(self, seconds: Timer) -> float:
        prompt_tokens, new_tokens = map(sum, zip(*self.lengths, strict=True))
        if self.unit == "prompt tokens/s":
            return prompt_tokens / seconds(self.lengths)
        if self.unit == "output tokens/s":
            return new_tokens / seconds(self.lengths)
        prefill_alone = seconds([(prompt, 1) for prompt, _ in self.lengths])
        return 1000 * (seconds(self.lengths) - prefill_alone) / (self.lengths[0][1] - 1)


def _uniform(sequences: int, low: int, high: int) -> Lengths:
    draw = random.Random(0)
    return [(draw.randint(low, high), draw.randint(low, high)) for _ in range(sequences)]


GPU_WORKLOADS = [
    Workload("single", "ms a step", [(128, 257)]),
    Workload("batch32", "ms a step", [(1024, 257)] * 32),
    Workload("batch128", "ms a step", [(1024, 257)] * 128),
    Workload("prefill", "prompt tokens/s", [(4096, 1)] * 16),
    Workload("mixed", "output tokens/s", _uniform(256, 100, 1024)),
]
CPU_WORKLOADS = [
    Workload("short1", "output tokens/s", [(32, 64)]),
    Workload("short16", "output tokens/s", [(32, 64)] * 16),
]


def named(names: str) -> list[Workload]:
    known = {workload.name: workload for workload in GPU_WORKLOADS + CPU_WORKLOADS}
    try:
        return [known[name] for name in names.replace(",", " ").split()]
    except KeyError as error:
        raise StartupError(
            f"there is no workload {error}; choose from {', '.join(known)}, or transfer alone"
        ) from error
