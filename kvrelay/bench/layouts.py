"""`kvrelay check`: starts a cluster in each parallel layout that fits this host, and checks its answers and speed."""

import asyncio
import logging
import random
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import aiohttp
import msgspec
from msgspec import Struct

from kvrelay.bench.client import TargetServer, post_json
from kvrelay.bench.results import BenchResults
from kvrelay.bench.runner import WorkloadRunner
from kvrelay.bench.settings import SloTargets
from kvrelay.bench.workloads import Workload
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.launch.cluster import LocalCluster
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings

log = logging.getLogger(__name__)

_PROMPT_SHARES = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16  # of the longest prompt
_LONGEST_PROMPT, _SHORTEST_PROMPT = 20_000, 64  # the first is several steps on a GPU, so that stages overlap
_REPEATED_TOKENS, _NEW_TOKENS, _TOP_LOGPROBS = 24, 24, 20
# The most that logprobs may differ in the mean. Ranks add in other orders, which 16 bits and FP8 feel.
_FLOAT32_TOLERANCE, _TOLERANCE = 0.002, 0.1
_NO_MEMORY = "too little memory"


class ParallelLayout(NamedTuple):
    """How a cluster of one or two nodes divides its ranks."""

    prefill: ParallelConfig | None  # None for a colocated node
    decode: ParallelConfig

    def __str__(self) -> str:
        return f"{self.prefill} to {self.decode}" if self.prefill else str(self.decode)

    @property
    def nodes(self) -> dict[str, ParallelConfig]:
        return {role: node for role, node in self._asdict().items() if node}

    def cluster(self) -> ClusterSettings:
        axes = "tp", "dp", "pp"
        sizes = {f"{role}_{axis}": getattr(node, axis) for role, node in self.nodes.items() for axis in axes}
        return ClusterSettings(prefill=int(bool(self.prefill)), decode=1, **sizes)


class LayoutResult(Struct):
    layout: str
    ranks: int
    verdict: Literal["reference", "ok", "skipped", "FAILED"]
    cause: str = ""
    logprob_error: float | None = None
    speeds: dict[str, float] = {}  # by workload


class Answer(NamedTuple):
    tokens: list[int]
    top_logprobs: list[dict[int, float]]  # for each token, by id


