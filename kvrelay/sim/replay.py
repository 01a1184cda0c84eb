"""Trace replay: plays requests on a simulated cluster, and scales a trace to load a larger one."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle, permutations, takewhile
from math import ceil, inf
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvrelay.bench.datasets import BLOCK_TOKENS, TraceRequest
from kvrelay.bench.profile import DeviceProfile
from kvrelay.protocol.directory import AssignedRole
from kvrelay.protocol.events import PeerJoined
from kvrelay.protocol.messages import Refused
from kvrelay.protocol.pages import CacheChange
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.router.routing.dispatcher import SequenceEvent
from kvrelay.router.routing.routed_sequence import RoutedSequence
from kvrelay.settings import PairingPolicy, RouterSettings, flag_name
from kvrelay.sim.cluster import NETWORK_LATENCY, SimulatedNetwork, SimulatedRouter, VirtualClock
from kvrelay.sim.links import TimedLinks
from kvrelay.sim.lockstep import TimedLockstep
from kvrelay.sim.timed_node import SimulatedHardware, TimedNode

_MIN_PAGES_PER_PROMPT = 32  # on average, when pages are made larger to speed the simulation up


@dataclass(frozen=True, slots=True)
class ClusterLayout:
    """A cluster, counted in devices. Each is a node, a pipeline stage, or a replica of a data-parallel node."""

    prefill: int
    decode: int
    step_tokens: int | None = None  # of the decode nodes, if not the profile's
    pairing: PairingPolicy = RouterSettings.pairing
    target_itl: float | None = None  # ms, of the decode nodes
    target_ttft: float | None = None  # ms, beyond which the router sheds load
    auto_roles: bool = False  # the decode nodes are a pool, as with `--nodes`
    routers: int = 1  # which take the requests in turn
    prefill_dp: int = 1  # replicas of a node
    decode_dp: int = 1
    exchange_us: float = 0.0  # that a data-parallel step takes more, for each token of its fullest replica
    prefill_pp: int = 1  # stages of a node

    def __str__(self) -> str:
        steps = f", steps of {self.step_tokens}" if self.step_tokens else ""
        if self.prefill:
            return f"{self.prefill} prefill : {self.decode} decode"
        kind = "with automatic roles" if self.auto_roles else "shared" if self.target_itl else "colocated"
        return f"{self.decode} {kind}{steps}"

    @property
    def prefill_node_gpus(self) -> int:
        return self.prefill_dp * self.prefill_pp

    def whole_splits(self, gpus: int) -> list[int]:
        """The numbers of prefill GPUs that divide `gpus` into whole nodes of both roles."""
        counts = range(self.prefill_node_gpus, gpus, self.prefill_node_gpus)
        return [count for count in counts if (gpus - count) % self.decode_dp == 0]

    @property
    def flags(self) -> str:
        """The flags with which `kvrelay up` starts this cluster."""
        prefill, decode = self.prefill // self.prefill_node_gpus, self.decode // self.decode_dp
        nodes = f"--nodes {decode}" if self.auto_roles else f"--prefill {prefill} --decode {decode}"
        more = {"step_tokens": self.step_tokens, "target_itl": self.target_itl, "target_ttft": self.target_ttft}
        sizes = {"prefill_dp": self.prefill_dp, "prefill_pp": self.prefill_pp} if prefill else {}
        more |= {name: size for name, size in (sizes | {"decode_dp": self.decode_dp}).items() if size > 1}
        return " ".join([nodes, *(f"{flag_name(name)} {value:g}" for name, value in more.items() if value)])


class RoleChange(NamedTuple):
    at: float
    node: str
    role: AssignedRole


@dataclass(slots=True)
class SimulatedReply:
    """What happened to one request. Times are seconds on the trace's clock."""

    request: TraceRequest
    first_token: float = inf
    ended: float = inf
    cached_tokens: int = 0
    handed_off: bool = False  # False if the decode node computed the prompt
    refusal: Refused | None = None
    gaps: np.ndarray = field(default_factory=lambda: np.empty(0))  # between its tokens


