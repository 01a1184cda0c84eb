"""One seed's scenario: it builds a random cluster, loads it, injects random faults, and then lets it recover."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from random import Random
from typing import Any

from chaos.sim.memory import MOST_GUESSES, VOCAB
from chaos.sim.node import Spec
from chaos.sim.violation import Violation
from chaos.sim.world import World
from kvrelay.protocol.directory import ModelId, RoleName
from kvrelay.protocol.events import Stopping
from kvrelay.protocol.extras import Extras, Grammar, Shaping, Wanted
from kvrelay.protocol.messages import Sampling
from kvrelay.router.routing.rests import REST_SECONDS
from kvrelay.scheduler.limits import Guessing

OTHER_MODEL = ModelId("other", "other", "other")  # with the same tokenizer
_STORM_SECONDS = 6.0
_BLOW_SECONDS = 9, 9, 9, 9, 9, 9, 9, 45  # upper bounds, one of which is picked
_RECOVERY_SECONDS = 120.0
_BATCH_WAVES = 6
_BLOWS = (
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


def run_seed(seed: int, on_note: Callable[[str], None] | None = None) -> Counter[str]:
    """Raises `Violation`, or returns how often each thing happened."""
    dice, tally = Random(f"storm {seed}"), Counter[str]()
    world = World(seed, dice.choice([2, 2, 5]), on_note)
    world.restart_seconds = dice.choice([0.1, 1, 4])
    models, model = dice.choice([1, 1, 1, 2]), _model(Random(f"model {seed}"))
    for role in ("decode", "prefill"):
        for _ in range(dice.choice([1, 2, 2])):
            world.start(replace(_spec(dice, role, dice.randrange(models)), **model))
        if dice.random() < 0.15:
            world.start(replace(_spec(dice, role, 0), model=OTHER_MODEL, **model))
    for _ in range(dice.choice([1, 1, 2])):
        world.start_router()
    world.clock.run(1)

    world.network.mishaps = dice.choice([0, 0, 0.003, 0.03])
    for _ in range(dice.randint(2, 8)):
        moment = dice.random() * _STORM_SECONDS
        batch = dice.choice([0, 0, dice.getrandbits(60)])
        for _ in range(dice.randint(1, 8)):
            world.clock.after(moment + dice.expovariate(20), partial(_ask, world, dice, dice.choice([0, batch, batch])))
        if dice.random() < 0.6:  # while those are under way
            world.clock.after(moment + dice.expovariate(5), partial(_strike, world, dice, tally))
    world.clock.run(_STORM_SECONDS + 2)
    world.network.mishaps = 0
    world.clock.run(max(0, max(world.network.troubled.values(), default=0) - world.clock.now))
    world.settle(_RECOVERY_SECONDS)
    _check_handoffs_resume(world, dice)
    if seed % 4 == 0:
        _check_fair_sharing(seed, model, on_note)
        tally["short requests that passed a batch"] += 1
    return tally + _count(world)


def _model(dice: Random) -> dict[str, Any]:
    """The model's properties, which all nodes share."""
    tail = dice.choice([None, None, None, "window", "state"])
    guessing = Guessing(dice.randint(1, MOST_GUESSES), dice.choice([2, 8]), is_drafted=dice.random() < 0.8)
    guesses = tail != "state" and dice.random() < 0.3
    return {"tail": tail, "spare_tail_pages": dice.choice([0, 6, 30]), "guessing": guessing if guesses else None}


def _spec(dice: Random, role: RoleName, weights: int) -> Spec:
    tp = dice.choice([1, 1, 2, 4])
    delays = ["write_delay=0.3", "write_delay=1.5", f"write_delay=0.2@{tp - 1}", "fail_job=0.2"]
    return Spec(
        role,
        weights,
        tp,
        pages=dice.randint(6 if role == "prefill" else 12, 40),
        slots=dice.randint(1, 8),
        queued=dice.choice([0, 3, 100, 100]),
        step_tokens=dice.randint(3, 30),
        reserved_tokens=dice.choice([0, 0, 8]),
        local_prefill_below=dice.choice([0, None, 6]),
        quarantine_seconds=dice.choice([2, 30]),
        drain_seconds=dice.choice([0.1, 30]),
        step_seconds=dice.choice([0.01, 0.05]),
        faults=dice.choice(["", "", "", *delays]),
        failure_prob=dice.choice([0, 0, 0.3]),
        timeouts=dice.choice([0, 0, 0, 0.05]) * (role == "prefill"),
    )


def _ask(world: World, dice: Random, batch: int) -> None:
    router = world.routers[batch % len(world.routers)] if batch else dice.choice(world.routers)
    prompt = dice.choices([0, 1, VOCAB], [900, 100, 1], k=dice.randint(1, 26))  # many share a prefix, and a few are bad
    extras, choices = _extras(dice, len(prompt)) if dice.random() < 0.4 else None, dice.choice([1] * 8 + [2, 4])
    sampling = Sampling(dice.randint(0 if extras else 1, 22), seed=dice.randrange(2), stop_ids=frozenset([3]))
    priority, patience = 0 if batch else dice.choice([0, 0, 0, 1]), dice.expovariate(5) if dice.random() < 0.2 else None

    def ask() -> None:
        request = router.ask(prompt, sampling, priority, extras, choices, batch)
        if patience is not None:
            world.clock.after(patience, partial(router.leave, request), router.endpoint.process)

    world.clock.after(0, ask, router.endpoint.process)