def layouts_for(ranks: int, config: ModelConfig) -> list[ParallelLayout]:
    """The layouts for this many ranks. They begin with the plainest, as the first that fits is the reference."""

    def of_size(size: int) -> list[ParallelConfig]:
        """Each kind of parallelism alone, and then with TP."""
        splits = [(size, 1), *[(2, size // 2)] * (size % 2 == 0)]
        axes = "pp", *["dp"] * bool(config.experts)
        return [ParallelConfig(tp=size), *(ParallelConfig(tp=tp, **{axis: n}) for n, tp in splits for axis in axes)]

    plainest = [ParallelConfig(tp=2**power) for power in range(ranks.bit_length())]
    halves = of_size(ranks // 2)
    layouts = [ParallelLayout(None, node) for node in (*plainest, *of_size(ranks))]
    layouts += [ParallelLayout(first, then) for first in halves if first.dp == 1 for then in halves if then.pp == 1]
    return [*dict.fromkeys(layouts)]


class LayoutCheck:
    """Checks one layout after another against the answers of the first that has worked."""

    def __init__(self, node: NodeSettings, config: ModelConfig, workloads: list[Workload], repeats: int) -> None:
        self._node, self._config = replace(node, local_prefill_below=0), config
        self._workloads, self._repeats = workloads, repeats
        self._prompts: list[list[int]] = []
        self._reference: list[Answer] = []

    def run(self, layout: ParallelLayout) -> LayoutResult:
        result = LayoutResult(str(layout), sum(node.size for node in layout.nodes.values()), "skipped")
        try:
            for node in layout.nodes.values():
                node.rank_config(self._config)
        except StartupError as error:
            return msgspec.structs.replace(result, cause=str(error))
        log.info("starting %s", layout)
        has_replicas = any(node.dp > 1 for node in layout.nodes.values())
        settings = self._node if has_replicas else self._node.without_expert_parallelism()
        try:
            with LocalCluster(layout.cluster(), settings, RouterSettings(), "127.0.0.1", 0) as running:
                self._check_answers(running.url, result)
                result.speeds = self._measure(running.url)
                _check_nothing_failed(asyncio.run(read_cluster(running.url)), is_split=bool(layout.prefill))
        except (OperatorError, aiohttp.ClientError, TimeoutError) as error:
            result.verdict = "skipped" if _NO_MEMORY in str(error) else "FAILED"
            result.cause = str(error) or repr(error)
        return result

    def _check_answers(self, url: str, result: LayoutResult) -> None:
        node = min(asyncio.run(read_cluster(url))["nodes"], key=lambda each: each["pages"]["total"])
        self._check_pool(pool_tokens := node["pages"]["total"] * self._node.page_size)
        if not self._reference:
            context = self._node.max_model_len or self._config.max_position_embeddings
            self._prompts = _copying_prompts(url, min(_LONGEST_PROMPT, context - _NEW_TOKENS, pool_tokens // 2))
            self._reference, result.verdict = _generate(url, self._prompts), "reference"
            return
        pairs = zip(self._reference, _generate(url, self._prompts), strict=True)
        result.logprob_error = max(fmean(logprob_errors(*pair)) for pair in pairs)
        tolerance = _FLOAT32_TOLERANCE if node["fingerprint"]["kv_dtype"] == "float32" else _TOLERANCE
        if result.logprob_error > tolerance:
            raise StartupError(f"its logprobs differ from the reference's by more than {tolerance}")
        result.verdict = "ok"

    def _check_pool(self, pool_tokens: int) -> None:
        """A layout in which the weights only just fit would refuse the long requests, which is no fault of its own."""
        lengths = [sum(each) for workload in self._workloads for each in workload.lengths]
        lengths += [len(prompt) + _NEW_TOKENS for prompt in self._prompts]
        if (longest := max(lengths, default=0)) > pool_tokens:
            raise StartupError(f"it has {_NO_MEMORY} for a sequence of {longest} tokens, with KV for {pool_tokens}")

    def _measure(self, url: str) -> dict[str, float]:
        server = TargetServer(f"{url}/v1", vocab_size=self._config.vocab_size)
        runner = WorkloadRunner(server, {}, "kvrelay", self._repeats, BenchResults(SloTargets()))
        for workload in self._workloads:
            runner.measure(workload)
        return {figure.name: median(figure.runs["kvrelay"]) for figure in runner.results.figures}


def logprob_errors(reference: Answer, answer: Answer) -> Iterator[float]:
    """How far the two differ in the reference's token, at each position up to the first at which they part.

    Rounding may break a tie either way, and the tokens after that cannot be compared.
    """
    for token, ours, expected, found in zip(
        reference.tokens, answer.tokens, reference.top_logprobs, answer.top_logprobs, strict=True
    ):
        errors = (
            expected.get(each, min(expected.values())) - found.get(each, min(found.values())) for each in (token, ours)
        )
        yield max(map(abs, errors))
        if ours != token:
            return


def _copying_prompts(url: str, longest: int) -> list[list[int]]:
    """Lists of random codes that end by starting again, so that a model's answer is a copy from far back in its KV."""
    rng, prompts = random.Random(0), []
    for share in _PROMPT_SHARES:
        length = max(_SHORTEST_PROMPT, int(longest * share))
        text = "".join(f"Box {rng.randrange(10**4)} has the code {rng.randrange(10**6)}.\n" for _ in range(length // 8))
        ids = post_json(url, "/tokenize", {"prompt": text})["tokens"]
        prompts.append(ids[: length - _REPEATED_TOKENS] + ids[1 : 1 + _REPEATED_TOKENS])  # without a first BOS
    return prompts


def _generate(url: str, prompts: list[list[int]]) -> list[Answer]:
    sampling = {"max_new_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    logprobs = {"return_logprob": True, "top_logprobs_num": _TOP_LOGPROBS}
    return [
        Answer(
            reply["output_ids"],
            [{token: logprob for logprob, token, _ in top} for top in reply["meta_info"]["output_top_logprobs"]],
        )
        for reply in post_json(url, "/generate", {"input_ids": prompts, "sampling_params": sampling} | logprobs)
    ]


def _check_nothing_failed(cluster: dict[str, Any], is_split: bool) -> None:
    """The cluster hides a broken link or a dead node from its clients, so its counters are read."""
    counts = {name: sum(node[name] for node in cluster["nodes"]) for name in ("failed_handoffs", "fallbacks")}
    if failed := [f"{count} {name}" for name, count in (counts | {"retries": cluster["retries"]}).items() if count]:
        raise StartupError(f"it has had {' and '.join(failed)}; the log above says why")
    if is_split and not any(node["kv_bytes_received"] for node in cluster["nodes"]):
        raise StartupError("it has handed off no KV; the log above says why")
