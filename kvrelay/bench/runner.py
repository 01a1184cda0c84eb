"""Measures named workloads through the OpenAI API alone, so on any server and without torch."""

import logging
from functools import partial

import uvloop

from kvrelay.bench.client import WORKLOAD_TIMEOUT, TargetServer
from kvrelay.bench.conversations import Traffic, measure_traffic
from kvrelay.bench.interference import Run, at_intervals, backlog_rates, measure_interference, without_pause
from kvrelay.bench.results import BenchResults, LoadSummary, Measurement, Percentiles
from kvrelay.bench.settings import ServerSettings, SloTargets, WorkloadSettings
from kvrelay.bench.sweep import served_model, serving
from kvrelay.bench.workloads import BatchTimer, CompletionTimer, Workload, find_workloads
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, NodeSettings

log = logging.getLogger(__name__)


def run_on_server(
    remote: ServerSettings, node: NodeSettings, settings: WorkloadSettings, targets: SloTargets, timeout: float | None
) -> BenchResults:
    """Runs the named workloads on the server at `--url`."""
    chosen = find_workloads(settings.workloads or "")
    if refused := next((workload for workload in chosen if workload.needs_kvrelay), None):
        raise StartupError(f"{refused.name} does not apply with --url; it needs a cluster that `bench` starts")
    with serving(ClusterSettings(), node, remote, timeout or WORKLOAD_TIMEOUT) as server:
        model = served_model(server, node.model)
        results = BenchResults(targets, setup={"served_model": model})
        WorkloadRunner(server, {"model": model}, "server", settings.repeats, results).measure_all(chosen)
    return results


class WorkloadRunner:
    """Measures workloads on a running server, and adds them to `results`."""

    def __init__(
        self, server: TargetServer, fields: dict[str, str], engine: str, repeats: int, results: BenchResults
    ) -> None:
        """`fields` are added to each request, and `engine` is the server's name in the results."""
        self.results = results
        self.baselines: dict[str, BatchTimer] = {}  # timed beside the server
        self._server, self._fields, self._engine, self._repeats = server, fields, engine, repeats
        self._timer = CompletionTimer(server, fields)

    def measure_all(self, workloads: list[Workload]) -> None:
        """Stops at a failure or at Ctrl-C. If earlier workloads have figures, it keeps those and notes the cause."""
        for number, workload in enumerate(workloads):
            try:
                self.measure(workload)
            except (StartupError, KeyboardInterrupt) as error:
                cause = f"{workload.name}: {str(error) or 'interrupted'}"
                if not number:
                    raise StartupError(cause) from error
                self.results.end_early(cause)
                return

    def measure(self, workload: Workload) -> None:
        timers: dict[str, BatchTimer] = {self._engine: partial(self._timer, workload), **self.baselines}
        warm_up = workload.lengths[: 2 if workload.traffic or workload.name == "backlog" else 16]
        for timer in timers.values():
            timer([(prompt, min(new, 2)) for prompt, new in warm_up])
        if workload.name == "interference":
            self._measure_interference(workload, at_intervals)
        else:
            runs = self._runs(workload, timers)
            self.results.figures.append(Measurement(workload.name, workload.unit, runs, self._limit(workload)))

    def _runs(self, workload: Workload, timers: dict[str, BatchTimer]) -> dict[str, list[float]]:
        """Interleaves the engines' repeats, so that a noisy machine disturbs them alike."""
        if workload.traffic:
            return {self._engine: self._measure_traffic(workload, workload.traffic)}
        if workload.name == "backlog":
            long_prompts = self._measure_interference(workload, without_pause, prefix="backlog, ")
            return {self._engine: backlog_rates(long_prompts, workload.lengths[0][0])}
        runs: dict[str, list[float]] = {name: [] for name in timers}
        for _ in range(self._repeats):
            for name, timer in timers.items():
                runs[name].append(workload.measure(timer))
                log.info("%s, %s: %.2f %s", workload.name, name, runs[name][-1], workload.unit)
        return runs

    def _limit(self, workload: Workload) -> float | None:
        """The hardware's limit, which is not known for another's server."""
        return None

    def _measure_traffic(self, workload: Workload, traffic: Traffic) -> list[float]:
        seconds, load = uvloop.run(
            measure_traffic(self._server, self._fields, workload.name, traffic, self._repeats, self.results.targets)
        )
        self._add_load(workload, load)
        outputs = [output for turns in traffic.turn_lengths() for _, output in turns]
        work = len(outputs) if workload.unit == "requests/s" else sum(outputs)
        for each in seconds:
            log.info("%s, %s: %.2f %s", workload.name, self._engine, work / each, workload.unit)
        return [work / each for each in seconds]

    def _measure_interference(self, workload: Workload, run: Run, prefix: str = "") -> LoadSummary:
        """Returns the summary of the long prompts. `prefix` tells its two groups from another workload's."""
        decoders, long = uvloop.run(
            measure_interference(self._server, self._fields, run, workload.lengths, self._repeats, self.results.targets)
        )
        for load in (decoders, long):
            load.name = prefix + load.name
            self._add_load(workload, load)
        return long

    def _add_load(self, workload: Workload, load: LoadSummary) -> None:
        """Also logs the latencies, as the final table may be minutes away."""
        self.results.loads.append(load)
        title = load.name if workload.name in load.name else f"{workload.name}, {load.name}"
        for latency, spread in (("ITL", load.gap_ms), ("TTFT", load.ttft_ms)):
            if spread:
                log.info("%s: %s in ms: %s", title, latency, _format_percentiles(spread))


def _format_percentiles(spread: Percentiles) -> str:
    return ", ".join(f"{key} {value:.1f}" for key, value in spread.items())