class TraceReplay:
    """Replays requests on a healthy cluster whose nodes are as fast as a device profile says."""

    def __init__(
        self, profile: DeviceProfile, layout: ClusterLayout, requests: list[TraceRequest], exact: bool = False
    ) -> None:
        """With `exact`, pages have their real size and no step is fast-forwarded, which takes many times as long."""
        self.replies = [SimulatedReply(request) for request in requests]
        self.clock = VirtualClock()
        self.clock.now = -1.0  # the cluster is up when the trace starts
        network = SimulatedNetwork(self.clock)
        self._hardware = hardware = SimulatedHardware(TimedLinks(self.clock, profile.link) if profile.link else None)
        rooms, target_ttft = count(1), layout.target_ttft and layout.target_ttft / 1000
        self.routers = [
            SimulatedRouter(network, f"router-{n}", rooms, policy=layout.pairing, target_ttft=target_ttft)
            for n in range(layout.routers)
        ]
        self._profile = profile = profile if exact else replace(profile, page_size=_coarse_page_size(profile, requests))
        decoding = replace(profile, step_tokens=layout.step_tokens or profile.step_tokens)
        start = partial(TimedNode, network, hardware, publish=self._publish_kv_events, exact=exact)
        stages = layout.prefill_pp  # each of which has a device's memory for its share of the layers
        prefilling = replace(
            profile, pool_tokens=stages * profile.pool_tokens, host_tokens=stages * profile.host_tokens
        )
        prefills = enumerate(self._locksteps(layout.prefill // stages, layout.prefill_dp, layout.exchange_us))
        decodes = enumerate(self._locksteps(layout.decode, layout.decode_dp, layout.exchange_us))
        self.nodes = [start(prefilling, "prefill", n, lockstep=lockstep, stages=stages) for n, lockstep in prefills] + [
            start(decoding, "decode", n, target_itl=layout.target_itl, auto_role=layout.auto_roles, lockstep=lockstep)
            for n, lockstep in decodes
        ]
        for node, peer in permutations(self.nodes, 2):
            if node.record.pairs_with(peer.record):
                node.post(PeerJoined(peer.record))
        for router in self.routers:
            router.registry.follow({node.name: node.record for node in self.nodes})
        self.role_changes: list[RoleChange] = []
        self._prompts, self._unanswered = SyntheticPrompts(), len(requests)
        for reply, router in zip(self.replies, cycle(self.routers)):
            tokens = min(reply.request.prompt_tokens, profile.max_tokens)
            overhead = profile.request_seconds + tokens * profile.request_token_seconds
            self.clock.after(reply.request.at + overhead - self.clock.now, partial(self._submit, reply, router))

    def run(self) -> list[SimulatedReply]:
        views = self.routers[0].registry.nodes.values()
        while self._unanswered:
            before = [node.role for node in views]
            self.clock.run(0.25)
            changed = (node for node, role in zip(views, before, strict=True) if node.role != role)
            self.role_changes += (RoleChange(self.clock.now, node.name, node.role) for node in changed)
        return self.replies

    def _locksteps(self, devices: int, dp: int, exchange_us: float) -> list[TimedLockstep | None]:
        """By device. The replicas of one node share theirs."""
        nodes = [TimedLockstep(self.clock, exchange_us / 1e6) if dp > 1 else None for _ in range(devices // dp)]
        return [lockstep for lockstep in nodes for _ in range(dp)]

    def _publish_kv_events(self, node: str, changes: list[CacheChange]) -> None:
        for router in self.routers:
            router.publish_kv_events(node, changes)

    def _submit(self, reply: SimulatedReply, router: SimulatedRouter) -> None:
        tokens = min(reply.request.prompt_tokens, self._profile.max_tokens)  # a prompt of this length is refused too
        prompt = self._prompts(replace(reply.request, prompt_tokens=tokens))
        routed = RoutedSequence(prompt, SamplingParams(reply.request.output_tokens))
        router.dispatcher.submit(routed, partial(self._on_output, reply, routed.delivered))

    def _on_output(self, reply: SimulatedReply, tokens: list[int], event: SequenceEvent) -> None:
        if isinstance(event, Refused):
            reply.refusal = event
        elif reply.first_token == inf:
            reply.first_token, reply.cached_tokens = self.clock.now, event.cached_tokens
            reply.handed_off = bool(event.timing and event.timing.handed_off)
        if isinstance(event, Refused) or event.finish:
            reply.ended = self.clock.now
            made = [reply.first_token - NETWORK_LATENCY, *map(self._hardware.step_ends.__getitem__, tokens[1:])]
            reply.gaps = np.diff(made)
            self._unanswered -= 1


def _coarse_page_size(profile: DeviceProfile, requests: list[TraceRequest]) -> int:
    """A larger page size that simulates faster. Traces share whole blocks, so a divisor of one finds the same hits."""
    limit = min(sum(request.prompt_tokens for request in requests) / max(1, len(requests)), profile.pool_tokens / 8)
    sizes = (BLOCK_TOKENS >> shift for shift in range(10))
    return max([profile.page_size, *(size for size in sizes if size * _MIN_PAGES_PER_PROMPT <= limit)])


class SyntheticPrompts:
    """Generates token ids that are equal exactly where the requests' block ids are."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def __call__(self, request: TraceRequest) -> list[int]:
        tokens = [0] * request.prompt_tokens
        for start, block in zip(range(0, len(tokens), BLOCK_TOKENS), [*request.blocks, object()], strict=False):
            tokens[start] = self._numbers.setdefault(block, len(self._numbers) + 1)
        return tokens


def trace_seconds(trace: list[TraceRequest]) -> float:
    """The trace's duration, including one mean gap after the last arrival. Needs two distinct arrival times."""
    return trace[-1].at * (1 + 1 / (len({request.at for request in trace}) - 1))


def scale_trace(trace: list[TraceRequest], rate: float, seconds: float) -> list[TraceRequest]:
    """A trace of about `rate` requests/s for `seconds`, made by adding users of the same kind, not by speeding them up.

    Copies of the trace play at once, each from another offset. Within a copy, prefixes are shared as in the trace and
    after the same delays. Between copies, only the blocks that most requests have are shared, such as a system prompt.
    A fractional copy keeps that fraction of its conversations.
    """
    duration, times = trace_seconds(trace), [request.at for request in trace]
    copies, common = rate * duration / len(trace), _common_blocks(trace)
    numbers, requests = dict[object, int](), []
    for copy in range(ceil(copies)):
        rng, kept = Random(copy), dict[int, bool]()
        start = copy * 0.618034 % 1 * duration  # spreads any number of copies evenly
        for lap in range(ceil((start + seconds) / duration)):  # each lap has new users
            offset = start - lap * duration
            for index in range(bisect_left(times, offset), bisect_left(times, offset + seconds)):
                request = trace[index]
                conversation = next((2 * block for block in request.blocks if block not in common), 2 * index + 1)
                if kept.setdefault(conversation, rng.random() < copies - copy):
                    names = (block if block in common else (copy, lap, block) for block in request.blocks)
                    blocks = tuple(numbers.setdefault(name, len(numbers)) for name in names)
                    requests.append(
                        TraceRequest(request.prompt_tokens, request.output_tokens, request.at - offset, blocks)
                    )
    return sorted(requests, key=lambda request: request.at)


def reused_prefixes(history: list[TraceRequest], later: list[TraceRequest]) -> list[TraceRequest]:
    """The fewest prompts that leave in a cache all that `later` reuses of `history`, the least recently used first."""
    wanted, covered, found = {block for request in later for block in request.blocks}, set[int](), []
    for request in reversed(history):
        if (blocks := tuple(takewhile(wanted.__contains__, request.blocks))) and blocks[-1] not in covered:
            covered.update(blocks)
            found.append(TraceRequest(min(request.prompt_tokens, len(blocks) * BLOCK_TOKENS + 1), 1, blocks=blocks))
    return found[::-1]


def _common_blocks(trace: list[TraceRequest]) -> set[int]:
    counts = Counter(block for request in trace for block in request.blocks)
    return {block for block, count in counts.items() if 2 * count > len(trace)}


def lru_hit_rate(trace: list[TraceRequest], tokens: int) -> float:
    """The share of prompt tokens that one cache of this size would supply, if each prompt entered it on arrival."""
    cache, hits = OrderedDict[int, int](), 0  # tokens by block
    held = 0
    for request in trace:
        blocks = request.blocks[: ceil(request.prompt_tokens / BLOCK_TOKENS)]
        hits += min(BLOCK_TOKENS * len([*takewhile(cache.__contains__, blocks)]), request.prompt_tokens - 1)
        for index, block in reversed([*enumerate(blocks)]):  # a prefix outlasts what follows it
            held -= cache.pop(block, 0)
            cache[block] = min(BLOCK_TOKENS, request.prompt_tokens - index * BLOCK_TOKENS)
            held += cache[block]
        while held > tokens:
            held -= cache.popitem(last=False)[1]
    return hits / sum(request.prompt_tokens for request in trace)
