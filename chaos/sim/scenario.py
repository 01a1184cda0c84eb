"""One seed's scenario: it builds a random cluster, loads it, injects random faults, and then lets it recover."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from random import Random
from typing import Any, get_args

import msgspec

from chaos.sim.memory import MAX_DRAFT_TOKENS, PAGE, VOCAB
from chaos.sim.node import LONG_WINDOW, RECURRENT, WINDOW, Spec
from chaos.sim.router import Request, Router
from chaos.sim.violation import Violation
from chaos.sim.world import World
from kvrelay.handoff.backoff import LONGEST_SECONDS
from kvrelay.protocol.directory import ModelId, RoleName
from kvrelay.protocol.events import Stopping
from kvrelay.protocol.sampling_params import (
    Grammar,
    LogitsProcessorParams,
    OutputOptions,
    SamplingParams,
    SequenceOptions,
)
from kvrelay.router.routing.pairing import OPEN_SECONDS
from kvrelay.scheduler.draft_length import ProposerKind
from kvrelay.scheduler.sequence import SpecConfig
from kvrelay.scheduler.tier_copies import WritePolicy

OTHER_MODEL = ModelId("other", "other", "other")  # with the same tokenizer
_LOAD_SECONDS = 6.0
_FAULT_SECONDS = 9, 9, 9, 9, 9, 9, 9, 45  # upper bounds, one of which is picked
_RECOVERY_SECONDS = 120.0
_REJOIN_SECONDS = 6.0  # for a dead node to be restarted and found
_BATCH_WAVES = 6
_CONVERSATIONS, _HISTORY_TOKENS = 3, 56
_ASSIGNMENTS = 16  # far more than the balancer would make, and in any order
_TENANT_WEIGHTS = {"a": 1.0, "b": 1.0, "c": 4.0}
_FAULTS = (
    "kill",
    "vanish",
    "freeze",
    "freeze a rank",
    "fail hand-offs",
    "drain",
    "cut",
    "isolate",
    "directory",
    "router",
)

_PROPOSERS: tuple[ProposerKind, ...] = "model", "model", "chain", "block", "lookup"


def run_seed(seed: int, on_trace: Callable[[str], None] | None = None) -> Counter[str]:
    """Raises `Violation`, or returns how often each thing happened."""
    rng, tally = Random(f"storm {seed}"), Counter[str]()
    world = World(seed, rng.choice([2, 2, 5]), on_trace)
    world.restart_seconds = rng.choice([0.1, 1, 4])
    models, model = rng.choice([1, 1, 1, 2]), _model(Random(f"model {seed}"))
    is_pool = seed % 7 == 6
    if is_pool:  # nodes with automatic roles
        models, model = 1, model | {"prefills_for_peers": True, "target_itl": rng.choice([0.03, 0.2])}
    for role in ("decode", "decode" if is_pool else "prefill"):
        for _ in range(rng.choice([1, 2, 2])):
            world.start(replace(_spec(rng, role, rng.randrange(models)), **model))
        if rng.random() < 0.15:
            world.start(replace(_spec(rng, role, 0), model=OTHER_MODEL, **model))
    for _ in range(rng.choice([1, 1, 2])):
        world.start_router(target_ttft=rng.choice([None, 0.3, 3]) if is_pool else None)
    for _ in range(is_pool * _ASSIGNMENTS):
        world.clock.after(1 + rng.random() * _LOAD_SECONDS, partial(_assign_at_random, world, rng))
    world.clock.run(1)

    world.network.message_fault_rate = rng.choice([0, 0, 0.003, 0.03])
    for _ in range(rng.randint(2, 8)):
        moment = rng.random() * _LOAD_SECONDS
        batch = rng.choice([0, 0, rng.getrandbits(60)])
        tenant = rng.choice([*_TENANT_WEIGHTS]) if seed % 3 == 1 else ""
        for _ in range(rng.randint(1, 8)):
            world.clock.after(
                moment + rng.expovariate(20),
                partial(_submit_request, world, rng, rng.choice([0, batch, batch]), tenant),
            )
        if rng.random() < 0.6:  # while those are under way
            world.clock.after(moment + rng.expovariate(5), partial(_inject_fault, world, rng, tally))
    world.clock.run(_LOAD_SECONDS + 2)
    _recover(world)
    if not is_pool or _split_pool(world):
        _check_handoffs_resume(world, rng)
    if seed % 4 == 0:
        _check_fair_sharing(seed, _model(Random(f"model {seed}")), on_trace)
        tally["short requests that passed a batch"] += 1
    if seed % 7 == 3:
        tally += _move_conversations(seed, model, on_trace)
    return tally + _count(world)


def _model(rng: Random) -> dict[str, Any]:
    """The model's properties, which all nodes share."""
    state_specs = rng.choice([(), (), (), (WINDOW,), (RECURRENT,), (WINDOW, LONG_WINDOW, RECURRENT)])
    drafts, batch, proposer = rng.randint(1, MAX_DRAFT_TOKENS), rng.choice([2, 8]), _PROPOSERS[int(rng.random() * 5)]
    spec_config = SpecConfig(drafts, batch, proposer, block=(drafts + 2) * (proposer == "block"))
    speculates = rng.random() < 0.3
    return {
        "state_specs": state_specs,
        "spare_tail_pages": rng.choice([0, 6, 30]),
        "spec_config": spec_config if speculates else None,
        "host_pages": rng.choice([0, 0, 0, 24, 200]),
        "write_policy": rng.choice(get_args(WritePolicy)),
        "awaited_tokens": rng.choice([PAGE, 2 * PAGE, 1024]),
        "target_itl": rng.choice([None, None, 0.002, 0.03]),
        "spread_steps": rng.choice([1, 2, 2, 3]),
    }


