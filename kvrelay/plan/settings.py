"""The flags of `kvrelay plan`."""

# ruff: noqa: RUF009  (`flag` makes a field)

from dataclasses import dataclass
from pathlib import Path

from kvrelay.settings import flag


@dataclass(frozen=True)
class PlanSettings:
    """What is simulated."""

    trace: Path | None = flag(None, "The traffic, in Mooncake's format.")
    gpus: int | None = flag(None, "GPUs in the cluster. Each is one node.", min=1, max=1024)
    profile: Path | None = flag(None, "From `kvrelay bench --workloads steps --json`. Default: an H100 and Llama 8B.")
    link_speed: float | None = flag(None, "GB/s between two nodes. Default: the profile's.", min=0.001)
    target_ttft: float = flag(1000.0, "Goodput's limit on TTFT, in ms.", min=0)
    target_tpot: float = flag(50.0, "Goodput's limit on a request's TPOT, in ms.", min=0)
    prefill: int | None = flag(None, "Prefill nodes. Default: the best is searched for.", min=0)
    step_tokens: int | None = flag(None, "The colocated nodes' token budget per step. Default: the best.", min=1)
    pairing: str = flag("cost", "The routing policy. With --as-recorded, a comma-separated list to compare.")
    as_recorded: bool = flag(False, "Do not search: replay the unscaled trace on --gpus, --prefill of them prefill.")
    processes: int | None = flag(None, "Simulations to run in parallel. Default: one per core.", min=1, max=256)


@dataclass(frozen=True)
class ScalingSettings:
    """How the trace is scaled."""

    loads: str = flag("0.6,0.8,0.95,1.1", "Offered rates, as shares of the GPUs' estimated capacity.")
    seconds: float | None = flag(
        None, "Each run's length. Default: 30, or enough for 1,000 requests.", min=1, max=86400
    )


@dataclass(frozen=True)
class CheckSettings:
    """A real run to compare with."""

    check: Path | None = flag(None, "Do not plan: compare with this file of `kvrelay bench --workloads simulator`.")
