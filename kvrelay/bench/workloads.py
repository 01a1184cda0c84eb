"""The workloads, and how each turns timed runs into one figure."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from kvrelay.protocol.errors import StartupError

Lengths = list[tuple[int, int]]  # each sequence's prompt tokens and new tokens
Timer = Callable[[Lengths], float]  # seconds for all those sequences, sent at once on fresh random prompts

_ALONE = "transfer, control, router, router-workers, steps or simulator"
_PROMPTS_A_RUN = 9  # for workloads that measure one request's latency


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    unit: Literal["ms a step", "prompt tokens/s", "output tokens/s", "ms", "goodput"]
    lengths: Lengths
    options: dict[str, Any] = field(default_factory=dict)  # greedy if empty
    with_options: int | None = None  # how many of the sequences have them, if not all
    adapters: int = 0  # random LoRA adapters, assigned to the sequences round-robin

    def measure(self, seconds: Timer) -> float:
        prompt_tokens, new_tokens = map(sum, zip(*self.lengths, strict=True))
        if self.unit == "prompt tokens/s":
            return prompt_tokens / seconds(self.lengths)
        if self.unit == "output tokens/s":
            return new_tokens / seconds(self.lengths)
        if self.unit == "ms":
            return 1000 * median(seconds(self.lengths) for _ in range(_PROMPTS_A_RUN))
        return 1000 * self.per_step(seconds)

    def per_step(self, cost: Callable[[Lengths], float]) -> float:
        """What each decode step adds to the cost of a run."""
        prefill_alone = cost([(prompt, 1) for prompt, _ in self.lengths])
        return (cost(self.lengths) - prefill_alone) / (self.lengths[0][1] - 1)


def _uniform(sequences: int, low: int, high: int) -> Lengths:
    rng = random.Random(0)
    return [(rng.randint(low, high), rng.randint(low, high)) for _ in range(sequences)]


_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 50}
_RECORD = {
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "size": {"type": "integer", "maximum": 999, "minimum": 0},
    },
    "required": ["name", "size"],
    "additionalProperties": False,
    "type": "object",
}
_ENDLESS_JSON = {"json_schema": {"type": "array", "items": _RECORD, "minItems": 1000}, "ignore_eos": False}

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
OTHER_WORKLOADS = [
    Workload("sampled128", "ms a step", [(1024, 257)] * 128, _SAMPLED),
    Workload("penalized128", "ms a step", [(1024, 257)] * 128, _SAMPLED | {"repetition_penalty": 1.05}),
    Workload("logprobs128", "ms a step", [(1024, 257)] * 128, {"logprobs": 5}),
    Workload("json1of2", "ms a step", [(128, 257)] * 2, _ENDLESS_JSON, with_options=1),
    Workload("json1of32", "ms a step", [(1024, 257)] * 32, _ENDLESS_JSON, with_options=1),
    Workload("json128", "ms a step", [(1024, 257)] * 128, _ENDLESS_JSON),
    Workload("lora32", "ms a step", [(1024, 257)] * 32, adapters=8),
    Workload("long1", "ms a step", [(32_000, 257)]),
    Workload("verify1", "ms a step", [(128, 1025)]),  # see `measure_verify_step`
    Workload("second", "ms", [(4096, 2)]),
    Workload("reload", "ms", [(8192, 2)]),  # see `measure_reload`
    Workload("interference", "goodput", [(8192, 16)] + [(512, 768)] * 32),  # see `measure_interference`
]


def named(names: str) -> list[Workload]:
    known = {workload.name: workload for workload in GPU_WORKLOADS + CPU_WORKLOADS + OTHER_WORKLOADS}
    try:
        return [known[name] for name in names.replace(",", " ").split() or [names]]
    except KeyError as error:
        raise StartupError(
            f"there is no workload {error}; choose from {', '.join(known)}, or, alone, {_ALONE}"
        ) from error