def _spec(rng: Random, role: RoleName, weights: int) -> Spec:
    tp = rng.choice([1, 1, 2, 4])
    delays = ["write_delay=0.3", "write_delay=1.5", f"write_delay=0.2@{tp - 1}", "fail_job=0.2"]
    return Spec(
        role,
        weights,
        tp,
        pages=rng.randint(6 if role == "prefill" else 12, 40),
        slots=rng.randint(1, 8),
        queued=rng.choice([0, 3, 100, 100]),
        step_tokens=rng.randint(3, 30),
        reserved_tokens=rng.choice([0, 0, 8]),
        local_prefill_below=rng.choice([0, None, 6]),
        quarantine_seconds=rng.choice([2, 30]),
        drain_seconds=rng.choice([0.1, 30]),
        step_seconds=rng.choice([0.01, 0.05]),
        faults=rng.choice(["", "", "", *delays]),
        failure_prob=rng.choice([0, 0, 0.3]),
        timeouts=rng.choice([0, 0, 0, 0.05]),
    )


def _submit_request(world: World, rng: Random, batch: int, tenant: str) -> None:
    router = world.routers[batch % len(world.routers)] if batch else rng.choice(world.routers)
    prompt = rng.choices([0, 1, VOCAB], [900, 100, 1], k=rng.randint(1, 26))  # many share a prefix, and a few are bad
    options, choices = _options(rng, len(prompt)) if rng.random() < 0.4 else None, rng.choice([1] * 8 + [2, 4])
    sampling = SamplingParams(rng.randint(0 if options else 1, 22), seed=rng.randrange(2), stop_ids=frozenset([3]))
    if tenant:
        options = options or SequenceOptions(len(prompt))
        options = msgspec.structs.replace(options, tenant=tenant, weight=_TENANT_WEIGHTS[tenant])
    priority, patience = 0 if batch else rng.choice([0, 0, 0, 1]), rng.expovariate(5) if rng.random() < 0.2 else None

    def ask() -> None:
        request = router.ask(prompt, sampling, priority, options, choices, batch)
        if patience is not None:
            world.clock.after(patience, partial(router.leave, request), router.endpoint.process)
        if turns := world.rng.choice([0, 0, 1, 3]):
            _continue_conversation(world, router, request, turns)

    world.clock.after(0, ask, router.endpoint.process)


def _continue_conversation(world: World, router: Router, last: Request, turns: int) -> None:
    """Once a request has its answer, sends the next turn, for which its decode node has more KV than any other node."""

    def reply() -> None:
        if last.ended_at is None:
            _continue_conversation(world, router, last, turns)
        elif last.is_answered and turns:
            prompt = last.routed.prompt + last.tokens + world.rng.choices(range(VOCAB), k=world.rng.randint(0, 6))
            options = last.routed.options and msgspec.structs.replace(last.routed.options, output_start=len(prompt))
            request = router.ask(prompt, SamplingParams(world.rng.randint(1, 12)), options=options)
            _continue_conversation(world, router, request, turns - 1)

    if world.clock.now < _LOAD_SECONDS + 2:
        world.clock.after(world.rng.expovariate(10), reply, router.endpoint.process)


def _options(rng: Random, length: int) -> SequenceOptions:
    prompt_from, states_from = (rng.choice([None, rng.randint(first, length)]) for first in (1, 0))
    wanted = rng.choice([None, OutputOptions(rng.random() < 0.5, prompt_from, states_from=states_from)])
    return SequenceOptions(
        length, rng.choice([None, LogitsProcessorParams()]), rng.choice([None, Grammar("", "")]), wanted
    )


