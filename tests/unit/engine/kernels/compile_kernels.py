"""Compiles the kernels for a card that need not be present, at the shapes that take the most shared memory.

    python -m tests.unit.engine.kernels.compile_kernels CAPABILITY,... PRECISION,... WORKLOAD,...

It prints a line of JSON for each compiled kernel. It is a program, because the tests' own Triton is the interpreter.
"""

import itertools
import json
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvrelay.checkpoint.config import ExpertGroups, MoEConfig
from kvrelay.checkpoint.families.deepseek_v4 import Compression
from kvrelay.checkpoint.mamba import MambaConfig
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.batch import GraphSize, MetadataPacker, PageLayout
from kvrelay.engine.expert_parallel.dispatch import Tokens
from kvrelay.engine.kernels import elementwise, gated_residual, wide_qk_norm
from kvrelay.engine.kernels.attention.backend import TritonAttention
from kvrelay.engine.kernels.attention.block_sparse import TritonBlockSparse
from kvrelay.engine.kernels.attention.decode import DecodeAttention
from kvrelay.engine.kernels.attention.prefill import PrefillAttention
from kvrelay.engine.kernels.attention.verify import VerifyAttention, verify_tiling
from kvrelay.engine.kernels.compressed_attention.backend import TritonCompressedAttention
from kvrelay.engine.kernels.delta_rule import TritonDeltaRule
from kvrelay.engine.kernels.group_gemm import takes_fp8
from kvrelay.engine.kernels.hyper_connection import read_streams
from kvrelay.engine.kernels.lora import LoRAMapping, TritonLoRA
from kvrelay.engine.kernels.mamba import TritonSsm
from kvrelay.engine.kernels.mla.backend import TritonMLA
from kvrelay.engine.kernels.mla.queries_hopper import project_queries
from kvrelay.engine.kernels.mla.sparse import TritonSparseMLA
from kvrelay.engine.kernels.moe_gemm import ExpertStack, choose_tiling, down_gemm, gate_up_gemm
from kvrelay.engine.kernels.moe_routing import ExpertQueues, queue_tokens, route_to_slots, route_tokens
from kvrelay.engine.kernels.moe_slots import SlotBuffers, TritonLocalExperts
from kvrelay.engine.kernels.ops import TRITON_OPS
from kvrelay.engine.kernels.sampling import sample
from kvrelay.engine.layers.attention import AttentionShape, QKVLayout
from kvrelay.engine.layers.block_sparse import BlockIndexerShape
from kvrelay.engine.layers.compressed_attention import CompressedAttentionShape, CompressedCacheShape, Compressor
from kvrelay.engine.layers.delta_rule import DeltaParams
from kvrelay.engine.layers.fused_weight import FusedWeight, Projection
from kvrelay.engine.layers.gated_residual import BlockOutput
from kvrelay.engine.layers.hyper_connection import HyperConnection, Residual
from kvrelay.engine.layers.lora import LoRAWeights
from kvrelay.engine.layers.mla import MLAShape
from kvrelay.engine.layers.moe import SWIGLU, ClampedSwiGLU, ExpertOptions, ExpertWeights, MoEGate
from kvrelay.engine.layers.norm import QKNorm, RMSNorm
from kvrelay.engine.layers.recurrent import DECODE_COLUMNS, PREFILL_COLUMNS, ConvWeights
from kvrelay.engine.layers.sparse_mla import IndexerShape, LayerNorm
from kvrelay.engine.layers.ssm import SsmParams
from kvrelay.engine.quantization import FP8, Fp8Tensor, split_rows
from kvrelay.scheduler.sequence import SpecConfig
from kvrelay.transfer.backends.cuda_ipc import copy_ranges
from tests.support.group_weights import FORMATS, random_weight
from tests.support.shared_steps import Branch, attention_sizes, shared_batch
from tests.unit.engine.kernels.helpers import as_generation

META = torch.device("meta")


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def empty_tables(capacity):
    return {name: empty(size) for name, size in capacity.items()}


def matrix(rows, columns, dtype, fp8):
    values = empty(rows, columns, dtype=FP8 if fp8 else dtype)
    return Fp8Tensor(values, empty(rows, dtype=torch.float32), dtype) if fp8 else values


