"""`kvrelay bench`"""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kvrelay.bench.settings import (
    LoadSettings,
    OutputSettings,
    ServerSettings,
    Targets,
    TargetSettings,
    WorkloadSettings,
)
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.cli.flags import log_as
from kvrelay.cli.given import at_home, given, refuse, spelt
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_MODEL, ClusterSettings, NodeSettings, flag

if TYPE_CHECKING:
    from kvrelay.bench.results import Figure


def bench(
    server: ServerSettings,
    load: LoadSettings,
    wanted: TargetSettings,
    output: OutputSettings,
    named: WorkloadSettings,
    cluster: ClusterSettings,
    node: NodeSettings,
    shape: Literal["llama-8b", "llama-8b-echo", "qwen3-30b-a3b", "deepseek-v2-lite", "granite-4-h-micro"] | None = flag(
        None, "Serve random weights of this shape, in place of --model."
    ),
    compare: str | None = flag(None, "Measure nothing, but put these --json files side by side: a.json,b.json."),
) -> None:
    """Measure a server under load, or beside the hardware's limits.

    With --url, or a flag that describes a load, it reports latencies and goodput. Otherwise it runs named workloads.
    Without --url it starts a cluster with the flags of `kvrelay up`.
    """
    log_as("bench")
    from kvrelay.bench.output import check, show
    from kvrelay.bench.results import Results, side_by_side, write_json

    load, output, targets = at_home(load), at_home(output), Targets(**given(wanted))
    check(output)
    of_cluster = given(cluster, node) | ({"shape": shape} if shape else {})
    if compare:
        refuse([*given(server, load, named), *of_cluster, *given(output).keys() - {"plot"}], "with --compare")
        paths = [Path(name.strip()).expanduser() for name in compare.split(",")]
        show(side_by_side(paths, given(wanted)), output.plot)
        return

    loading = server.url or given(load)
    if server.url:
        refuse([name for name in of_cluster if name != "model"], "with --url")
    else:
        refuse(given(server), "without --url")
    if loading:
        refuse(given(named), f"with {spelt(next(iter(given(server, load))))}")
    elif "interference" not in (named.workloads or ""):
        refuse(given(wanted), "to these workloads")
    if named.workloads in ("steps", "simulator") and (output.plot or not output.json):
        raise StartupError(f"--workloads {named.workloads} needs --json, for `kvrelay plan` to read, and has no --plot")
    if named.workloads != "router":
        refuse(given(named).keys() & {"peer_python"}, "without --workloads router")

    with tempfile.TemporaryDirectory(prefix="kvrelay-bench-") as scratch:
        served = _shaped(node, shape, Path(scratch)) if shape else node
        if loading:
            from kvrelay.bench import sweep

            results = sweep.run(cluster, served, server, load, targets)
        elif named.workloads == "transfer" and not named.transformers:
            from kvrelay.bench import transfer

            config = read_config(find_model(served.model, weights=False))
            results = Results(targets, figures=transfer.run(cluster, served, config, named.repeats))
        elif named.workloads == "control" and not named.transformers:
            from kvrelay.bench import control

            results = Results(targets, figures=control.run(cluster, served, named.repeats))
        elif named.workloads in ("steps", "simulator"):
            from kvrelay.bench import profiling

            others = {"decode", "prefill_tp", "decode_tp", "transformers"} | ({"prefill"} if cluster.prefill else set())
            refuse(given(cluster, named).keys() & others, "to a profile, which is of one device")
            results = profiling.run(cluster.prefill > 0, served, named, targets, shape or node.model)
        elif named.workloads in ("router", "router-workers"):
            refuse([*of_cluster.keys() - {"model"}, *given(named).keys() & {"transformers"}], "to mock nodes")
            results = Results(targets, figures=_of_router(find_model(node.model, weights=False), named))
        else:
            from kvrelay.bench import run

            results = run.run(cluster, served, named, targets, Path(scratch))
    where = {"url": server.url} if server.url else asdict(cluster) | asdict(node) | {"shape": shape}
    results.setup["flags"] = where | asdict(load if loading else named)
    if output.json:
        write_json(results, output.json)
    show({"": results}, output.plot)
    if results.interrupted:
        raise StartupError(f"interrupted after {results.loads[-1].title}")
    if failed := sum(sum(each.failures.values()) for each in results.loads):
        raise StartupError(f"{failed:,} of {sum(len(each.outcomes) for each in results.loads):,} requests failed")


def _of_router(folder: Path, named: WorkloadSettings) -> "list[Figure]":
    from kvrelay.bench import router, router_workers

    if named.workloads == "router":
        return router.run(folder, named.repeats, named.peer_python)
    return router_workers.run(folder, named.repeats)


def _shaped(node: NodeSettings, shape: str, folder: Path) -> NodeSettings:
    from kvrelay.bench.shapes import write_shape

    if node.model != DEFAULT_MODEL:
        raise StartupError("give --shape or --model, not both")
    return replace(node, model=str(write_shape(shape, folder)), load_format="dummy")
