"""The `steps` workload, which measures a profile, and `simulator`, which adds a run to hold the simulator against."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch
import uvloop

from kvrelay.bench import steps, sweep, transfer
from kvrelay.bench.bodies import Bodies
from kvrelay.bench.client import Server
from kvrelay.bench.points import Point
from kvrelay.bench.results import Results
from kvrelay.bench.settings import Targets
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.engine.precision import choose_precision
from kvrelay.engine.sizing import choose_step_tokens
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.shares import find_devices
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, NodeSettings, RouterSettings
from kvrelay.sim.fitting import request_times, step_times
from kvrelay.sim.profile import Profile
from kvrelay.sim.trace import Request

log = logging.getLogger(__name__)


def run(
    node: NodeSettings,
    targets: Targets,
    *,
    model: str,
    repeats: int,
    with_link: bool,
    make_trace: Callable[[Profile], list[Request]] | None = None,
) -> Results:
    """Measures a device profile. With `make_trace`, also sends that trace, for the simulator to be validated on."""
    devices = find_devices(node.device)
    device = torch.device(next(iter(devices)))
    config = read_config(find_model(node.model, weights=node.load_format != "dummy"))
    if config.has_tail:
        raise StartupError("the simulator knows neither sliding windows nor recurrent layers, so they have no profile")
    precision = choose_precision(node, config, device)
    source = f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'a CPU'}, {model} in {precision}"
    step_tokens = choose_step_tokens(node, device)
    node = replace(node, step_tokens=step_tokens)  # a node does not tell which it has chosen
    link = transfer.link(node, config, devices) if with_link else None
    with LocalCluster(ClusterSettings(prefill=0), node, RouterSettings(), "127.0.0.1", 0) as running:
        [described] = asyncio.run(read_cluster(running.url))["nodes"]
        pool_tokens = described["pages"]["total"] * node.page_size
        max_tokens = min(node.max_model_len or config.max_position_embeddings, pool_tokens)
        limits = steps.Limits(pool_tokens, max_tokens, step_tokens, node.max_sequences)
        server = Server(f"{running.url}/v1", vocab_size=config.vocab_size)
        samples, ttfts = uvloop.run(steps.measure(server, limits, 2 * repeats + 1))
        times = step_times(samples)
        request_seconds, request_token_seconds = request_times(ttfts, times)
        profile = Profile(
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
        )
        log.info("%s", msgspec.json.encode(profile).decode())
        results = Results(targets, setup={"steps": samples, "first_tokens": ttfts}, profile=profile)
        if make_trace:
            results.trace = make_trace(profile)
            log.info("sending %d requests in %.0f s", len(results.trace), results.trace[-1].at)
            bodies, point = Bodies("ids", config.vocab_size, {}, (2,)), Point("speedup", 1, results.trace)
            results.loads.append(uvloop.run(sweep.measure(server, bodies, point, targets)))
    return results
