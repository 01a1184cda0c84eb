"""The flags of `kvrelay plan`."""

# ruff: noqa: RUF009  (`flag` makes a field)

from dataclasses import dataclass
from pathlib import Path

from kvrelay.settings import flag


@dataclass(frozen=True)
class PlanSettings:
    """What is simulated."""

    trace: Path | None = flag(None, "The traffic, in Mooncake's format.")
    gpus: int | None = flag(None, "The cluster's size. Each is a node.", min=1, max=1024)
    profile: Path | None = flag(None, "From `kvrelay bench --workloads steps --json`. Default: an H100 and Llama 8B.")
    link_speed: float | None = flag(None, "GB/s between two nodes. Default: the profile's.", min=0.001)
    target_ttft: float = flag(1000.0, "Goodput's limit on the first token's time, in ms.", min=0)
    target_tpot: float = flag(50.0, "On a request's mean time between tokens, in ms.", min=0)
    prefill: int | None = flag(None, "Prefill nodes. Default: the best is searched for.", min=0)
    step_tokens: int | None = flag(None, "Of the colocated nodes. Default: the best is searched for.", min=1)
    pairing: str = flag("cost", "The router's policy. With --as-recorded, several with commas are compared.")
    as_recorded: bool = flag(False, "Search for nothing, but play the whole trace unscaled to --prefill of --gpus.")
    processes: int | None = flag(None, "That simulate at once. Default: the cores.", min=1, max=256)


@dataclass(frozen=True)
class ScalingSettings:
    """How the trace is scaled."""

    loads: str = flag("0.6,0.8,0.95,1.1", "Offered rates, as shares of what arithmetic says the GPUs could do.")
    seconds: float | None = flag(None, "Of a run. Default: 30, or more for 1,000 requests.", min=1, max=86400)


@dataclass(frozen=True)
class CheckSettings:
    """A real run to compare with."""

    check: Path | None = flag(None, "Plan nothing, but predict this file of `kvrelay bench --workloads simulator`.")