def kv_scales(heads, fp8):
    return empty(2, heads, dtype=torch.float32) if fp8 else None


def moe_gemms(dtype, fp8, rows=16, draw=None):
    count, hidden, width = 128, 2048, 768
    queues = ExpertQueues(empty(count), empty(count, 64), empty(64, 8, dtype=torch.float32))
    draw = draw or partial(matrix, dtype=dtype, fp8=fp8)
    gate_ups, downs = draw(count * 2 * width, hidden), draw(count * hidden, width)
    inner = gate_up_gemm(
        matrix(64, hidden, dtype, fp8), gate_ups, queues, choose_tiling(gate_ups, rows, 2 * width, False)
    )
    tiling, counts = choose_tiling(downs, rows, hidden, True), empty(2, count, dtype=torch.int64)
    down_gemm(matrix(*inner.shape, dtype, fp8), downs, queues, tiling, counts, empty(8, 64, hidden, dtype=dtype))


def moe(dtype, fp8):
    for rows in (16, 32) if dtype == torch.float32 else (16, 32, 64, 128):
        moe_gemms(dtype, fp8, rows)
    shape = MoEConfig(layers=(0,), count=256, per_token=8, width=256, groups=ExpertGroups(8, 4, 2))
    for rows in (1, 1000):
        route_tokens(shape, empty(rows, 7168, dtype=dtype), MoEGate(empty(256, 7168, dtype=dtype), None), empty(1))
    queue_tokens(256, empty(100, 8, dtype=torch.int64), empty(100, 8, dtype=dtype), empty(1))
    expert_parallel(dtype, fp8)


def expert_parallel(dtype, fp8, draw=None):
    """One of 32 ranks of DeepSeek-V3, with 128 rows from each."""
    whole = MoEConfig(layers=(0,), count=256, per_token=8, width=2048, groups=ExpertGroups(8, 4, 2))
    router, counts = MoEGate(empty(256, 7168, dtype=dtype), None), empty(2, 256, dtype=torch.int64)
    route_to_slots(whole, empty(128, 7168, dtype=dtype), router, empty(1), None, empty(256, 64), counts)
    draw, local = draw or partial(matrix, dtype=dtype, fp8=fp8), ParallelConfig(dp=32).local_experts(whole)
    weights = (ExpertWeights(FusedWeight([draw(2048, 7168)] * 2), FusedWeight([draw(7168, 2048)])) for _ in range(8))
    buffers = SlotBuffers.allocate(local, 8, 4096, empty(0, 7168, dtype=dtype))
    experts = TritonLocalExperts(whole, local, weights, 0, SWIGLU, buffers)
    x = experts.prepare(empty(4096, 7168, dtype=dtype))
    experts.compute(Tokens(x, empty(4096, 8), empty(4096, 8, dtype=torch.float32)))


def expert_parallel_groups(dtype, fp8):
    for name in ("block-fp8", "mxfp4"):
        expert_parallel(dtype, fp8, partial(random_weight, name, device=META, dtype=dtype))


def long_queues(dtype, fp8):
    """Experts in each format and with each kind of activation, in a prefill."""
    shape, counts = MoEConfig(layers=(0,), count=4, per_token=2, width=512), empty(2, 4, dtype=torch.int64)
    clamped = ExpertOptions(ClampedSwiGLU(1.702, 7.0), empty(4, 1024, dtype=dtype), empty(4, 512, dtype=dtype))
    options = {"mxfp4": clamped, "nvfp4": ExpertOptions("relu2"), "block-fp8": ExpertOptions("gelu", limit=10.0)}
    queues = ExpertQueues(empty(4), empty(4, 256), empty(256, 2, dtype=torch.float32))
    for name in FORMATS:
        weight = random_weight(name, 512, 512, META, dtype)
        shards = 1 if name == "nvfp4" else 2
        experts = [ExpertWeights(FusedWeight([weight] * shards), FusedWeight([weight])) for _ in range(4)]
        ExpertStack(shape, experts, 512, counts, options.get(name, SWIGLU)).run(empty(256, 512, dtype=dtype), queues)


