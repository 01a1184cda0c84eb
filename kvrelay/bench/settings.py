"""The flags of `kvrelay bench`, grouped by what they apply to."""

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
        "Also prefill32k, first, rollouts, agents, documents, conversations, "
        "sampled128, penalized128, logprobs128, json1of2, json1of32, json128, long1, verify1, second, "
        "lora32, reload, interference and backlog. "
        "transfer, given alone, measures hand-offs beside the bare transfer library. "
        "control, given alone, measures releasing memory and an update of the weights. "
        "steps, given alone, measures a profile for `kvrelay plan`, and simulator adds a run to check that against. "
        "router and router-workers, each given alone, measure a router against mock nodes.",
    )
    repeats: int = flag(3, "Runs of each workload; the median is reported.", min=1)
    transformers: bool = flag(False, "Also time transformers' generate on short1 and short16, run for run.")
    peer_python: str | None = flag(None, "For the router workload: a Python with sglang-router, to compare with.")


@dataclass(frozen=True)
class ServerSettings:
    """A server that is already running."""

    url: str | None = flag(None, "Measure this OpenAI-compatible server, and start no cluster.")
    api_key: str | None = flag(None, "That server's bearer token.")
    tls_ca: str | None = flag(None, "A PEM file of the authorities that vouch for that server. Default: the system's.")


@dataclass(frozen=True)
class LoadSettings:
    """What is sent, and when."""

    rate: str | None = flag(None, "Poisson arrivals, in requests/s. Several values, as in 1,2,4, are a sweep.")
    concurrency: str | None = flag(None, "Concurrent requests. Several values are a sweep. Default: 8.")
    trace: Path | None = flag(None, "Replay a trace in Mooncake's format.")
    speedup: str | None = flag(None, "How many times faster the trace is replayed. Several are a sweep. Default: 1.")
    sharegpt: Path | None = flag(None, "Send the first question of each conversation in a ShareGPT file.")
    prompt_tokens: str | None = flag(None, "Random prompts' length, or a range like 100-1024. Default: 512.")
    output_tokens: str | None = flag(None, "Output length, or a range. Default: 128.")
    requests: int | None = flag(None, "Requests at each point of a sweep. Default: 100, or a whole trace.", min=1)
    seed: int | None = flag(None, "The seed for lengths, prompts and arrivals. Default: 0.", min=0)
    prompt_format: PromptFormat | None = flag(
        None, "ids and text are completions. Default: text with --url or --sharegpt, else ids."
    )
    extra_body: str | None = flag(None, "A JSON object that is added to each request. A null removes a field.")
    timeout: float | None = flag(
        None, "A request fails after this many seconds. Default: 600, or 3600 in a named workload.", min=0.001
    )


@dataclass(frozen=True)
class SloTargets:
    """Latency SLOs in ms. A request counts towards goodput if it meets all of them."""

    target_ttft: float = 1000.0
    target_tpot: float = 50.0
    target_gap: float | None = None
    target_itl: float | None = None  # for the 99th percentile of a request's gaps


@dataclass(frozen=True)
class TargetSettings:
    """Overrides for the default SLO targets, or with --compare for the saved ones."""

    target_ttft: float | None = flag(None, "Goodput's limit on TTFT, in ms. Default: 1000.", min=0)
    target_tpot: float | None = flag(None, "Goodput's limit on a request's TPOT, in ms. Default: 50.", min=0)
    target_gap: float | None = flag(None, "Goodput's limit on a request's longest ITL, in ms.", min=0)


@dataclass(frozen=True)
class OutputSettings:
    """Where results go, besides the terminal."""

    json: Path | None = flag(None, "Save the results in this file.")
    plot: Path | None = flag(None, "Plot the results in this .png, .svg or .pdf file. Needs the plot extra.")
