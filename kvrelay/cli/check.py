"""`kvrelay check`"""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from kvrelay.bench.settings import OutputSettings
from kvrelay.checkpoint.saved_model import find_and_validate
from kvrelay.cli.flags import given_flags, reject_flags
from kvrelay.cli.logs import configure_logging
from kvrelay.launch.placement import find_devices
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import EXPERT_PARALLEL_SETTINGS, NodeSettings, flag

if TYPE_CHECKING:
    from kvrelay.bench.layouts import LayoutResult
    from kvrelay.bench.workloads import Workload

_GPU_WORKLOADS, _CPU_WORKLOADS = "single,batch32,prefill", "short16"


def check(
    node: NodeSettings,
    ranks: int | None = flag(None, "The ranks of the largest layouts. Default: one for each GPU.", min=2, max=16),
    workloads: str | None = flag(
        None, f"Of `kvrelay bench`. Default: {_GPU_WORKLOADS} on GPUs, and {_CPU_WORKLOADS} on a CPU."
    ),
    repeats: int = flag(1, "Runs of each workload; the median is reported.", min=1),
    json: Path | None = flag(None, "Save the results in this file."),
) -> None:
    """Check each parallel layout on this host's GPUs.

    It starts a cluster with TP, PP and DP, alone, combined and with hand-offs between them. Each is timed, and its
    logprobs are compared with those of the plainest layout that fits. It exits with 1 if any layout fails.
    """
    configure_logging("check")
    from kvrelay.bench.layouts import LayoutCheck, layouts_for
    from kvrelay.bench.report import check_output_paths
    from kvrelay.bench.results import write_json
    from kvrelay.bench.workloads import find_workloads

    check_output_paths(OutputSettings(json=(json := json and json.expanduser())))
    given = given_flags(node).keys()
    reject_flags(given & {"local_prefill_below"}, "to `check`, which hands every prompt off")
    reject_flags(given & {"target_itl"}, "to `check`, as stages and replicas keep no ITL target")
    devices, config = find_devices(node.device), find_and_validate(node)[0].config
    if not config.experts:
        reject_flags(given & EXPERT_PARALLEL_SETTINGS, "to a model without experts")
    if (ranks := ranks or len(devices)) < 2:
        raise StartupError("it needs several GPUs; to rehearse on one or on a CPU, add --ranks 4 --tp-backend gloo")
    if config.head != "tokens":
        raise StartupError("it needs a model that generates")
    chosen = find_workloads(workloads or (_CPU_WORKLOADS if "cpu" in devices else _GPU_WORKLOADS))
    for workload in chosen:
        if workload.needs_kvrelay or workload.unit == "goodput":
            raise StartupError(f"{workload.name} runs only in `kvrelay bench`")
        if (longest := max(map(sum, workload.lengths))) > (node.max_model_len or config.max_position_embeddings):
            raise StartupError(f"{workload.name} needs a context of {longest} tokens; give other --workloads")

    checker, results = LayoutCheck(node, config, chosen, repeats), []
    for layout in layouts_for(ranks, config):
        results.append(result := checker.run(layout))
        print(f"{result.layout}: {result.verdict}{result.cause and ', as '}{result.cause}", flush=True)
        if json:
            write_json(results, json)
    _print_table(results, chosen)
    if failed := [each.layout for each in results if each.verdict == "FAILED"]:
        raise StartupError(f"{len(failed)} of {len(results)} layouts have failed: {'; '.join(failed)}")
    if not any(each.verdict == "ok" for each in results):
        raise StartupError("no two layouts fit, so nothing was compared; try a smaller --model")


def _print_table(results: list["LayoutResult"], workloads: list["Workload"]) -> None:
    from kvrelay.bench.results import format_number

    table = Table("layout", "", box=None, pad_edge=False)
    for column in ("ranks", "logprob\nerror", *(f"{each.name}\n{each.unit}" for each in workloads)):
        table.add_column(column, justify="right")
    for each in results:
        error = "" if each.logprob_error is None else f"{each.logprob_error:.4f}"
        table.add_row(each.layout, each.verdict, str(each.ranks), error, *map(format_number, each.speeds.values()))
    print()
    Console(width=200, markup=False).print(table)