def attention(dtype, fp8):
    narrow = (32, 64, None), (8, 128, None), (32, 128, None), (128, 128, 1024)
    for heads, dim, window in (*narrow, (8, 256, None), (32, 256, 1024), (16, 512, None)):
        shape = AttentionShape(heads, 2, dim, 0.1, None, window, PageLayout(16, 64, bool(window)))
        qkv, out = empty(8, heads + 4, dim, dtype=dtype), empty(8, heads, dim, dtype=dtype)
        cache = empty(2, 1024, 2, dim, dtype=FP8 if fp8 else dtype)
        for rows in (qkv, empty(2048, *qkv.shape[1:], dtype=dtype)):
            tables = empty(1, 8), empty(1, 5), empty(16)
            PrefillAttention(shape, dtype, META)(rows, cache, out, *tables, kv_scales(2, fp8))
        if (heads, dim) in ((8, 128), (8, 256), (32, 256)):  # about Gemma's, with images
            PrefillAttention(shape, dtype, META).compile_for_horizons(dtype, cache.dtype)
        decode = DecodeAttention(shape, attention_sizes(256, dtype, cache.dtype, META))
        decode(qkv, cache, out, empty_tables(decode.capacities(256)[-1]), empty(16), kv_scales(2, fp8))


def verification(dtype, fp8):
    for heads, dim, window, gated in (
        (8, 128, None, False),
        (16, 128, 1024, False),
        (16, 64, None, False),
        (8, 256, None, True),
    ):
        shape = AttentionShape(heads, 2, dim, 0.1, None, window, PageLayout(16, 64), QKVLayout(gated=gated))
        qkv, out = empty(8, heads * (1 + gated) + 4, dim, dtype=dtype), empty(8, heads, dim, dtype=dtype)
        cache = empty(2, 1024, 2, dim, dtype=FP8 if fp8 else dtype)
        verify = VerifyAttention(shape, verify_tiling(shape, attention_sizes(8, dtype, cache.dtype, META), 8), META)
        verify(qkv, cache, out, empty_tables(verify.tiles.capacity(8, 8)), empty(16), kv_scales(2, fp8))
    shape, sizes = (
        MLAShape(8, 512, 128, 64, 128, True, 0.1, PageLayout(16, 32)),
        attention_sizes(8, dtype, cache.dtype, META),
    )
    sizes.spec_config, sizes.step_tokens = SpecConfig(3, 8, "chain"), 8
    backend = TritonMLA(shape, empty(8, 64).float(), sizes)
    backend.bind(empty_tables(backend.capacities(GraphSize(8, 8, 0))[1]), empty(16), None)
    weight, cache = empty(8, 256, 512, dtype=dtype), empty(1024, 576, dtype=cache.dtype)
    backend.attend(empty(8, 8, 192, dtype=dtype), weight, cache, kv_scales(1, fp8))


def device_tokens(dtype, fp8):
    TRITON_OPS.read_tokens(empty(8), empty(2**16), 100)
    TRITON_OPS.keep_accepted(empty(8), empty(8), empty(2**16), 16)
    TRITON_OPS.apply_patches(empty(8), empty(64), empty(0, 3))
    TRITON_OPS.scaled_copy(empty(8, 4096, dtype=dtype), 1.0)


def prefill_steps(dtype, fp8):
    """The backend of the 8B shape: a step of padding as in a CUDA graph, a longer one, and then real steps."""
    shape, kv_dtype = AttentionShape(32, 8, 128, 0.1, None, None, PageLayout(16, 64)), FP8 if fp8 else dtype
    backend = TritonAttention(shape, attention_sizes(8, dtype, kv_dtype, META, max_tokens=0))
    packer, pool = MetadataPacker([backend], META), empty(8, 4096, 2, 128, dtype=kv_dtype)
    steps = [(rows, packer.layouts(GraphSize(rows, 8, 1))[0], None) for rows in (16, 2047)]
    for context, rows in (0, 2), (8000, 128), (70, 513), (0, 1025), (32000, 4096):
        staged = packer.stage(shared_batch([Branch(context + rows, chunk=rows)], 16))
        steps.append((rows, staged.layout, staged))
    for layer, (rows, layout, staged) in enumerate(steps):
        packer.upload(layout, staged)
        backend.attend(empty(rows, 48, 128, dtype=dtype), pool[:, layer % 4 * 16 :], kv_scales(8, fp8))


