"""One of a trainer's two ranks, which shard the model in a folder. Without a URL, it starts its own cluster."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from kvrelay import ControlError, Engine, StartupError

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), load_file(folder / "model.safetensors")


def sharded(scale=1):
    """The first tensor is a plain one, as under tensor parallelism. Rows and columns take turns."""
    for index, (name, tensor) in enumerate(whole.items()):
        yield name, distribute_tensor(scale * tensor, mesh, [Shard(index % tensor.dim())]) if index else scale * tensor


with pytest.raises(StartupError, match="`prefil` is not a flag"):
    Engine.on_all_ranks(prefil=1)
keys = {"api_key": "client", "admin_key": "admin"} if rank == 0 else {}  # so the other rank could do nothing
with Engine.on_all_ranks(**{"url": sys.argv[2]} if sys.argv[2:] else {"model": folder}, **keys) as engine:
    report = {"url": engine.url, "children": len(psutil.Process().children()), "versions": []}
    with pytest.raises(ControlError, match=r"model\.extra") as caught:
        engine.update_weights_from_tensor([*sharded(5), ("model.extra", torch.ones(3))], bucket_bytes=100_000)
    report["refused"] = [node["success"] for node in caught.value.nodes]

    if rank == 0:
        engine.lead_weights_update_group(backend="gloo")
    for scale, version, update, options in (
        (3, "broadcast", engine.broadcast_weights, {}),
        (2, "ipc", engine.update_weights_from_ipc, {}),
        (1, "tensor", engine.update_weights_from_tensor, {"bucket_bytes": 100_000}),
    ):
        report["versions"].append(
            update(sharded(scale), weight_version=version, **options)["nodes"][0]["weight_version"]
        )
        if rank == 0:
            name = "model.layers.1.mlp.down_proj.weight"
            torch.testing.assert_close(torch.tensor(engine.get_weights_by_name(name)), scale * whole[name])
(folder / f"{rank}.json").write_text(json.dumps(report))
distributed.destroy_process_group()
