"""`kvrelay bench`"""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kvrelay.bench.settings import (
    LoadSettings,
    OutputSettings,
    ServerSettings,
    SloTargets,
    TargetSettings,
    WorkloadSettings,
)
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.cli.flags import check_tls_ca, expand_home, given_flags, reject_flags
from kvrelay.cli.logs import configure_logging
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_MODEL, ClusterSettings, NodeSettings, flag, flag_name

if TYPE_CHECKING:
    from kvrelay.bench.results import BenchResults

# The transfer workload starts no nodes, only their pools, so no other flag of `kvrelay up` has a bearing on it.
_TRANSFER_FLAGS = {
    *("model", "shape", "load_format", "device", "dtype", "kv_dtype", "prefill_tp", "decode_tp"),
    *("transfer", "transfer_protocol", "ib_device", "kv_tokens", "page_size", "max_sequences"),
    "reserved_decode_tokens",
}
_PROFILE_WORKLOADS, _ROUTER_WORKLOADS = ("steps", "simulator"), ("router", "router-workers")
_STANDALONE_WORKLOADS = "transfer", "control", *_PROFILE_WORKLOADS, *_ROUTER_WORKLOADS
_GOODPUT_WORKLOADS = "interference", "backlog", "agents", "documents", "conversations"

Shape = Literal[
    "llama-8b",
    "llama-8b-echo",
    "llama-8b-transformers",
    "llama-8b-gptq",
    "llama-8b-awq",
    "llama-8b-fp8",
    "llama-8b-fp8-block",
    "llama-8b-int8",
    "llama-8b-nvfp4",
    "llama-8b-mxfp4",
    "qwen3-30b-a3b",
    "qwen3-30b-a3b-gptq",
    "qwen3-30b-a3b-fp8-block",
    "qwen3.5-9b",
    "qwen3.6-35b-a3b",
    "qwen3.6-35b-a3b-fp8-block",
    "gpt-oss-20b",
    "gemma-4-31b",
    "gemma-4-31b-fp8",
    "deepseek-v2-lite",
    "granite-4-h-micro",
]


def bench(
    server: ServerSettings,
    load: LoadSettings,
    slo: TargetSettings,
    output: OutputSettings,
    workloads: WorkloadSettings,
    cluster: ClusterSettings,
    node: NodeSettings,
    shape: Shape | None = flag(None, "Serve random weights of this shape, in place of --model."),
    write_shape: Path | None = flag(None, "Do not measure: write --shape to this new folder, for another server."),
    compare: str | None = flag(None, "Do not measure: compare these --json files, as in a.json,b.json."),
) -> None:
    """Benchmark a server or a cluster.

    With --url alone, or a flag that describes a load, it reports TTFT, ITL, TPOT and goodput. Otherwise it runs named
    workloads. Without --url it starts a cluster with the flags of `kvrelay up`, and compares named workloads with the
    hardware's limits.
    """
    configure_logging("bench")
    from kvrelay.bench.report import check_output_paths, show_results
    from kvrelay.bench.results import read_for_comparison, write_json

    load, output, targets = expand_home(load), expand_home(output), SloTargets(**given_flags(slo))
    check_output_paths(output)
    cluster_flags = given_flags(cluster, node) | ({"shape": shape} if shape else {})
    if write_shape:
        others = given_flags(server, load, slo, output, workloads, cluster, node)
        reject_flags([*others, *(["compare"] if compare else [])], "with --write-shape")
        _write_shape(shape, write_shape.expanduser())
        return
    if compare:
        reject_flags(
            [*given_flags(server, load, workloads), *cluster_flags, *given_flags(output).keys() - {"plot"}],
            "with --compare",
        )
        paths = [Path(name.strip()).expanduser() for name in compare.split(",")]
        show_results(read_for_comparison(paths, given_flags(slo)), output.plot)
        return

    if server.url:
        reject_flags([name for name in cluster_flags if name != "model"], "with --url")
        reject_flags(given_flags(workloads).keys() - {"workloads", "repeats"}, "with --url")
        if workloads.workloads in _STANDALONE_WORKLOADS:
            raise StartupError(f"--workloads {workloads.workloads} does not apply with --url")
        check_tls_ca(server.tls_ca, server.url)
    else:
        reject_flags(given_flags(server), "without --url")
    load_flags = [name for name in given_flags(load) if not (name == "timeout" and server.url and workloads.workloads)]
    if load_flag := next(iter(load_flags), "url" if server.url and not workloads.workloads else None):
        reject_flags(given_flags(workloads), f"with {flag_name(load_flag)}")
    else:
        _check_workloads(workloads, cluster_flags, slo, output)

    with tempfile.TemporaryDirectory(prefix="kvrelay-bench-") as scratch:
        served = _with_shape(node, shape, Path(scratch)) if shape else node
        if load_flag:
            from kvrelay.bench import sweep

            results = sweep.run(cluster, served, server, load, targets)
        elif server.url:
            from kvrelay.bench.runner import run_on_server

            results = run_on_server(server, node, workloads, targets, load.timeout)
        else:
            results = _run_workloads(cluster, served, workloads, targets, shape or node.model, Path(scratch))
    where = {"url": server.url} if server.url else asdict(cluster) | asdict(node) | {"shape": shape}
    results.setup["flags"] = where | asdict(load if load_flag else workloads)
    if output.json:
        write_json(results, output.json)
    show_results({"": results}, output.plot)
    if results.error:
        raise StartupError(results.error)
    if failed := sum(sum(each.failures.values()) for each in results.loads):
        raise StartupError(f"{failed:,} of {sum(len(each.outcomes) for each in results.loads):,} requests failed")