def prefill_heads(dtype, fp8):
    """The layers of gpt-oss, Qwen3.5 and Gemma 4."""
    for heads, kv_heads, dim, window, gated, has_sinks in (
        (64, 8, 64, 128, False, True),
        (16, 4, 256, None, True, False),
        (32, 16, 256, 1024, False, False),
        (32, 4, 512, None, False, False),
    ):
        layouts, tensor = (PageLayout(16, 64), QKVLayout(gated=gated)), partial(empty, dtype=dtype)
        shape = AttentionShape(heads, kv_heads, dim, 0.1, None, window, *layouts, has_sinks)
        tensors = (
            tensor(8, heads * (1 + gated) + 2 * kv_heads, dim),
            tensor(kv_heads, 1024, 2, dim),
            tensor(8, heads, dim),
        )
        tables, sinks = (empty(1, 8), empty(0, 5), empty(16)), tensor(heads) if has_sinks else None
        PrefillAttention(shape, dtype, META)(*tensors, *tables, sinks=sinks)


def mla(dtype, fp8):
    precision, scales = SimpleNamespace(dtype=dtype, kv_dtype=FP8 if fp8 else dtype), kv_scales(1, fp8)
    sizes = SimpleNamespace(
        precision=precision, device=META, step_tokens=512, max_tokens=2**17, max_spans=8, spec_config=None
    )
    backend = TritonMLA(MLAShape(128, 512, 128, 64, 128, True, 0.1, PageLayout(16, 32)), empty(8, 64).float(), sizes)
    shared = {"lanes": 2, "pieces": 5, "members": 3}  # which only fewer heads have, but the kernel's size is the same
    backend.bind(empty_tables(backend.capacities(GraphSize(8, 8, 0))[0] | shared), empty(16), None)
    cache, norm = empty(1024, 576, dtype=FP8 if fp8 else dtype), RMSNorm(empty(512, dtype=dtype), 1e-6)
    queries = backend.store(
        empty(1, 8, 128 * 192, dtype=dtype), empty(1, 8, 576, dtype=dtype), norm, empty(8), cache, scales
    )
    backend.attend(queries, empty(128, 256, 512, dtype=dtype), cache, scales)
    backend.warm_up(8)


def mla_queries(dtype, fp8):
    """DeepSeek-V3's, in tiles of each height."""
    shape = MLAShape(128, 512, 128, 64, 128, True, 0.1, PageLayout(16, 32))
    weights = random_weight("block-fp8", 128 * 192, 1536, META, dtype), empty(128, 256, 512, dtype=dtype)
    for rows in 16, 32, 64, 128:
        x, tables = matrix(rows, 1536, dtype, fp8=True), (empty(8, 64).float(), empty(rows), empty(rows))
        project_queries(shape._replace(interleaved=not fp8), x, *weights, *tables, rows, kv_scales(1, fp8))


def sparse_mla(dtype, fp8):
    """With GLM-5's heads, which are the largest, and the indexer of DeepSeek-V3.2, which has the most heads."""
    precision, scales = SimpleNamespace(dtype=dtype, kv_dtype=FP8 if fp8 else dtype), kv_scales(1, fp8)
    sizes = SimpleNamespace(
        precision=precision, device=META, step_tokens=512, max_tokens=2**17, max_spans=8, spec_config=None
    )
    shape, indexer = (
        MLAShape(8, 512, 192, 64, 256, True, 0.1, PageLayout(16, 32)),
        IndexerShape(64, 128, 64, False, 2048),
    )
    backend, cache = (
        TritonSparseMLA(shape, empty(8, 64).float(), indexer, sizes),
        empty(1024, 704, dtype=precision.kv_dtype),
    )
    tables = backend.capacities(GraphSize(8, 8, 0))[-1]
    backend.bind(empty_tables(tables), empty(16), None)
    norm = LayerNorm(empty(128).float(), empty(128).float(), 1e-6)
    backend.store_index_keys(empty(2, 8, 128, dtype=dtype), norm, empty(8), cache[:, 576:])
    backend.select(empty(8, 64, 128, dtype=dtype), empty(8, 64, dtype=dtype), empty(8), cache[:, 576:])
    backend.attend(empty(8, 8, 256, dtype=dtype), empty(8, 448, 512, dtype=dtype), cache[:, :576], scales)
    backend.warm_up(8)


