"""The `steps` and `simulator` workloads, which measure a device profile on a real colocated node."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from statistics import median

import msgspec
import numpy as np
import torch
import uvloop

from kvrelay.bench import sweep, transfer
from kvrelay.bench.client import USAGE_PER_CHUNK, BodyBuilder, LoadClient, StreamRecorder, TargetServer, connect
from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.profile import DeviceProfile, StepSample, fit_request_times, fit_step_times
from kvrelay.bench.results import BenchResults
from kvrelay.bench.settings import SloTargets
from kvrelay.bench.sweep import SweepPoint
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.engine.sizing import choose_precision, choose_spread_steps, choose_step_tokens
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.placement import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.scheduler.step_cost import StepWork
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings

log = logging.getLogger(__name__)

_DECODE_ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 512  # a CPU's time is far from linear in the first few
_PROMPT_ROWS = 16, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192
_ROWS_AFTER_A_PREFIX = 64, 512, 2048
_LONG_CONTEXTS = {2: 2**14, 4: 2**15, 8: 2**16, 32: 2**17, 128: 2**17}  # total context tokens, by batch size
_LONGEST_PREFIX = 48 * BLOCK_TOKENS
_DECODE_TOKENS = 160
_COUNTED_STREAMS = 3  # per batch; usage in every chunk of every stream would keep the router busy
_SETTLING_CHUNKS = 3  # to wait for before and after a prompt
_PACING_CHUNKS = 24  # by which a stream's own steps are timed


def run(
    node: NodeSettings,
    targets: SloTargets,
    *,
    model: str,
    repeats: int,
    with_link: bool,
    make_trace: Callable[[DeviceProfile], list[TraceRequest]] | None = None,
    prefill: int = 0,
) -> BenchResults:
    """Measures a device profile.

    With `make_trace`, also sends that trace, for the simulator to be validated on, to a decode node with any ITL target
    that `node` has, and `prefill` prefill nodes.
    """
    devices = find_devices(node.device)
    if "cpu" not in devices and len(devices) <= prefill:
        raise StartupError(f"the simulator gives each node a GPU, so --prefill {prefill} needs {prefill + 1} of them")
    device = torch.device(next(iter(devices)))
    config = read_config(find_model(node.model, weights=node.load_format != "dummy"))
    if config.has_state_pool:
        raise StartupError("the simulator knows neither sliding windows nor recurrent layers, so they have no profile")
    precision = choose_precision(node, config, device)
    source = f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'a CPU'}, {model} in {precision}"
    step_tokens = choose_step_tokens(node, device)
    spread_steps = choose_spread_steps(node, config, device)
    node = replace(node, step_tokens=step_tokens, spread_steps=spread_steps)  # a node does not tell what it has chosen
    link = transfer.measure_link(node, config, devices) if with_link else None
    with _cluster(replace(node, target_itl=None), prefill=0) as running:
        [described] = asyncio.run(read_cluster(running.url))["nodes"]
        pool_tokens = described["pages"]["total"] * node.page_size
        max_tokens = min(node.max_model_len or config.max_position_embeddings, pool_tokens)
        limits = NodeCapacity(pool_tokens, max_tokens, step_tokens, node.max_sequences)
        server = TargetServer(f"{running.url}/v1", vocab_size=config.vocab_size)
        samples, ttfts = uvloop.run(measure_steps(server, limits, 2 * repeats + 1))
        times = fit_step_times(samples)
        request_seconds, request_token_seconds = fit_request_times(ttfts, times)
        profile = DeviceProfile(
            source=source,
            steps=times,
            request_seconds=request_seconds,
            request_token_seconds=request_token_seconds,
            link=link,
            token_bytes=config.kv_values_per_token * precision.kv_dtype.itemsize,
            pool_tokens=pool_tokens,
            max_tokens=max_tokens,
            page_size=node.page_size,
            step_tokens=step_tokens,
            max_sequences=node.max_sequences,
            activation_bytes=config.residual_size * precision.dtype.itemsize,
            spread_steps=spread_steps,
            pads_steps=device.type == "cuda",
        )
    log.info("%s", msgspec.json.encode(profile).decode())
    results = BenchResults(targets, setup={"steps": samples, "first_tokens": ttfts}, profile=profile)
    if make_trace:
        results.trace = make_trace(profile)
        results.setup["layout"] = {"prefill": prefill, "decode": 1, "target_itl": node.target_itl}
        log.info("sending %d requests in %.0f s", len(results.trace), results.trace[-1].at)
        bodies, point = BodyBuilder("ids", config.vocab_size, {}, (2,)), SweepPoint("speedup", 1, results.trace)
        with _cluster(node, prefill) as running:
            server = TargetServer(f"{running.url}/v1", vocab_size=config.vocab_size)
            results.loads.append(uvloop.run(sweep.measure_point(server, bodies, point, targets)))
    return results


def _cluster(node: NodeSettings, prefill: int) -> LocalCluster:
    return LocalCluster(ClusterSettings(prefill=prefill), node, RouterSettings(), "127.0.0.1", 0)


@dataclass(frozen=True, slots=True)
class NodeCapacity:
    """What the node can hold."""

    pool_tokens: int
    max_tokens: int
    step_tokens: int
    max_sequences: int


async def measure_steps(
    server: TargetServer, limits: NodeCapacity, probes: int
) -> tuple[list[StepSample], list[StepSample]]:
    """Times a colocated node's steps from outside, by the ITL of sequences that decode in them.

    Returns samples of steps, and samples of the TTFT of requests that have only one uncached token.
    """
    longest = min(_LONGEST_PREFIX, min(limits.max_tokens, limits.pool_tokens) // 2 // BLOCK_TOKENS * BLOCK_TOKENS)
    if longest < 2 * BLOCK_TOKENS or min(limits.step_tokens, limits.max_sequences) < _PROMPT_ROWS[1]:
        raise StartupError("a profile needs --kv-tokens and --max-model-len 2048, --step-tokens and --max-sequences 64")
    async with connect(server, "completions") as client:
        timer = _StepTimer(client, server.vocab_size, probes, min(longest, 2048) - 64)
        steps = [await timer.decode(prompts) for prompts in _decode_batches(limits)]
        max_rows = min(limits.step_tokens, longest)
        for rows in sorted({min(rows, max_rows) for rows in _PROMPT_ROWS}):
            steps.append(await timer.prompt(rows - 1, 0))
        firsts = [await timer.first_token(BLOCK_TOKENS)]
        for prefix in sorted({max(1, longest // BLOCK_TOKENS // part) * BLOCK_TOKENS for part in (6, 2, 1)}):
            firsts.append(await timer.first_token(prefix))
            for rows in sorted({min(rows, max_rows) for rows in _ROWS_AFTER_A_PREFIX}):
                steps.append(await timer.prompt(rows - 1, prefix))
    return steps, firsts


def _decode_batches(limits: NodeCapacity) -> list[list[int]]:
    """The prompt lengths of each batch to time. Long ones are unequal, as in real traffic, which slows attention."""
    max_rows = min(limits.max_sequences, limits.step_tokens, limits.pool_tokens // (4 * _DECODE_TOKENS))
    batches = [[32] * rows for rows in sorted({min(rows, max_rows) for rows in _DECODE_ROWS})]
    for rows, tokens in {min(rows, max_rows): tokens for rows, tokens in _LONG_CONTEXTS.items()}.items():
        mean = min(tokens // rows, limits.pool_tokens // rows // 2, limits.max_tokens // 3)
        lengths = np.linspace(0.25 * mean, 1.75 * mean, rows, dtype=int)
        batches.append(np.random.default_rng(rows).permutation(lengths).tolist())
    return batches


class _StepTimer:
    def __init__(self, client: LoadClient, vocab_size: int, probes: int, max_new_tokens: int) -> None:
        self._client, self._probes, self._max_new_tokens = client, probes, max_new_tokens
        self._plain, self._counted = (
            BodyBuilder("ids", vocab_size, {}, (0,)),
            BodyBuilder("ids", vocab_size, USAGE_PER_CHUNK, (1,)),
        )

    async def decode(self, prompts: list[int], new_tokens: int = _DECODE_TOKENS) -> StepSample:
        """Times a decode step of a batch of these prompts, which are sent at once."""
        makers = [self._counted] * _COUNTED_STREAMS + [self._plain] * len(prompts)
        bodies = [make(TraceRequest(prompt, new_tokens)) for make, prompt in zip(makers, prompts, strict=False)]
        streams = await asyncio.gather(*(self._send(body, StreamRecorder(new_tokens)) for body in bodies))
        start, end = max(stream.times[0] for stream in streams), min(stream.times[-1] for stream in streams)
        windows = (stream.progress(start + (end - start) / 8, end) for stream in streams[:_COUNTED_STREAMS])
        if not (paces := [ms / tokens for ms, tokens in windows if tokens >= _DECODE_TOKENS // 8]):
            if 2 * new_tokens > self._max_new_tokens:
                raise StartupError(f"{len(prompts)} sequences never decoded together for long enough to be timed")
            return await self.decode(prompts, 2 * new_tokens)
        step_ms = median(paces)
        generated = sum(((start + end) / 2 - stream.times[0]) / step_ms for stream in streams)
        # capped: prefill steps are slower
        context = sum(prompts) + min(round(generated), len(prompts) * new_tokens * 5 // 8)
        return _logged_sample(StepWork(len(prompts), context), step_ms / 1000)

    async def prompt(self, tokens: int, prefix: int) -> StepSample:
        """Times a prefill step, by how long it delays a stream.

        The stream's own steps are timed just before, as any drift since would count once for each of them.
        """
        found: list[StepSample] = []
        for _ in range(4 * self._probes):  # the watched sequence may end too soon
            watched = StreamRecorder(self._max_new_tokens)
            decoding = asyncio.create_task(self._send(self._counted(TraceRequest(32, self._max_new_tokens)), watched))
            await _wait_for_chunks(watched, _PACING_CHUNKS)
            ms, steps = watched.progress(0, inf)
            alone_ms = ms / max(1, steps)
            while len(found) < self._probes and not watched.ended:
                body, start = self._plain(_request_after_prefix(prefix, tokens)), watched.times[-1]
                cached = (await self._send(body, StreamRecorder(1))).outcome().cached_tokens or 0
                if await _wait_for_chunks(watched):
                    ms, steps = watched.progress(start, watched.times[-1])
                    work = StepWork.of([(32 + len(watched.times), 1), (cached, prefix + tokens - cached)])
                    found.append(StepSample(work, (ms - (steps - 1) * alone_ms) / 1000))
            if decoding.cancel() or decoding.result():
                await asyncio.wait([decoding])
            if len(found) == self._probes:
                return _logged_sample(*sorted(found, key=lambda sample: sample.seconds)[len(found) // 2])
        raise StartupError(f"no sequence decoded for long enough to time a prompt of {tokens} tokens")

    async def first_token(self, prefix: int) -> StepSample:
        """Measures TTFT for one token after a cached prefix, which stays in the cache."""
        streams = [
            await self._send(self._plain(_request_after_prefix(prefix, 1)), StreamRecorder(1))
            for _ in range(1 + self._probes)
        ]
        ms = median(stream.times[0] - stream.sent for stream in streams[1:])
        return _logged_sample(StepWork(1, prefix), ms / 1000, "request")

    async def _send(self, body: bytes, stream: StreamRecorder) -> StreamRecorder:
        await self._client.send(body, stream)
        if stream.error:
            raise StartupError(f"a request for the profile failed: {stream.error}")
        return stream


def _request_after_prefix(prefix: int, tokens: int) -> TraceRequest:
    return TraceRequest(prefix + tokens, 1, blocks=tuple(range(prefix // BLOCK_TOKENS)))


async def _wait_for_chunks(stream: StreamRecorder, chunks: int = _SETTLING_CHUNKS) -> bool:
    """Waits for so many more chunks, and tells whether they came before the stream ended."""
    wanted = len(stream.times) + chunks
    while len(stream.times) < wanted and not stream.ended:  # noqa: ASYNC110  (a stream has no event for each chunk)
        await asyncio.sleep(0.001)
    return len(stream.times) >= wanted


def _logged_sample(work: StepWork, seconds: float, what: str = "step") -> StepSample:
    log.info("%s of %s: %.2f ms", what, work, 1000 * seconds)
    return StepSample(work, seconds)