def _extras(dice: Random, length: int) -> Extras:
    prompt_from, states_from = (dice.choice([None, dice.randint(first, length)]) for first in (1, 0))
    wanted = dice.choice([None, Wanted(dice.random() < 0.5, prompt_from, states_from=states_from)])
    return Extras(length, dice.choice([None, Shaping()]), dice.choice([None, Grammar("", "")]), wanted)


def _strike(world: World, dice: Random, tally: Counter[str]) -> None:
    if not world.nodes():
        return
    fault, node, seconds = dice.choice(_BLOWS), dice.choice(world.nodes()), dice.random() * dice.choice(_BLOW_SECONDS)
    router = dice.choice(world.routers)
    others = ["bootstrap", *(r.endpoint.host for r in world.routers), *(n.host for n in world.nodes() if n is not node)]
    world.clock.note("FAULT:", fault, node.name, f"{seconds:.1f} s")
    tally[f"faults: {fault}"] += 1
    match fault:
        case "kill" | "vanish":
            node.kill(vanish=fault == "vanish")
        case "freeze" | "freeze a rank":
            node.freeze(seconds, but_the_loop=fault == "freeze a rank")
        case "fail hand-offs":
            node.sicken(seconds)
        case "drain":
            world.clock.after(0, partial(node.post, Stopping()), node.endpoint.process)
        case "cut" | "isolate":
            for other in others if fault == "isolate" else [dice.choice(others)]:
                world.network.cut(node.host, other, seconds, lossy=dice.random() < 0.5)
        case "directory":
            world.stop_directory(seconds)
        case "router" if router is not world.routers[0] and dice.random() < 0.5:
            world.network.unplug(router.endpoint, silently=False)
        case "router":
            router.endpoint.process.frozen_until = world.clock.now + seconds
            world.network.trouble(seconds, router.endpoint.host)


def _check_handoffs_resume(world: World, dice: Random) -> None:
    """Invariant 7: every circuit breaker closes again, and some new request is handed off if any pair can do so."""
    router = world.routers[0]
    pairs = [(decode.name, prefill.name) for decode in world.nodes("decode") for prefill in world.nodes("prefill")]
    if not world.run_until(
        lambda: not any(starmap(router.dispatcher.pairing.rests.is_resting, pairs)), REST_SECONDS + 1
    ):
        raise Violation(7, "a pair's circuit breaker stays open for ever")
    if any(node.spec.local_prefill_below is None for node in world.nodes("decode")):
        return  # by the costs, a prompt this short may be better computed there
    for _ in range(16):
        if any(node.role.books().pinned for node in world.nodes()):
            return  # a writer with pages stuck in quarantine may be passed over
        decodes, prefills = ({node.spec.weights for node in world.nodes(role)} for role in ("decode", "prefill"))
        before = _bytes_received(world)
        for _ in range(2):
            router.ask(dice.choices(range(VOCAB), k=12), Sampling(2))
        world.settle(_RECOVERY_SECONDS)
        if _bytes_received(world) > before or (decodes and prefills and not decodes & prefills):
            return
        world.clock.run(REST_SECONDS)
    raise Violation(7, "hand-offs never resumed")


def _check_fair_sharing(seed: int, model: dict[str, Any], on_note: Callable[[str], None] | None) -> None:
    """Without faults, a short request ends long before a batch that came first and fills the node many times over."""
    dice, world = Random(f"fairness {seed}"), World(seed, on_note=on_note)
    healthy: dict[str, Any] = {"faults": "", "failure_prob": 0, "timeouts": 0, "queued": 100, "step_seconds": 0.05}
    roles: list[RoleName] = ["decode", "prefill"]
    decode, *_ = [world.start(replace(_spec(dice, r, 0), **model, **healthy)) for r in roles[: dice.randint(1, 2)]]
    router, prompts, choices = world.start_router(), _BATCH_WAVES * decode.spec.slots, dice.choice([1, 2])
    world.clock.run(1)
    batch = [
        router.ask(dice.choices(range(VOCAB), k=4), Sampling(30), choices=choices, batch=1 << 60)
        for _ in range(prompts)
    ]
    world.run_until(lambda: any(request.tokens for request in batch), _RECOVERY_SECONDS)
    short = router.ask(dice.choices(range(VOCAB), k=4), Sampling(2))
    world.run_until(lambda: short.ended_at, _RECOVERY_SECONDS)
    if not short.is_answered or sum(request.is_answered for request in batch) > prompts / 2:
        raise Violation(5, "a short request had to wait for a whole batch")
    for request in batch[decode.spec.slots :]:
        router.leave(request)
    world.settle(_RECOVERY_SECONDS)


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
    for node in world.incarnations.values():
        tally["retractions"] += node.scheduler.counters.retractions
        tally["restarts for quarantine"] += bool(node.loop.cause)
    return tally + Counter(
        {"hand-offs": world.jobs_offered, "messages lost, late or repeated": world.network.mishapped}
    )