def qk_norm_over_all_heads(dtype, fp8):
    qkv, norm = empty(8, 8192, dtype=dtype), QKNorm(empty(6144, dtype=dtype), empty(1024, dtype=dtype), 1e-6)
    wide_qk_norm.normalize(qkv, norm, wide_qk_norm.mean_squares(qkv, norm), ranks=1)


def mamba(dtype, fp8):
    for head, state in ((64, 128), (256, 256)):
        shape = MambaConfig(
            n_heads=16, d_head=head, d_state=state, n_groups=1, d_conv=4, slices=2, conv_bias=True, proj_bias=False
        )
        backend, channels = TritonSsm(shape, META), shape.slices * shape.conv_channels
        backend.bind({"decode": empty(DECODE_COLUMNS), "prefill": empty(PREFILL_COLUMNS)}, empty(16), None)
        params = SsmParams(ConvWeights(empty(4, channels).float(), empty(channels).float()), *empty(3, 16).float())
        projected = empty(8, shape.in_proj_size, dtype=dtype)
        y = backend.run(projected, params, empty(2, 4, sum(shape.state_values)).float())
        backend.gated_norm(y, projected, RMSNorm(empty(shape.inner_size, dtype=dtype), 1e-6), None)


def delta_net(dtype, fp8):
    """A layer of Qwen3.5-9B."""
    shape = MambaConfig(
        n_heads=32, d_head=128, d_state=128, n_groups=16, d_conv=4, slices=32, conv_bias=False, proj_bias=False
    )
    backend, channels = TritonDeltaRule(shape, META), shape.slices * shape.conv_channels
    backend.bind({"decode": empty(DECODE_COLUMNS), "prefill": empty(PREFILL_COLUMNS)}, empty(16), None)
    conv, norm = ConvWeights(empty(4, channels).float(), empty(channels).float()), RMSNorm(empty(128).float(), 1e-6)
    params = DeltaParams(conv, empty(64, 4096, dtype=dtype), *empty(2, 32).float(), norm)
    cache = empty(32, 4, sum(shape.state_values)).float()
    backend.run(empty(8, 4096, dtype=dtype), empty(8, 12288, dtype=dtype), params, cache)


def qwen4(dtype, fp8):
    """A sparse step with the default indexer of each size, and the gated residual."""
    shape = AttentionShape(16, 2, 256, 0.1, None, None, PageLayout(16, 16), QKVLayout(gated=True))
    sizes = SimpleNamespace(**vars(attention_sizes(8, dtype, dtype, META)), page_size=16, step_tokens=512)
    for indexer in BlockIndexerShape(16, 256, 4, 512), BlockIndexerShape(4, 128, 4, 512):
        backend, keys = TritonBlockSparse(indexer, shape, sizes), empty(1024, indexer.head_dim, dtype=dtype)
        backend.bind(empty_tables(backend.capacities(GraphSize(8, 8, 0))[-1]), empty(16), None)
        backend.store(keys[:8], keys, backend.slot_mapping)
        backend.select(empty(8, indexer.heads, indexer.head_dim, dtype=dtype), keys[3::4])
    backend.attend(empty(8, 36, 256, dtype=dtype), empty(2, 1024, 2, 256, dtype=dtype))
    streams, block = (
        empty(8, 4, 5120, dtype=dtype),
        BlockOutput(empty(2, 8, 5120, dtype=dtype), empty(8, 4, dtype=dtype)),
    )
    gated_residual.gated_mean(gated_residual.add_and_norm(streams, block, RMSNorm(empty(20480).float(), 1e-6)), streams)


