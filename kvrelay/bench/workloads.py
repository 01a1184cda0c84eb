"""The named workloads of `kvrelay bench`, and how each is measured on a running server."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

import msgspec
import numpy as np
import uvloop
from safetensors.numpy import save_file

from kvrelay.bench.client import GREEDY_STREAM, TargetServer, post, read_whole_stream
from kvrelay.bench.conversations import Traffic
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.lora import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, LoraConfig
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings

_STANDALONE_WORKLOADS = "transfer, control, router, router-workers, steps or simulator"
_PROMPTS_PER_RUN = 9  # for workloads that measure one request's latency
LORA_RANK = 16
_RELOAD_PROMPTS = 3
_SETTLING_TOKENS = 16
_CHANCE_MATCH_TOKENS = 8  # random prompts may begin alike, but for fewer tokens than this
_MIN_DRAFTED_SHARE = 0.9  # of the draft tokens that the steps have room for
BatchLengths = list[tuple[int, int]]  # each sequence's prompt tokens and new tokens
BatchTimer = Callable[[BatchLengths], float]  # seconds for all those sequences, sent at once on fresh random prompts


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    unit: Literal["ms a step", "prompt tokens/s", "output tokens/s", "requests/s", "ms", "goodput"]
    lengths: BatchLengths
    options: dict[str, Any] = field(default_factory=dict)  # greedy if empty
    with_options: int | None = None  # how many of the sequences have them, if not all
    adapters: int = 0  # random LoRA adapters, assigned to the sequences round-robin
    traffic: Traffic | None = None  # for conversations, whose last requests are the `lengths`

    @property
    def samples(self) -> int:
        return int(self.options.get("n", 1))

    @property
    def needs_kvrelay(self) -> bool:
        """Whether it uses more than the API that other servers have too."""
        return self.name in ("reload", "verify1") or self.adapters > 0 or "json_schema" in self.options

    @property
    def needs_one_batch(self) -> bool:
        """Whether its figures mean something only if the node holds all its sequences at once."""
        return self.unit in ("ms a step", "goodput") or self.name == "backlog"

    def measure(self, seconds: BatchTimer) -> float:
        prompt_tokens, new_tokens = map(sum, zip(*self.lengths, strict=True))
        if self.unit == "prompt tokens/s":
            return prompt_tokens / seconds(self.lengths)
        if self.unit == "output tokens/s":
            return self.samples * new_tokens / seconds(self.lengths)
        if self.unit == "ms":
            return 1000 * median(seconds(self.lengths) for _ in range(_PROMPTS_PER_RUN))
        return 1000 * self.per_step(seconds)

    def per_step(self, cost: Callable[[BatchLengths], float]) -> float:
        """What each decode step adds to the cost of a run."""
        prefill_alone = cost([(prompt, 1) for prompt, _ in self.lengths])
        return (cost(self.lengths) - prefill_alone) / (self.lengths[0][1] - 1)


def _uniform(sequences: int, low: int, high: int) -> BatchLengths:
    rng = random.Random(0)
    return [(rng.randint(low, high), rng.randint(low, high)) for _ in range(sequences)]


_AGENTS = Traffic(48, concurrency=48, turns=8, new_input=(200, 1400), output=(50, 250), opening=8192, teams=2)
_DOCUMENTS = Traffic(32, concurrency=12, turns=1, new_input=(4000, 20_000), output=(100, 600))
_CONVERSATIONS = Traffic(24, concurrency=8, turns=4, new_input=(2200, 2200), output=(100, 100), opening=20_000)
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
    Workload("prefill32k", "prompt tokens/s", [(32_000, 1)] * 2),
    Workload("first", "ms", [(700, 1)]),
    Workload("rollouts", "output tokens/s", [(4096, 256)] * 16, {"n": 16, "temperature": 1}),
    Workload("agents", "output tokens/s", _AGENTS.last_requests(), traffic=_AGENTS),
    Workload("documents", "requests/s", _DOCUMENTS.last_requests(), traffic=_DOCUMENTS),
    Workload("conversations", "output tokens/s", _CONVERSATIONS.last_requests(), traffic=_CONVERSATIONS),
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
    Workload("interference", "goodput", [(8192, 16)] + [(512, 768)] * 32),  # see `at_intervals`
    Workload("backlog", "prompt tokens/s", [(12_288, 1)] + [(12_000, 2048)] * 10),  # see `without_pause`
]


def find_workloads(names: str) -> list[Workload]:
    known = {workload.name: workload for workload in GPU_WORKLOADS + CPU_WORKLOADS + OTHER_WORKLOADS}
    try:
        return [known[name] for name in dict.fromkeys(names.replace(",", " ").split() or [names])]
    except KeyError as error:
        raise StartupError(
            f"there is no workload {error}; choose from {', '.join(known)}, or, alone, {_STANDALONE_WORKLOADS}"
        ) from error


class CompletionTimer:
    """Times a batch of streamed completions on fresh random prompts."""

    def __init__(self, server: TargetServer, fields: dict[str, Any]) -> None:
        """`fields` are added to each body."""
        self._server, self._fields = server, GREEDY_STREAM | fields
        self._rng = np.random.default_rng()  # not seeded, as the server may have cached an earlier command's prompts

    def __call__(self, workload: Workload, lengths: BatchLengths) -> float:
        options = [workload.options if n < (workload.with_options or len(lengths)) else {} for n in range(len(lengths))]
        if workload.adapters:
            options = [each | {"model": adapter_name(n % workload.adapters)} for n, each in enumerate(options)]
        bodies = [self._body(*pair, each) for pair, each in zip(lengths, options, strict=True)]
        seconds, replies = uvloop.run(self._time(bodies))
        for (_, new_tokens), reply in zip(lengths, replies, strict=True):
            _check_reply(reply, new_tokens, workload.samples)
        return seconds

    def _body(self, prompt_tokens: int, new_tokens: int, options: dict[str, Any]) -> bytes:
        prompt = self._rng.integers(self._server.vocab_size, size=prompt_tokens).tolist()
        return msgspec.json.encode({"prompt": prompt, "max_tokens": new_tokens} | self._fields | options)

    async def _time(self, bodies: list[bytes]) -> tuple[float, list[bytes]]:
        async with self._server.session() as session:
            started = time.perf_counter()
            replies = await asyncio.gather(*(post(session, f"{self._server.base}/completions", b) for b in bodies))
            return time.perf_counter() - started, replies


def _check_reply(events: bytes, new_tokens: int, samples: int) -> None:
    """A run counts only if every token was generated and its prompts did not come from a cache."""
    cached = read_whole_stream(events, samples * new_tokens).cached_tokens or 0
    if samples == 1 and cached >= _CHANCE_MATCH_TOKENS:  # samples do share their prompt
        raise StartupError(f"{cached} tokens of a fresh prompt came from the server's cache")


async def measure_reload(url: str, vocab_size: int, tokens: int, repeats: int) -> dict[str, list[float]]:
    """The `reload` workload: TTFT in ms when a prompt is computed, and when its KV is loaded from the host cache.

    The prompts of a run evict each other from the device's pool.
    """
    rng, runs = np.random.default_rng(1), {"kvrelay": list[float](), "recomputed": list[float]()}
    async with TargetServer(url).session() as session:

        async def first_token(prompt: np.ndarray) -> float:
            body = msgspec.json.encode({"prompt": prompt.tolist(), "max_tokens": 1, "temperature": 0})
            await asyncio.sleep(0.1)  # lets the previous prompt reach the host cache
            started = time.perf_counter()
            await post(session, f"{url}/v1/completions", body)
            return 1000 * (time.perf_counter() - started)

        for _ in range(repeats):
            prompts = rng.integers(vocab_size, size=(_RELOAD_PROMPTS, tokens + 1))  # the last is always computed
            runs["recomputed"].append(median([await first_token(prompt) for prompt in prompts]))
            before = await _loaded_tokens(url)
            runs["kvrelay"].append(median([await first_token(prompt) for prompt in prompts]))
            if await _loaded_tokens(url) - before != _RELOAD_PROMPTS * tokens:
                flags = f"--kv-tokens {2 * tokens} --host-cache-tokens {4 * tokens}"
                raise StartupError(
                    f"the prompts did not come whole from host memory; use one prefill node, and {flags}"
                )
    return runs


async def _loaded_tokens(url: str) -> int:
    return sum(node["host_hit_tokens"] for node in (await read_cluster(url))["nodes"])


async def measure_verify_step(
    url: str, vocab_size: int, lengths: tuple[int, int], draft_tokens: int, repeats: int
) -> list[float]:
    """The `verify1` workload: ms per speculative decoding step of one sequence.

    Suffix lookup proposes drafts only in text that repeats itself.
    """
    (prompt_tokens, new_tokens), runs = lengths, []
    async with TargetServer(url).session() as session:

        async def generate(prompt: list[int], count: int) -> tuple[float, dict[str, Any]]:
            sampling, started = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}, time.perf_counter()
            body = msgspec.json.encode({"input_ids": prompt, "sampling_params": sampling})
            reply = msgspec.json.decode(await post(session, f"{url}/generate", body))
            return time.perf_counter() - started, reply

        prompt = random.Random(0).choices(range(vocab_size), k=prompt_tokens)
        prompt += (await generate(prompt, _SETTLING_TOKENS))[1]["output_ids"]
        await generate(prompt, 1)  # so that all runs find it cached
        for _ in range(repeats):
            (first, _), (seconds, reply) = await generate(prompt, 1), await generate(prompt, new_tokens)
            steps = new_tokens - 1 - reply["meta_info"].get("spec_accept_token_num", 0)
            if (
                drafted := reply["meta_info"].get("spec_draft_token_num", 0)
            ) < _MIN_DRAFTED_SHARE * draft_tokens * steps:
                needs = "--draft-model, or --draft-lookup with --shape llama-8b-echo"
                raise StartupError(f"verify1 needs {needs}; {steps} steps had {drafted} draft tokens")
            runs.append(1000 * (seconds - first) / steps)
    return runs


def adapter_name(number: int) -> str:
    return f"random-{number}"


def with_random_adapters(node: NodeSettings, config: ModelConfig, count: int, scratch: Path) -> NodeSettings:
    """Node settings with `count` more LoRA adapters, whose random weights are written under `scratch`."""
    flags = [
        f"{adapter_name(n)}={_write_random_adapter(config, scratch / adapter_name(n), seed=n)}" for n in range(count)
    ]
    return replace(node, lora=[*(node.lora or ()), *flags]) if flags else node


def _write_random_adapter(config: ModelConfig, folder: Path, seed: int) -> Path:
    """Writes a PEFT adapter on all seven projections of every layer."""
    hidden, inner, rng = config.hidden_size, config.intermediate_size, np.random.default_rng(seed)
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for name, (outputs, inputs) in (attention | mlp).items():
            module = f"base_model.model.model.layers.{layer}.{'mlp' if name in mlp else 'self_attn'}.{name}_proj"
            for factor, shape in (("A", (LORA_RANK, inputs)), ("B", (outputs, LORA_RANK))):
                values = 0.02 * rng.standard_normal(shape, np.float32)
                tensors[f"{module}.lora_{factor}.weight"] = values.astype(np.float16)
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS_FILE)
    (folder / ADAPTER_CONFIG_FILE).write_bytes(msgspec.json.encode(LoraConfig("LORA", LORA_RANK, lora_alpha=LORA_RANK)))
    return folder
