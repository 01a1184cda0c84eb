"""The scenarios, and how one is run."""

import asyncio
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pathlib import Path

from chaos.live.cluster import ClusterSpec, LiveCluster, on_one_host, on_separate_hosts
from chaos.live.injector import FaultInjector
from chaos.live.load import send_all
from chaos.live.models import random_model, save
from chaos.live.monitor import ClusterMonitor
from chaos.live.reference import Reference, compute_reference
from chaos.live.report import RunResult
from kvrelay.checkpoint.files import find_model
from kvrelay.protocol.errors import StartupError

_MAX_CASES = 256  # about 20,000 prompt tokens: ten pools, so a prompt is in no cache when its turn comes again
_DELAYS = {"KVRELAY_FAULTS": "write_delay=0.05,step_delay=0.02"}  # so faults hit in mid-transfer and mid-stream


@dataclass(frozen=True)
class Options:
    model: str | None = None
    transfer: str = "local"
    tp: int = 1
    requests: int = 100
    minutes: float = 1.0
    every: float = 20.0
    seed: int = 0


@dataclass(frozen=True)
class Scenario:
    name: str
    environment: dict[str, str]  # of all processes
    prefill: int = 2
    decode: int = 2
    new_tokens: int = 48
    checksum: bool = False
    crosses_hosts: bool = False
    needs_retries: bool = True  # without a retry, no fault can have had an effect
    inject: Callable[[FaultInjector], Coroutine[None, None, None]] | None = None  # the load lasts until it returns


FAILURES = Scenario("failures", {"DISAGGREGATION_TEST_FAILURE_PROB": "0.3"}, decode=1, new_tokens=8)
CORRUPTION = Scenario("corruption", {"KVRELAY_FAULTS": "corrupt=0.3"}, prefill=1, decode=1, new_tokens=8, checksum=True)
BLOWS = Scenario("blows", _DELAYS, needs_retries=False, inject=FaultInjector.kill_and_freeze)
PARTITIONS = Scenario("partitions", _DELAYS, crosses_hosts=True, inject=FaultInjector.partition)
SCENARIOS = {scenario.name: scenario for scenario in (FAILURES, CORRUPTION, BLOWS, PARTITIONS)}


def run(scenario: Scenario, options: Options, logs: Path) -> RunResult:
    with ExitStack() as stack:
        if options.model:
            model = find_model(options.model, weights=True)
        else:
            model = save(random_model(), Path(stack.enter_context(tempfile.TemporaryDirectory())))
        cases = _MAX_CASES if scenario.inject else min(options.requests, _MAX_CASES)
        reference = compute_reference(model, cases, scenario.new_tokens, options.seed)

        transfer = "nixl" if scenario.crosses_hosts and options.transfer == "local" else options.transfer
        environment = scenario.environment | {"KVRELAY_FAULT_SEED": str(options.seed)}
        layout = ClusterSpec(
            model=model,
            prefill=scenario.prefill,
            decode=scenario.decode,
            tp=options.tp,
            transfer=transfer,
            checksum=scenario.checksum,
            environment=environment,
        )
        start = on_separate_hosts if scenario.crosses_hosts else on_one_host
        cluster = stack.enter_context(start(layout, logs / f"{scenario.name}.log"))
        return asyncio.run(_run_load(scenario, options, cluster, reference))


async def _run_load(scenario: Scenario, options: Options, cluster: LiveCluster, reference: Reference) -> RunResult:
    monitor, injector = ClusterMonitor(cluster), FaultInjector(cluster, options.seed, options.minutes, options.every)
    if missing := await monitor.await_nodes():
        raise StartupError(f"{'; '.join(missing)}; see {cluster.log}")

    async with asyncio.TaskGroup() as group:
        following = group.create_task(monitor.follow())
        if scenario.inject:
            injecting = group.create_task(scenario.inject(injector))
            answers = await send_all(cluster.url, takewhile(lambda _: not injecting.done(), cycle(reference.cases)))
        else:
            answers = await send_all(cluster.url, islice(cycle(reference.cases), options.requests))
        following.cancel()

    leaks = await monitor.await_clean()
    accounted_for = cluster.processes().keys() | injector.killed
    layout = cluster.layout
    return RunResult(
        title=f"{scenario.name}: {layout.prefill} prefill + {layout.decode} decode, TP {layout.tp}, {layout.transfer}",
        answers=answers,
        near_ties=reference.near_ties,
        needs_retries=scenario.needs_retries,
        retries=monitor.state["retries"],
        moves=monitor.state["moves"],
        local_retries=monitor.state["local_retries"],
        rested=monitor.state["rested"],
        node_fallbacks=monitor.total("decode", "fallbacks"),
        prefill_tokens=monitor.total("prefill", "prompt_tokens_computed"),
        local_tokens=monitor.total("decode", "prompt_tokens_computed"),
        kv_bytes=monitor.total("decode", "kv_bytes_received"),
        injected=injector.injected,
        spared=injector.spared,
        leaks=leaks,
        processes=[samples for samples in monitor.processes.values() if samples.is_long_lived],
        deaths=[samples.name for process, samples in monitor.processes.items() if process not in accounted_for],
        tracebacks=cluster.log.read_text(errors="replace").count("Traceback (most recent call last)"),
    )
