"""The flags of `kvrelay bench`, grouped by what they apply to."""

# ruff: noqa: RUF009  (`flag` makes a field)

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvrelay.settings import flag

PromptFormat = Literal["ids", "text", "chat"]


@dataclass(frozen=True)
class WorkloadSettings:
    """Which named workloads run, and how often."""

    workloads: str | None = flag(
        None,
        "Comma-separated. Default: single,batch32,batch128,prefill,mixed on a GPU, and short1,short16 on a CPU. "
        "Also sampled128, penalized128, logprobs128, json1of2, json1of32, json128, long1, verify1, second, "
        "lora32, reload and interference. "
        "transfer, given alone, measures hand-offs beside the bare transfer library. "
        "control, given alone, measures releasing memory and an update of the weights. "
        "steps, given alone, measures a profile for `kvrelay plan`, and simulator adds a run to check that against. "
        "router and router-workers, each given alone, measure a router against mock nodes.",
    )
    repeats: int = flag(3, "Runs of each workload; the median is reported.", min=1)
    transformers: bool = flag(False, "Also time transformers' generate on short1 and short16, run for run.")
    peer_python: str | None = flag(None, "For the router workload: a Python that has sglang-router, to measure beside.")


@dataclass(frozen=True)
class ServerSettings:
    """A server that is already running."""

    url: str | None = flag(None, "Load this OpenAI-compatible server, and start no cluster.")
    api_key: str | None = flag(None, "Its bearer token.")


@dataclass(frozen=True)
class LoadSettings:
    """What is sent, and when."""

    rate: str | None = flag(None, "Poisson arrivals, in requests a second. Several, as in 1,2,4, are a sweep.")
    concurrency: str | None = flag(None, "Requests kept under way. Several are a sweep. Default: 8.")
    trace: Path | None = flag(None, "Replay a trace in Mooncake's format.")
    speedup: str | None = flag(None, "How many times faster the trace is replayed. Several are a sweep. Default: 1.")
    sharegpt: Path | None = flag(None, "Send the first question of each conversation in a ShareGPT file.")
    prompt_tokens: str | None = flag(None, "Of a random prompt: a number, or a range like 100-1024. Default: 512.")
    output_tokens: str | None = flag(None, "Of its answer, likewise. Default: 128.")
    requests: int | None = flag(None, "At each point of a sweep. Default: 100, or a whole trace.", min=1)
    seed: int | None = flag(None, "Decides lengths, prompts and arrivals. Default: 0.", min=0)
    prompt_format: PromptFormat | None = flag(
        None, "ids and text are completions. Default: text with --url or --sharegpt, else ids."
    )
    extra_body: str | None = flag(None, "A JSON object that is added to each request. A null removes a field.")
    timeout: float = flag(600.0, "A request fails after this many seconds.", min=0.001)


@dataclass(frozen=True)
class Targets:
    """A request counts as goodput if it meets all of these."""

    target_ttft: float = 1000.0  # ms
    target_tpot: float = 50.0
    target_gap: float | None = None


@dataclass(frozen=True)
class TargetSettings:
    """Each replaces a default of `Targets`, or with --compare a saved target."""

    target_ttft: float | None = flag(None, "Goodput's limit on the first token's time, in ms. Default: 1000.", min=0)
    target_tpot: float | None = flag(None, "On a request's mean time between tokens, in ms. Default: 50.", min=0)
    target_gap: float | None = flag(None, "On a request's longest gap between tokens, in ms.", min=0)


@dataclass(frozen=True)
class OutputSettings:
    """Where results go, besides the terminal."""

    json: Path | None = flag(None, "Save the results in this file.")
    plot: Path | None = flag(None, "Draw them in this .png, .svg or .pdf file. Needs the plot extra.")