def _inject_fault(world: World, rng: Random, tally: Counter[str]) -> None:
    if not world.nodes():
        return
    fault, node, seconds = rng.choice(_FAULTS), rng.choice(world.nodes()), rng.random() * rng.choice(_FAULT_SECONDS)
    router = rng.choice(world.routers)
    others = ["bootstrap", *(r.endpoint.host for r in world.routers), *(n.host for n in world.nodes() if n is not node)]
    world.clock.trace("FAULT:", fault, node.name, f"{seconds:.1f} s")
    tally[f"faults: {fault}"] += 1
    match fault:
        case "kill" | "vanish":
            node.kill(vanish=fault == "vanish")
        case "freeze" | "freeze a rank":
            node.freeze(seconds, ranks_only=fault == "freeze a rank")
        case "fail hand-offs":
            node.fail_handoffs(seconds)
        case "drain":
            world.clock.after(0, partial(node.post, Stopping()), node.endpoint.process)
        case "cut" | "isolate":
            for other in others if fault == "isolate" else [rng.choice(others)]:
                world.network.cut(node.host, other, seconds, lossy=rng.random() < 0.5)
        case "directory":
            world.stop_directory(seconds)
        case "router" if router is not world.routers[0] and rng.random() < 0.5:
            world.network.unplug(router.endpoint, silently=False)
        case "router":
            router.endpoint.process.frozen_until = world.clock.now + seconds
            world.network.mark_disturbed(seconds, router.endpoint.host)


def _assign_at_random(world: World, rng: Random) -> None:
    router = rng.choice(world.routers)
    if router.endpoint.process.alive and router.registry.members:
        router.assign(
            rng.choice(router.registry.members), rng.choice(["prefill", "prefill", "decode", "decode", "shared"])
        )


def _split_pool(world: World) -> bool:
    """Makes one of the nodes a prefill node and the others decode nodes. False if there are too few."""
    router = world.routers[0]
    world.clock.run(_REJOIN_SECONDS)
    nodes = [node for node in router.registry.members if node.available]
    for node in nodes:
        router.assign(node, "prefill" if node is nodes[0] else "decode")
    world.clock.run(1)
    return len(nodes) > 1


def _recover(world: World) -> None:
    """Lets the faults end, and then requires that all requests end and leave nothing behind."""
    # One write that times out can keep a decode node out of use until it restarts, so recovery has a deadline only once
    # no more do. The faults that go on cost an attempt or a short delay.
    world.network.message_fault_rate, world.network.writes_time_out = 0, False
    world.clock.run(max(0, max(world.network.disturbed_until.values(), default=0) - world.clock.now))
    _work_off_backlog(world)
    world.settle(_RECOVERY_SECONDS)


def _work_off_backlog(world: World) -> None:
    """Runs for as long as requests keep ending. A node with one slot and a slow writer can take minutes."""

    def waiting() -> int:
        return sum(len(router.waiting) for router in world.routers if router.endpoint.process.alive)

    while (before := waiting()) and world.run_until(lambda: waiting() < before, _RECOVERY_SECONDS):
        pass


def _check_handoffs_resume(world: World, rng: Random) -> None:
    """Invariant 7: every circuit breaker closes again, and some new request is handed off if any pair can do so."""
    router = world.routers[0]
    pairs = [(decode.name, prefill.name) for decode in world.nodes("decode") for prefill in world.nodes("prefill")]
    if not world.run_until(
        lambda: not any(starmap(router.dispatcher.pairing.circuit_breaker.is_open, pairs)), OPEN_SECONDS + 1
    ):
        raise Violation(7, "a pair's circuit breaker stays open for ever")
    if not world.run_until(lambda: all(node.loop.report.only_peers is None for node in world.nodes()), LONGEST_SECONDS):
        raise Violation(7, "a node whose writes have timed out never takes new peers again")
    if any(node.spec.local_prefill_below is None for node in world.nodes("decode")):
        return  # by the costs, a prompt this short may be better computed there
    for _ in range(16):
        if any(node.role.ownership().pinned for node in world.nodes()):
            return  # a writer with pages stuck in quarantine may be passed over
        decodes, prefills = ({node.spec.weights for node in world.nodes(role)} for role in ("decode", "prefill"))
        before = _bytes_received(world)
        for _ in range(2):
            router.ask(rng.choices(range(VOCAB), k=12), SamplingParams(2))
        world.settle(_RECOVERY_SECONDS)
        if _bytes_received(world) > before or (decodes and prefills and not decodes & prefills):
            return
        world.clock.run(OPEN_SECONDS)
    raise Violation(7, "hand-offs never resumed")


