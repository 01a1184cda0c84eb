"""The scenarios, and how one is run."""

import asyncio
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile
from pathlib import Path

from chaos.live.cluster import ClusterSpec, LiveCluster, on_one_host, on_separate_hosts
from chaos.live.injector import FaultInjector
from chaos.live.load import send_all
from chaos.live.models import fine_tune, random_model, save
from chaos.live.monitor import ClusterMonitor
from chaos.live.reference import Case, compute_reference
from chaos.live.report import RunResult
from chaos.live.tenants import NAMED_MODEL, tenant_cases, write_key_file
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
    turns: int = 1  # of each conversation
    flags: dict[str, int] = field(default_factory=dict)  # of `kvrelay up`
    checksum: bool = False
    auto_roles: bool = False
    crosses_hosts: bool = False
    has_tenants: bool = False  # and a second model
    needs_retries: bool = True  # without a retry, no fault can have had an effect
    needs_fetches: bool = False
    inject: Callable[[FaultInjector], Coroutine[None, None, None]] | None = None  # the load lasts until it returns


FAILURES = Scenario("failures", {"DISAGGREGATION_TEST_FAILURE_PROB": "0.3"}, decode=1, new_tokens=8)
CORRUPTION = Scenario("corruption", {"KVRELAY_FAULTS": "corrupt=0.3"}, prefill=1, decode=1, new_tokens=8, checksum=True)
BLOWS = Scenario("blows", _DELAYS, needs_retries=False, inject=FaultInjector.kill_and_freeze)
PARTITIONS = Scenario("partitions", _DELAYS, crosses_hosts=True, inject=FaultInjector.partition)
TENANTS = Scenario(
    "tenants",
    _DELAYS | {"KVRELAY_FAILURE_PROB": "0.1"},
    prefill=1,
    decode=1,
    new_tokens=16,
    has_tenants=True,
    inject=FaultInjector.kill_and_freeze,
)
SHARED = Scenario("shared", {"KVRELAY_TARGET_ITL": "1"}, prefill=0, inject=FaultInjector.kill_and_freeze)
CONVERSATIONS = Scenario(
    "conversations",
    {"KVRELAY_FAULTS": f"{_DELAYS['KVRELAY_FAULTS']},corrupt=0.1", "KVRELAY_FAILURE_PROB": "0.1"},
    new_tokens=20,
    turns=3,
    checksum=True,
    needs_fetches=True,
    inject=FaultInjector.kill_and_freeze,
)
ROLES = Scenario(
    "roles",
    _DELAYS | {"KVRELAY_FAILURE_PROB": "0.1"},
    prefill=0,
    decode=3,
    new_tokens=20,
    turns=3,
    flags={"workers": 2},
    auto_roles=True,
    needs_fetches=True,
    inject=FaultInjector.change_roles_and_kill,
)
OVERLOAD = Scenario(
    "overload",
    _DELAYS,
    prefill=0,
    decode=3,
    new_tokens=20,
    turns=3,
    flags={"workers": 2, "target_ttft": 500, "kv_tokens": 512},
    auto_roles=True,
    needs_retries=False,
    inject=FaultInjector.kill_and_freeze,
)
SCENARIOS = {
    scenario.name: scenario
    for scenario in (FAILURES, CORRUPTION, BLOWS, PARTITIONS, CONVERSATIONS, TENANTS, SHARED, ROLES, OVERLOAD)
}


def run(scenario: Scenario, options: Options, logs: Path) -> RunResult:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = find_model(options.model, weights=True) if options.model else save(random_model(), folder / "own")
        count = _MAX_CASES if scenario.inject else min(options.requests, _MAX_CASES)
        reference = compute_reference(model, count, scenario.new_tokens, options.seed, scenario.turns)
        cases: Iterator[Case] = cycle(reference.cases)
        named_model = key_file = None
        if scenario.has_tenants:
            named_model, key_file = fine_tune(model, folder / NAMED_MODEL), write_key_file(folder / "keys.yaml")
            cases = tenant_cases(reference, compute_reference(named_model, count, scenario.new_tokens, options.seed))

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
            flags=scenario.flags,
            auto_roles=scenario.auto_roles,
            key_file=key_file,
            named_model=named_model,
        )
        start = on_separate_hosts if scenario.crosses_hosts else on_one_host
        cluster = stack.enter_context(start(layout, logs / f"{scenario.name}.log"))
        return asyncio.run(_run_load(scenario, options, cluster, cases, reference.near_ties))


async def _run_load(
    scenario: Scenario, options: Options, cluster: LiveCluster, cases: Iterator[Case], near_ties: int
) -> RunResult:
    monitor, injector = ClusterMonitor(cluster), FaultInjector(cluster, options.seed, options.minutes, options.every)
    if missing := await monitor.await_nodes():
        raise StartupError(f"{'; '.join(missing)}; see {cluster.log}")

    async with asyncio.TaskGroup() as group:
        following = group.create_task(monitor.follow())
        if scenario.inject:
            injecting = group.create_task(scenario.inject(injector))
            answers = await send_all(cluster.url, takewhile(lambda _: not injecting.done(), cases))
        else:
            answers = await send_all(cluster.url, islice(cases, options.requests))
        following.cancel()

    leaks = await monitor.await_clean()
    accounted_for = cluster.processes().keys() | injector.killed
    layout = cluster.layout
    prefill = sum(node.startswith("prefill") for node in layout.nodes)
    decode = len(layout.nodes) - prefill
    nodes = f"{decode} with automatic roles" if layout.auto_roles else f"{prefill} prefill + {decode} decode"
    return RunResult(
        title=f"{scenario.name}: {nodes}, TP {layout.tp}, {layout.transfer}",
        answers=answers,
        near_ties=near_ties,
        needs_retries=scenario.needs_retries,
        has_tenants=scenario.has_tenants,
        needs_fetches=scenario.needs_fetches,
        sheds_load="target_ttft" in scenario.flags,
        retries=monitor.state["retries"],
        moves=monitor.state["moves"],
        local_retries=monitor.state["local_retries"],
        rested=monitor.state["rested"],
        node_fallbacks=monitor.total("fallbacks"),
        prefill_tokens=monitor.total("prompt_tokens_computed", "prefill"),
        local_tokens=monitor.total("prompt_tokens_computed", "decode"),
        chunks_cut=None if scenario.prefill or scenario.auto_roles else monitor.total("chunks_cut"),
        fetched_tokens=monitor.total("fetched_tokens"),
        failed_fetches=monitor.total("failed_fetches"),
        role_changes=monitor.total("role_changes") if scenario.auto_roles else None,
        kv_bytes=monitor.total("kv_bytes_received"),
        injected=injector.injected,
        spared=injector.spared,
        leaks=leaks,
        processes=[samples for samples in monitor.processes.values() if samples.is_long_lived],
        deaths=[samples.name for process, samples in monitor.processes.items() if process not in accounted_for],
        tracebacks=cluster.log.read_text(errors="replace").count("Traceback (most recent call last)"),
    )
