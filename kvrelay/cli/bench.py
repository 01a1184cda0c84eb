"""`kvrelay bench`"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

from kvrelay.checkpoint.config import read_config
from kvrelay.checkpoint.files import find_model
from kvrelay.cli.flags import log_as
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import DEFAULT_MODEL, ClusterSettings, NodeSettings, flag


def bench(
    cluster: ClusterSettings,
    node: NodeSettings,
    workloads: str | None = flag(
        None,
        "Comma-separated. Default: single,batch32,batch128,prefill,mixed on a GPU, and short1,short16 on a CPU. "
        "transfer, given alone, measures hand-offs beside the bare transfer library.",
    ),
    shape: Literal["llama-8b"] | None = flag(None, "Serve random weights of this shape, in place of --model."),
    repeats: int = flag(3, "Runs of each workload; the median is reported.", min=1),
    transformers: bool = flag(False, "Also time transformers' generate on short1 and short16, run for run."),
) -> None:
    """Start a cluster, measure it through its router, and print each figure beside the hardware's limit."""
    log_as("bench")
    from kvrelay.bench import run, transfer
    from kvrelay.bench.shapes import write_shape

    with tempfile.TemporaryDirectory(prefix="kvrelay-bench-") as scratch:
        if shape:
            if node.model != DEFAULT_MODEL:
                raise StartupError("give --shape or --model, not both")
            node = replace(node, model=str(write_shape(shape, Path(scratch))), load_format="dummy")
        if workloads == "transfer" and not transformers:
            transfer.run(cluster, node, read_config(find_model(node.model, weights=False)), repeats)
        else:
            run.run(cluster, node, workloads, repeats, transformers)
