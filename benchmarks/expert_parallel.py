"""What one rank of a data-parallel node costs: `python -m benchmarks.expert_parallel decode|agreement`.

`decode` needs one GPU with 60 GB. It times one rank's share of DeepSeek-V3 at EP 32 in FP8, with random weights. The
exchange is left out, but the rank's experts get as many tokens as all 32 ranks would send, routed uniformly.
`agreement` needs no GPU. It times the step agreement among processes on this host.
"""

import argparse
import json
import multiprocessing
import socket
import time
from collections import Counter
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, distributed

from kvrelay.bench.hardware import measure_copy_rate, step_bytes
from kvrelay.bench.shapes import SHAPES, write_tokenizer
from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_and_validate
from kvrelay.engine.batch import GraphSize, HostBatch
from kvrelay.engine.expert_parallel.agreement import ANY_GRAPH, StepAgreement, StepShape
from kvrelay.engine.expert_parallel.dispatch import DispatchShape, Tokens
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.parallel import ParallelGroups
from kvrelay.engine.model_runner import ModelRunner, load_models
from kvrelay.engine.quantization import Fp8Tensor, quantize
from kvrelay.engine.sizing import choose_sizes
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from kvrelay.settings import NodeSettings

RANKS, CONTEXT, BATCHES = 32, 2000, (64, 128)
DEEPSEEK_V3 = SHAPES["deepseek-v2-lite"] | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "topk_method": "noaux_tc",
    "n_group": 8,
    "topk_group": 4,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


class NoExchange:
    """A dispatcher that sends nothing. Each layer gets what an all-gather would bring, made beforehand."""

    def __init__(self, shape: DispatchShape) -> None:
        self._shape, self._calls, self._made = shape, 0, dict[tuple[int, int], Tokens]()

    def dispatch(self, tokens: Tokens, most_rows: int) -> "NoExchange":
        self._calls, self._rows = self._calls + 1, len(tokens.slots)
        if (most_rows, 0) not in self._made:  # in the run before a capture
            self._made |= {(most_rows, n): self._make(tokens, RANKS * most_rows) for n in range(8)}
        self._received = self._made[most_rows, self._calls % 8]
        return self

    def received(self) -> Tokens:
        return self._received

    def combine(self, outputs: Tensor) -> Callable[[], Tensor]:
        return lambda: outputs[: self._rows]

    def _make(self, like: Tokens, rows: int) -> Tokens:
        shape = self._shape
        x = torch.randn(rows, shape.hidden_size, dtype=like.x.dtype, device=shape.device)
        weights, slots = torch.rand(rows, RANKS * shape.slots_per_rank, device=shape.device).topk(shape.per_token)
        return Tokens(quantize(x) if isinstance(like.x, Fp8Tensor) else x, slots.int(), weights / 4)


