"""The `steps` workload, which measures a profile, and `simulator`, which adds a run to hold the simulator against."""

import asyncio
import logging
import random
from dataclasses import replace
from itertools import count

import msgspec
import torch
import uvloop

from kvrelay.bench import steps, sweep, transfer
from kvrelay.bench.bodies import Bodies
from kvrelay.bench.client import Server
from kvrelay.bench.points import Point
from kvrelay.bench.results import Results
from kvrelay.bench.settings import Targets, WorkloadSettings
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
from kvrelay.sim.replay import Layout, Replay
from kvrelay.sim.trace import BLOCK_TOKENS, Request

log = logging.getLogger(__name__)

_SECONDS, _LOAD = 40, 0.7  # of the run, and of the rate that the node could keep up with
_SATURATING_REQUESTS = 400
_NEW_TOKENS = {(100, 1000): 50, (1000, 4000): 35, (4000, 10_000): 15}  # in a prompt, and how often in a hundred
_LONGEST_PROMPT = 16_000


def run(with_link: bool, node: NodeSettings, named: WorkloadSettings, targets: Targets, model: str) -> Results:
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
        samples, firsts = uvloop.run(steps.measure(server, limits, 2 * named.repeats + 1))
        times, token_bytes = step_times(samples), config.kv_values_per_token * precision.kv_dtype.itemsize
        sizes = token_bytes, pool_tokens, max_tokens, node.page_size, step_tokens, node.max_sequences
        profile = Profile(source, times, *request_times(firsts, times), link, *sizes)
        log.info("%s", msgspec.json.encode(profile).decode())
        results = Results(targets, setup={"steps": samples, "first_tokens": firsts}, profile=profile)
        if named.workloads == "simulator":
            results.trace = busy_trace(profile)
            log.info("sending %d requests in %d s", len(results.trace), _SECONDS)
            bodies, point = Bodies("ids", config.vocab_size, {}, (2,)), Point("speedup", 1, results.trace)
            results.loads.append(uvloop.run(sweep.measure(server, bodies, point, targets)))
    return results


def busy_trace(profile: Profile) -> list[Request]:
    """Poisson arrivals, at a share of the rate at which the simulated node answers when all come at once."""
    burst = _conversations(profile, _SATURATING_REQUESTS)
    rate = _LOAD * len(burst) / max(answer.ended for answer in Replay(profile, Layout(0, 1), burst).run())
    dice = random.Random(0)
    times = sorted(dice.random() * _SECONDS for _ in range(max(2, round(rate * _SECONDS))))
    requests = _conversations(profile, len(times))
    return [msgspec.structs.replace(request, at=at - times[0]) for request, at in zip(requests, times, strict=True)]


def _conversations(profile: Profile, requests: int) -> list[Request]:
    """A third of the prompts go on from a recent one. All are shorter on a node that has little room."""
    dice, names, made = random.Random(1), count(), list[Request]()
    scale = min(1, profile.max_tokens / 1.25 / _LONGEST_PROMPT, profile.pool_tokens / 8 / _LONGEST_PROMPT)
    while len(made) < requests:
        before = dice.choice(made[-40:]) if made and dice.random() < 1 / 3 else Request(0, 0)
        [lengths] = dice.choices(list(_NEW_TOKENS), list(_NEW_TOKENS.values()))
        tokens = before.prompt_tokens + max(1, round(scale * dice.randint(*lengths)))
        if tokens <= scale * _LONGEST_PROMPT:
            blocks = (*before.blocks, *(next(names) for _ in range(tokens // BLOCK_TOKENS - len(before.blocks))))
            made.append(Request(tokens, dice.randint(64, 400), blocks=blocks))
    return made