def _check_fair_sharing(seed: int, model: dict[str, Any], on_trace: Callable[[str], None] | None) -> None:
    """Without faults, a short request ends long before a batch that came first and fills the node many times over."""
    rng, world = Random(f"fairness {seed}"), World(seed, on_trace=on_trace)
    healthy: dict[str, Any] = {"faults": "", "failure_prob": 0, "timeouts": 0, "queued": 100, "step_seconds": 0.05}
    roles: list[RoleName] = ["decode", "prefill"]
    decode, *_ = [world.start(replace(_spec(rng, r, 0), **model, **healthy)) for r in roles[: rng.randint(1, 2)]]
    router, prompts, choices = world.start_router(), _BATCH_WAVES * decode.spec.slots, rng.choice([1, 2])
    world.clock.run(1)
    batch = [
        router.ask(rng.choices(range(VOCAB), k=4), SamplingParams(30), choices=choices, batch=1 << 60)
        for _ in range(prompts)
    ]
    world.run_until(lambda: any(request.tokens for request in batch), _RECOVERY_SECONDS)
    short = router.ask(rng.choices(range(VOCAB), k=4), SamplingParams(2))
    world.run_until(lambda: short.ended_at, _RECOVERY_SECONDS)
    if not short.is_answered or sum(request.is_answered for request in batch) > prompts / 2:
        raise Violation(5, "a short request had to wait for a whole batch")
    for request in batch[decode.spec.slots :]:
        router.leave(request)
    world.settle(_RECOVERY_SECONDS)


def _move_conversations(seed: int, model: dict[str, Any], on_trace: Callable[[str], None] | None) -> Counter[str]:
    """Under faults, conversations branch until their nodes are full, so that their KV moves to the pool's other nodes.

    The other scenario's prompts are too short for this, as a router does not look them up in the nodes' caches.
    """
    rng, world, tally = Random(f"moves {seed}"), World(seed, on_trace=on_trace), Counter[str]()
    world.restart_seconds = rng.choice([0.1, 1])
    # A pool just fails to hold two turns. Small steps make a prompt slow enough to be worth moving, as real ones are.
    sizes = {"pages": 2 * _HISTORY_TOKENS // PAGE + 1, "step_tokens": rng.randint(3, 6), "queued": 100}
    pool: dict[str, Any] = model | sizes | {"prefills_for_peers": True, "target_itl": 0.2}
    for weights in (0, 0, 0, 1)[: rng.randint(2, 4)]:
        world.start(replace(_spec(rng, "decode", weights), **pool))
    router = world.start_router(target_ttft=30)
    world.clock.run(1)
    world.network.message_fault_rate = rng.choice([0, 0, 0.003])

    def branch(history: list[int]) -> None:
        prompt = history + rng.choices(range(VOCAB), k=rng.randint(0, 4))
        request = router.ask(prompt, SamplingParams(rng.randint(4, 12)), choices=rng.choice([1, 1, 1, 2]))
        if rng.random() < 0.2:
            world.clock.after(rng.expovariate(10), partial(router.leave, request))

    for _ in range(_CONVERSATIONS):
        first = router.ask(rng.choices(range(VOCAB), k=_HISTORY_TOKENS), SamplingParams(2))
        world.run_until(partial(getattr, first, "ended_at"), _REJOIN_SECONDS)
        world.clock.run(1)  # for the router to learn where it is cached
        for _ in range(rng.randint(2, 4)):
            world.clock.after(rng.expovariate(20), partial(branch, first.routed.prompt + first.tokens))
        if rng.random() < 0.4:
            world.clock.after(rng.expovariate(10), partial(_inject_fault, world, rng, tally))
        world.clock.run(2)
    _recover(world)
    return tally + _count(world)


def _bytes_received(world: World) -> int:
    return sum(node.scheduler.counters.kv_bytes_received for node in world.incarnations.values())


def _count(world: World) -> Counter[str]:
    tally = Counter[str]()
    for router in world.routers:
        counts = router.dispatcher.counts
        tally.update({"retries": counts.retries, "moves": counts.moves, "local retries": counts.local_retries})
        for request in router.requests:
            outcome = "answered" if request.is_answered else request.refusal.status if request.refusal else "left"
            tally[f"requests: {outcome}"] += 1
            for attempt in request.routed.attempt_records:
                if attempt.room in router.moving_rooms:
                    is_moved = attempt.timing and attempt.timing.handed_off
                    tally[f"conversations {'moved' if is_moved else 'that failed to move'} off a full node"] += 1
    for node in world.incarnations.values():
        tally["changes of role"] += node.loop.report.assignment.number
        tally["retractions"] += node.scheduler.counters.retractions
        tally["chunks cut for an ITL target"] += node.scheduler.counters.chunks_cut
        tally["tokens from host memory"] += node.scheduler.counters.host_hit_tokens
        tally["tokens fetched"] += node.scheduler.counters.fetched_tokens
        tally["failed fetches"] += node.scheduler.counters.failed_fetches
        tally["restarts for quarantine"] += bool(node.loop.restart_reason)
    return tally + Counter(
        {"hand-offs": world.jobs_offered, "messages lost, late or repeated": world.network.message_faults}
    )
