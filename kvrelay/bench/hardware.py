"""Hardware limits: what each workload would achieve if only its memory traffic or its GEMMs took time."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from kvrelay.bench.workloads import Workload
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families.gemma4 import Gemma4Config
from kvrelay.checkpoint.families.qwen3_5 import Qwen35Config
from kvrelay.engine.devices import find_device
from kvrelay.engine.quantization import quantize
from kvrelay.engine.sizing import Precision, choose_precision
from kvrelay.settings import NodeSettings

_STANDARD_MODELS = "llama", "qwen3_5", "gpt_oss", "gemma4"  # the model code whose layers `_prefill_seconds` imitates


@dataclass(frozen=True, slots=True)
class HardwareLimits:
    name: str
    dtype: str
    weight_bytes: int
    kv_token_bytes: int
    expert_bytes: int  # of one expert in each layer that has any
    memory: int | None  # of a GPU
    copy_rate: float  # bytes read and written per second
    limits: dict[str, float]  # by workload, in its unit


@torch.inference_mode()
def measure_limits(settings: NodeSettings, config: ModelConfig, workloads: list[Workload]) -> HardwareLimits:
    device = find_device(settings.device)
    precision = choose_precision(settings, config, device)
    weight_bytes = precision.weight_bytes(config, device)
    kv_token_bytes = config.kv_values_per_token * precision.kv_dtype.itemsize
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    copy_rate = measure_copy_rate(device)

    limits = {}
    for workload in workloads:
        prompt_tokens, new_tokens = workload.lengths[0]
        if workload.unit == "ms a step":
            moved = step_bytes(config, precision, device, len(workload.lengths), prompt_tokens + new_tokens / 2)
            limits[workload.name] = 1000 * moved / copy_rate
        elif workload.unit == "prompt tokens/s" and config.code in _STANDARD_MODELS:
            limits[workload.name] = prompt_tokens / _prefill_seconds(config, prompt_tokens, device, precision)
    name = gpu.name if gpu else f"CPU, {torch.get_num_threads()} threads"
    memory = gpu.total_memory if gpu else None
    one_each = config.experts.parameters_per_expert(config.hidden_size) if config.experts else 0
    expert_bytes = int(one_each * _expert_weight_bytes(precision, device))
    return HardwareLimits(
        name=name,
        dtype=str(precision),
        weight_bytes=weight_bytes,
        kv_token_bytes=kv_token_bytes,
        expert_bytes=expert_bytes,
        memory=memory,
        copy_rate=copy_rate,
        limits=limits,
    )


def measure_copy_rate(device: torch.device) -> float:
    """The bytes that the device reads and writes in a second."""
    source = torch.randint(256, (2**31 if device.type == "cuda" else 2**28,), dtype=torch.uint8, device=device)
    return 2 * source.nbytes / _median_seconds(partial(torch.empty_like(source).copy_, source), device)


def step_bytes(config: ModelConfig, precision: Precision, device: torch.device, batch: int, context: float) -> float:
    """Bytes that a decode step must move: the LM head, the active weights and the KV once, and any SSM state twice."""
    head = config.vocab_size * config.hidden_size * precision.dtype.itemsize
    unread = (config.layer_parameters - config.parameters_read(batch)) * _expert_weight_bytes(precision, device)
    weights = config.layer_parameters * precision.projection_bytes(device) - unread + head
    caches = (
        each.values * precision.cache_dtype(each.kind).itemsize * entries
        for each in config.caches.values()
        for entries in [2 if each.kind == "recurrent" else min(context, each.window or context) / each.entry_tokens]
    )
    return weights + batch * sum(caches)


def _expert_weight_bytes(precision: Precision, device: torch.device) -> float:
    """Experts are in the main scheme, also where other layers are left in 16 bits and raise the average."""
    return precision.scheme.bytes_per_weight if precision.scheme and device.type != "cpu" else precision.dtype.itemsize


def _prefill_seconds(config: ModelConfig, tokens: int, device: torch.device, precision: Precision) -> float:
    """Time for every layer's GEMMs and torch's fastest causal attention, and nothing else.

    A token's experts count as one dense MLP, as if all tokens were routed alike. A recurrence counts as free.
    """
    random = partial(torch.randn, device=device, dtype=precision.dtype)
    fp8 = precision.scheme is not None and precision.scheme.code_type == "fp8" and device.type == "cuda"
    layers = [_gemm_shapes(config, layer) for layer in range(config.num_hidden_layers)]
    shapes = {shape for layer in layers for shape in layer}
    gemms = {shape: _gemm(random(tokens, shape[1]), 0.02 * random(shape), fp8) for shape in shapes}
    query = random(1, config.num_attention_heads, tokens, config.head_dim)
    key, value = random(2, 1, config.num_key_value_heads, tokens, config.head_dim)

    work = accumulate((_attention_work(config, layer, tokens) for layer in range(len(layers))), initial=0.0)
    attention_calls = [int(after) - int(before) for before, after in pairwise(work)]

    def forward() -> None:
        for layer, calls in zip(layers, attention_calls, strict=True):
            for shape in layer:
                gemms[shape]()
            for _ in range(calls):
                scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    return _median_seconds(forward, device)


def _attention_work(config: ModelConfig, layer: int, tokens: int) -> float:
    """A layer's attention FLOPs, as a multiple of those of causal attention with heads of `head_dim`."""
    if config.kind_of(layer) == "recurrent":
        return 0
    unseen = max(0, 1 - (config.window_of(layer) or tokens) / tokens) ** 2
    head_dim = config.caches[config.store_of(layer)].entry[-1] if isinstance(config, Gemma4Config) else config.head_dim
    return (1 - unseen) * head_dim / config.head_dim


def _gemm_shapes(config: ModelConfig, layer: int) -> list[tuple[int, int]]:
    """The outputs and inputs of a layer's four GEMMs."""
    hidden, inner, mixed = config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim
    projected = config.qkv_size
    if isinstance(config, Qwen35Config) and config.kind_of(layer) == "recurrent":
        projected, mixed = config.mamba.in_proj_size - config.mamba.n_heads, config.mamba.inner_size
    elif isinstance(config, Qwen35Config):
        projected += mixed  # the output gate
    if config.experts and config.has_experts(layer):
        inner = config.experts.per_token * config.experts.width + config.experts.shared_width
    if isinstance(config, Gemma4Config):
        projected, mixed = config.attention_sizes(layer)
        inner = config.mlp_width(layer) + inner * config.has_experts(layer)
    return [(projected, hidden), (hidden, mixed), (2 * inner, hidden), (hidden, inner)]


def _gemm(x: torch.Tensor, weight: torch.Tensor, fp8: bool) -> Callable[[], torch.Tensor]:
    if not fp8:
        return partial(linear, x, weight)
    (x8, x_scales, dtype), (weight8, weight_scales, _) = quantize(x), quantize(weight)
    scales = x_scales[:, None], weight_scales[None]
    return partial(torch._scaled_mm, x8, weight8.T, *scales, out_dtype=dtype, use_fast_accum=True)


def _median_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median over about a second and a half, which is long enough for a GPU's power limit to set in."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < 1.5:
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])