def _check_workloads(
    workloads: WorkloadSettings, cluster_flags: dict[str, Any], slo: TargetSettings, output: OutputSettings
) -> None:
    """Refuses the flags that the named workloads would ignore."""
    name = workloads.workloads or ""
    if not any(each in name for each in _GOODPUT_WORKLOADS):
        reject_flags(given_flags(slo), "to these workloads")
    if name != "router":
        reject_flags(given_flags(workloads).keys() & {"peer_python"}, "without --workloads router")
    if name in _STANDALONE_WORKLOADS:
        reject_flags(given_flags(workloads).keys() & {"transformers"}, f"with --workloads {name}")
    if name == "transfer":
        reject_flags([each for each in cluster_flags if each not in _TRANSFER_FLAGS], "with --workloads transfer")
    elif name in _ROUTER_WORKLOADS:
        reject_flags([each for each in cluster_flags if each != "model"], "to mock nodes")
    elif name in _PROFILE_WORKLOADS:
        if output.plot or not output.json:
            raise StartupError(f"--workloads {name} needs --json, for `kvrelay plan` to read, and has no --plot")
        layouts = {each for each in cluster_flags if each.endswith(("_tp", "_dp", "_pp"))}
        sizes = {"decode", "nodes", "memory_share", *layouts} | (
            {"prefill"} if cluster_flags.get("prefill") and name == "steps" else set()
        )
        reject_flags(cluster_flags.keys() & sizes, "to a profile, which is of one device")


def _run_workloads(
    cluster: ClusterSettings,
    node: NodeSettings,
    workloads: WorkloadSettings,
    targets: SloTargets,
    model: str,
    scratch: Path,
) -> "BenchResults":
    """`model` is what the user calls it, which for a shape is not `node.model`."""
    from kvrelay.bench.results import BenchResults

    if workloads.workloads == "transfer":
        from kvrelay.bench import transfer

        config = read_config(find_model(node.model, weights=False))
        return BenchResults(targets, figures=transfer.run(cluster, node, config, workloads.repeats))
    if workloads.workloads == "control":
        from kvrelay.bench import run

        return BenchResults(targets, figures=run.run_control(cluster, node, workloads.repeats))
    if workloads.workloads in _PROFILE_WORKLOADS:
        from kvrelay.bench import profiling
        from kvrelay.sim.planner import busy_trace

        make_trace = busy_trace if workloads.workloads == "simulator" else None
        return profiling.run(
            node,
            targets,
            model=model,
            repeats=workloads.repeats,
            with_link=cluster.prefill != 0,
            make_trace=make_trace,
            prefill=cluster.prefill or 0,
        )
    if workloads.workloads in _ROUTER_WORKLOADS:
        from kvrelay.bench import router

        folder = find_model(node.model, weights=False)
        if workloads.workloads == "router":
            return BenchResults(
                targets, figures=router.measure_cpu_cost(folder, workloads.repeats, workloads.peer_python)
            )
        return BenchResults(targets, figures=router.measure_worker_scaling(folder, workloads.repeats))
    from kvrelay.bench import run

    return run.run_workloads(cluster, node, workloads, targets, scratch)


def _write_shape(shape: str | None, folder: Path) -> None:
    from kvrelay.bench.shapes import write_shape

    if not shape:
        raise StartupError("--write-shape needs --shape")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise StartupError(f"--write-shape takes a new or empty folder, and {folder} has files")
        write_shape(shape, folder)
    except OSError as error:
        raise StartupError(f"cannot write {folder}: {error}") from error
    print(f"Wrote {shape} to {folder}. It has no weights, so serve it with --load-format dummy.")


def _with_shape(node: NodeSettings, shape: str, folder: Path) -> NodeSettings:
    from kvrelay.bench.shapes import write_shape

    if node.model != DEFAULT_MODEL:
        raise StartupError("give --shape or --model, not both")
    is_wrapper = read_config(written := write_shape(shape, folder)).image_encoder is not None
    return replace(node, model=str(written), load_format="dummy", language_model_only=is_wrapper)