def load_rank(layers: int, device: str) -> ModelRunner:
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with TemporaryDirectory() as folder, patch("kvrelay.engine.expert_parallel.layer.open_dispatcher") as opened:
        opened.side_effect = lambda _, shape: NoExchange(shape)
        fields = DEEPSEEK_V3 | {"num_hidden_layers": layers, "first_k_dense_replace": max(1, round(3 * layers / 61))}
        Path(folder, "config.json").write_text(json.dumps(fields))
        write_tokenizer(1000, Path(folder))
        settings = NodeSettings(
            model=folder,
            load_format="dummy",
            device=device,
            kv_tokens=max(BATCHES) * (CONTEXT + 16),
            max_model_len=2 * CONTEXT,
            max_sequences=max(BATCHES),
            step_tokens=max(BATCHES),
        )
        checkpoint, _ = find_and_validate(settings)
        sizes = choose_sizes(settings, checkpoint.config, ParallelConfig(dp=RANKS))
        groups = ParallelGroups(data=distributed.group.WORLD, agreement=StepAgreement([]))
        model = load_models(checkpoint, None, sizes, groups).model

    def random_kv(size: int, device: torch.device) -> Tensor:
        return torch.randn(-(-size // 2), dtype=torch.bfloat16, device=device).view(torch.uint8)[:size]

    return ModelRunner(model, None, KvMemory.allocate(model.config, Shard(), sizes, random_kv), sizes)


@torch.inference_mode()
def time_decode(runner: ModelRunner, steps: int) -> None:
    from kvrelay.engine.cuda_graphs import CudaGraphRunner  # needs Triton

    [forward], sizes = runner.forwards, runner.sizes
    rate, config = measure_copy_rate(sizes.device), sizes.parallel.rank_config(forward.model.config)
    print(f"{config.num_hidden_layers} layers in {sizes.precision}; the card copies {rate / 1e12:.2f} TB/s")
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.cuda.synchronize()
    for batch in BATCHES:
        graphs = CudaGraphRunner(forward.forward, forward.packer, sizes, [GraphSize(batch, batch, 0)])
        pages = np.arange(batch * -(-CONTEXT // sizes.page_size), dtype=np.int32).reshape(batch, -1)
        plan = [Span([row], CONTEXT - 1, own, SamplingParams(1)) for row, own in enumerate(pages)]
        staged = forward.packer.stage(HostBatch(plan, sizes.page_size))
        for count in (steps // 4, steps):  # the first round lets the clocks settle
            started = time.perf_counter()
            for _ in range(count):
                assert graphs.replay(staged) is not None
            torch.cuda.synchronize()
        step = (time.perf_counter() - started) / steps
        limit = step_bytes(config, sizes.precision, sizes.device, batch, CONTEXT) / rate
        print(f"{batch} sequences: {1000 * step:.2f} ms a step, limit {1000 * limit:.2f} ms, {limit / step:.0%}")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            graphs.replay(staged)
            torch.cuda.synchronize()
        on_device = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
        print_kernels([each for each in on_device if not each.name.startswith("Memcpy HtoD")])  # not in the graph


def print_kernels(kernels: list) -> None:
    """A kernel may start while the one before still runs, so each is charged the time from that one's end.

    The shared experts run on a second stream, so their kernels take some of the time of those that they run beside.
    """
    micros, launches, ended = Counter[str](), Counter[str](), None
    for kernel in sorted(kernels, key=lambda each: each.time_range.end):
        micros[kernel.name] += kernel.time_range.end - (ended or kernel.time_range.start)
        launches[kernel.name] += 1
        ended = kernel.time_range.end
    for name, total in micros.most_common(20):
        print(
            f"  {total / 1000:7.3f} ms {launches[name]:4} x {total / launches[name]:7.1f} us  {name[:70]}", flush=True
        )


def time_agreement(ranks: int, steps: int) -> None:
    """The CPU time leaves out the wait for the slowest rank, which with fewer cores than ranks is most of the time."""
    peers: list[list[socket.socket]] = [[] for _ in range(ranks)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for first, second in combinations(range(ranks), 2):
            peers[first].append(socket.create_connection(listener.getsockname()))
            peers[second].append(listener.accept()[0])
    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()

    def run(own: list[socket.socket]) -> None:
        for peer in own:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        agreement, times, cpu = StepAgreement(own), [], time.thread_time()
        for _ in range(steps):
            started = time.perf_counter()
            agreement.agree(StepShape(64, ANY_GRAPH))
            times.append(time.perf_counter() - started)
        results.put(((time.thread_time() - cpu) / steps, median(times)))

    for own in peers:
        forking.Process(target=run, args=(own,)).start()
    cpu, wall = (1000 * max(column) for column in zip(*(results.get() for _ in peers), strict=True))
    print(f"{ranks} ranks agree in {cpu:.3f} ms of the slowest one's CPU time, and a median of {wall:.3f} ms in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["decode", "agreement"])
    parser.add_argument("--layers", type=int, default=61, help="of the model; fewer load sooner")
    parser.add_argument("--ranks", type=int, default=8, help="of the agreement")
    options = parser.parse_args()
    if options.what == "decode":
        time_decode(load_rank(options.layers, "cuda"), steps=40)
    else:
        time_agreement(options.ranks, steps=2000)
