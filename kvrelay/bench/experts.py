"""The limit of a decode step with experts, which depends on how many of them its tokens choose between them."""

import logging
from statistics import mean

import msgspec

from kvrelay.bench.client import post_once
from kvrelay.bench.hardware import Hardware
from kvrelay.bench.workloads import Lengths, Timer, Workload
from kvrelay.checkpoint.experts import Experts
from kvrelay.router.api.expert_routes import PATHS, Distribution

log = logging.getLogger(__name__)


def limit(url: str, timer: Timer, workload: Workload, moe: Experts, limits: Hardware) -> float:
    """The hardware limit of an MoE decode step in ms, which depends on how many distinct experts its batch activates.

    The plain limit assumes uniform routing. One more run records the expert distribution to correct it.
    """

    def reads(lengths: Lengths) -> float:
        post_once(url + PATHS["start"])
        timer(lengths)
        nodes = msgspec.json.decode(post_once(url + PATHS["dump"]), type=Distribution).nodes
        return sum(mean(sum(layer.steps) for layer in node.layers) for node in nodes if node.role == "decode")

    read, expected = workload.per_step(reads), moe.chosen(len(workload.lengths))
    log.info("%s: a step reads %.1f experts a layer; with even choices it would be %.1f", workload.name, read, expected)
    return limits.limits[workload.name] + 1000 * (read - expected) * limits.expert_bytes / limits.copy_rate