def deepseek_v4(dtype, fp8):
    """Flash's three kinds of layer on eight ranks and on one, with few rows and with many, and a hyper-connection."""
    sizes = SimpleNamespace(**vars(attention_sizes(8, dtype, dtype, META)), page_size=16, step_tokens=512)
    tensor, wide, layout = partial(empty, dtype=dtype), partial(empty, dtype=torch.float32), PageLayout(16, 48, 1)
    kinds = (
        (None, 8, 1),
        (Compression(128, False), 8, 16),
        (Compression(4, True), 8, 1),
        (Compression(4, True), 64, 512),
    )
    for compression, heads, rows in kinds:
        cache = compression and CompressedCacheShape(compression, PageLayout(16, 12), layout, 64, 128, 512)
        shape, entries = CompressedAttentionShape(heads, 512, heads // 8, 128, layout, cache), tensor(1024, 640)
        backend, norm = TritonCompressedAttention(shape, wide(1024, 2, 32), sizes), RMSNorm(tensor(512), 1e-6)
        backend.bind(empty_tables(backend.capacities(GraphSize(rows, rows, 0))[-1]), empty(16), None)
        backend.store(tensor(4, rows, 1536)[:, :, 1024:], norm, tensor(1024, 512))
        backend.rotate(tensor(rows, heads, 512), 1e-6)
        if compression:
            backend.store_pending(tensor(rows, 2560), tensor(1024, 2560))
            backend.compress(Compressor(wide(128, 1024), norm), tensor(1024, 2560), entries[:, :512])
        if backend.needs_selection:
            backend.select(tensor(rows, 64, 128), tensor(rows, 64), entries[:, 512:])
        backend.attend(tensor(rows, heads, 512), tensor(1024, 512), compression and entries[:, :512], wide(heads))
    for rows, hidden, logits, scales in (8, 4096, 24, 3), (512, 7168, 24, 3), (8, 4096, 4, 1):
        weights = wide(logits, 4 * hidden), wide(logits), wide(scales), RMSNorm(tensor(hidden), 1e-6)
        residual = Residual(tensor(rows, 4, hidden), wide(rows, 5, 4), tensor(6, rows, hidden))
        read_streams(residual, HyperConnection(*weights, eps=1e-6, sinkhorn_iterations=20))


def dense_layers(dtype, fp8):
    """The GEMMs, with and without LoRA, and the elementwise kernels between them."""
    lora = LoRAWeights(empty(8, 4, 2, 16, 4096, dtype=dtype), empty(8, 4, 8192, 16, dtype=dtype), [0, 4096, 8192])
    backend = object.__new__(TritonLoRA)
    gated = backend.gated_linear(lora, Projection(FusedWeight([matrix(4096, 4096, dtype, fp8)] * 2), None), "silu")
    for rows, has_adapters in itertools.product((16, 4096), (False, True)):
        backend._mapping = LoRAMapping(empty(rows), empty(1024)) if has_adapters else None
        gated(empty(rows, 4096, dtype=dtype))
    hidden, cache = empty(8, 8192, dtype=dtype), empty(8, 1024, 2, 128, dtype=FP8 if fp8 else dtype)
    elementwise.add_rms_norm(hidden[None], hidden, RMSNorm(hidden[0], 1e-6, fp8_output=fp8))
    elementwise.rope_and_store(
        empty(8, 48, 128, dtype=dtype), empty(8, 128).float(), empty(8), cache, empty(8), None, kv_scales(8, fp8)
    )
    logits = empty(8, 128_256, dtype=dtype)
    sample(logits, empty(8, 7), logits)


def group_gemms(dtype, fp8, formats=("awq",), batches=(1,)):
    """The gate-up GEMM of the 8B shape, with weights in each format."""
    for name, rows in itertools.product(formats, batches):
        weight = random_weight(name, 28672, 4096, META, dtype)
        TRITON_OPS.gated_linear(Projection(FusedWeight(split_rows(weight, [14336] * 2))))(
            empty(rows, 4096, dtype=dtype)
        )


def group_formats(dtype, fp8):
    group_gemms(dtype, fp8, FORMATS)


def group_formats_in_batches(dtype, fp8):
    group_gemms(dtype, fp8, FORMATS, (128,))


def group_batches(dtype, fp8):
    group_gemms(dtype, fp8, ("awq", "nvfp4", "block-fp8"), (32, 64, 128, 1000))


def group_odd_shapes(dtype, fp8):
    """The smallest tiles, and those of SmolLM2-360M."""
    for name, shape in itertools.product(("awq", "nvfp4", "block-fp8"), ((96, 96), (1600, 960))):
        run = TRITON_OPS.linear(Projection(FusedWeight([random_weight(name, *shape, META, dtype)])))
        for rows in (1, 1000, 128):
            run(empty(rows, shape[1], dtype=dtype))


def group_layers(dtype, fp8):
    """Narrow weights, adapters and experts."""
    lora = LoRAWeights(empty(8, 4, 1, 16, 4096, dtype=dtype), empty(8, 4, 4096, 16, dtype=dtype), [0, 4096])
    backend = object.__new__(TritonLoRA)
    for name, rows in itertools.product(("awq", "nvfp4", "block-fp8"), (32, 128)):
        draw = partial(random_weight, name, device=META, dtype=dtype)
        run = backend.row_parallel_linear(lora, Projection(FusedWeight([draw(4096, 4096)])))
        for backend._mapping in (None, LoRAMapping(empty(rows), empty(1024))):
            run(empty(rows, 4096, dtype=dtype), None)
        if rows <= 32 or dtype != torch.float32:
            moe_gemms(dtype, takes_fp8(draw(128, 128)), rows, draw)


def transfers(dtype, fp8):
    copy_ranges(np.array([(0, 16, 16)]), META)


def cuobjdump(compiled, option):
    with NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def main_loop(compiled):
    """How often each machine instruction occurs in the first loop that multiplies matrices."""
    sass = cuobjdump(compiled, "-sass")
    sass = sass.replace("WARPGROUP.DEPBAR.LE gsb0, 0x0 ", "WAIT_FOR_ALL ")  # of the `wgmma`s in flight
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", sass)
    code = [(int(address, 16), name, operands) for address, name, operands in found]
    for end, name, operands in code:
        if name == "BRA":
            begin = int(operands.rpartition("0x")[2], 16)
            loop = Counter(each for address, each, _ in code if begin <= address <= end)
            if any(each.endswith("MMA") for each in loop):
                return loop
    return {}


def compile_and_report(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
    ptx = compiled.asm["ptx"]
    report = {
        "name": compiled.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "shared_bytes": compiled.metadata.shared,
        "uses_pdl": compiled.metadata.launch_pdl,
        "uses_wgmma": "wgmma.mma_async" in ptx,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", cuobjdump(compiled, "-res-usage"))[1]),
        "has_descriptors": "tensordesc" in str(compiled.src.signature),
        "loads": Counter(re.findall(r"\b(?:ld\.global|cp\.async\.(?:c[ag]|bulk\.tensor))[.\w]*", ptx)),
        "loop": main_loop(compiled) if options.get("FORMAT") or "hopper" in compiled.name else None,
        "barriers": re.findall(r"wgmma\.wait_group|bar(?:rier)?\.sync|mbarrier\.arrive\.shared", ptx),
        "hash": compiled.hash,
    }
    print(json.dumps(report), flush=True)


def compile_for(capability, precisions, workloads):
    target = GPUTarget("cuda", capability, 32)
    # Triton keeps a target for each device, so each capability is a device of its own.
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: capability, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    with (
        as_generation(capability // 10),
        patch.object(triton.JITFunction, "run", compile_and_report),
        patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(multi_processor_count=108)),
    ):
        for workload, precision in itertools.product(workloads, precisions):
            if precision != "fp8":
                globals()[workload](getattr(torch, precision), fp8=False)
            elif capability >= 89:
                globals()[workload](torch.bfloat16, fp8=True)


if __name__ == "__main__":
    capabilities, precisions, workloads = (argument.split(",") for argument in sys.argv[1:])
    for capability in capabilities:
        compile_for(int(capability), precisions, workloads)
