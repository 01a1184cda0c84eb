"""Sends weights and LoRA adapters for an engine. Only the methods that take tensors import torch."""

import math
import shutil
import tempfile
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import urlsplit

from kvrelay.client.connection import ControlError, JsonDict, RouterConnection, begin_update, encode_json
from kvrelay.protocol.addresses import is_loopback

if TYPE_CHECKING:
    from kvrelay.client.tensors import BucketSender, EngineLedGroup, TensorBucket, TrainerTensors

BUCKET_BYTES = 256 * 2**20
DEFAULT_GROUP = "weight_update_group"


class WeightUpdateKeywords(TypedDict, total=False):
    weight_version: str | None
    abort_all_requests: bool
    timeout: float | None
    flush_cache: bool


class WeightSender:
    """Sends a trainer's tensors to the nodes. It keeps the engine's open update and the groups that it leads."""

    def __init__(self, connection: RouterConnection) -> None:
        self.update_id: str | None = None  # of the open update
        self._connection = connection
        self._groups: dict[str, EngineLedGroup] = {}

    def begin(self, options: WeightUpdateKeywords) -> Any:
        if self.update_id:
            raise ControlError("an update is already open; call `end_weight_update` first")
        reply = self._connection.loop.run(begin_update(self._connection, self.request_fields(options)))
        self.update_id = reply["update_id"]
        return reply

    def end(self, abandon: bool) -> Any:
        update_id, self.update_id = self.update_id, None
        if not update_id:
            raise ControlError("no update is open; call `begin_weight_update` first")
        return self._connection.control_sync("/end_weight_update", {"update_id": update_id, "abandon": abandon})

    def send_by_http(
        self, named_tensors: "TrainerTensors", load_format: str | None, bucket_bytes: int, options: WeightUpdateKeywords
    ) -> Any:
        from kvrelay.client.tensors import serialize_bucket, validate_tensors

        def deliver(bucket: "TensorBucket", fields: JsonDict) -> Any:
            return self._connection.control_sync(
                "/update_weights_from_tensor", fields | {"load_format": load_format}, serialize_bucket(bucket)
            )

        return self._push(validate_tensors(named_tensors), bucket_bytes, deliver, options)

    def send_by_ipc(self, named_tensors: "TrainerTensors", options: WeightUpdateKeywords) -> Any:
        from kvrelay.client.tensors import check_finite, tensor_specs
        from kvrelay.weight_sync.ipc import serve_ipc_buffer

        def deliver(bucket: "TensorBucket", fields: JsonDict) -> Any:
            check_finite(bucket)
            with serve_ipc_buffer(
                bucket, self._node_ranks(), seconds=self._connection.control_seconds(fields)
            ) as handles:
                return self._connection.control_sync(
                    "/update_weights_from_ipc", {"zmq_handles": handles} | tensor_specs(bucket) | fields
                )

        return self._push_in_place(named_tensors, deliver, options)

    def broadcast(self, named_tensors: "TrainerTensors", group_name: str, options: WeightUpdateKeywords) -> Any:
        def deliver(bucket: "TensorBucket", fields: JsonDict) -> Any:
            if group_name not in self._groups:
                raise ControlError(f"this engine leads no group {group_name!r}; call `lead_weights_update_group`")
            return self._groups[group_name].deliver(bucket, fields)

        return self._push_in_place(named_tensors, deliver, options)

    def lead_group(self, group_name: str, backend: str, master_address: str) -> Any:
        from kvrelay.client.tensors import EngineLedGroup

        self.leave_group(group_name)
        self._groups[group_name] = EngineLedGroup(
            self._connection, group_name, backend, master_address, len(self._node_ranks())
        )
        return self._groups[group_name].joined

    def leave_group(self, group_name: str) -> None:
        if group := self._groups.pop(group_name, None):
            group.close()

    def close(self) -> None:
        for name in [*self._groups]:
            self.leave_group(name)

    def request_fields(self, options: WeightUpdateKeywords) -> JsonDict:
        for name in sorted(options.keys() - WeightUpdateKeywords.__optional_keys__):
            raise ControlError(f"an update has no option `{name}`")
        return {"timeout": None, **options, "update_id": self.update_id}

    def _push_in_place(
        self, named_tensors: "TrainerTensors", deliver: "BucketSender", options: WeightUpdateKeywords
    ) -> Any:
        """Only tensors that have to be gathered take memory, and so need buckets."""
        from kvrelay.client.tensors import is_sharded, validate_tensors

        tensors = validate_tensors(named_tensors)
        return self._push(tensors, 4 * BUCKET_BYTES if is_sharded(tensors) else math.inf, deliver, options)

    def _push(
        self, tensors: "TensorBucket", bucket_bytes: float, deliver: "BucketSender", options: WeightUpdateKeywords
    ) -> Any:
        from kvrelay.client.tensors import push_weights

        return push_weights(self._connection, tensors, bucket_bytes, deliver, self.request_fields(options))

    def _node_ranks(self) -> list[str]:
        nodes = self._connection.control_sync("/cluster")["nodes"]
        ours = (node for node in nodes if node["state"] != "other_model")
        return [f"{node['id']}/{rank}" for node in ours for rank in range(len(node["pids"]))]


class LoraSender:
    """Loads and unloads LoRA adapters, and owns the folders of those that were given as tensors."""

    def __init__(self, connection: RouterConnection) -> None:
        self._connection = connection
        self._folders: dict[str, Path] = {}  # kept while the adapter is loaded, as a node that restarts reads it again

    async def load(self, name: str, path: str | PathLike[str], pinned: bool) -> Any:
        fields = {"lora_name": name, "lora_path": path, "pinned": pinned}
        return await self._connection.control("/load_lora_adapter", fields)

    async def unload(self, name: str) -> Any:
        reply = await self._connection.control("/unload_lora_adapter", {"lora_name": name})
        if folder := self._folders.pop(name, None):
            shutil.rmtree(folder, ignore_errors=True)
        return reply

    def load_tensors(self, lora_name: str, tensors: "TrainerTensors", config_dict: JsonDict, pinned: bool) -> Any:
        from kvrelay.checkpoint.lora import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
        from kvrelay.client.tensors import serialize_bucket, validate_tensors

        flags, host = self._connection.flags, urlsplit(self._connection.url).hostname or ""
        if flags is None and not is_loopback(host):
            raise ControlError("`load_lora_adapter_from_tensors` needs a cluster on this host; use `load_lora_adapter`")
        files = {
            ADAPTER_CONFIG_FILE: encode_json({"peft_type": "LORA"} | config_dict),
            ADAPTER_WEIGHTS_FILE: serialize_bucket(validate_tensors(tensors)),
        }
        root = (flags or {}).get("lora_root")
        folder = Path(tempfile.mkdtemp(prefix="kvrelay-lora-", dir=root and Path(root).expanduser().resolve()))
        if flags is not None:  # a cluster that was only joined outlives this engine, and keeps its adapters
            self._connection.loop.exit_stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            for name, content in files.items():
                (folder / name).write_bytes(content)
            reply = self._connection.loop.run(self.load(lora_name, folder, pinned))
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._folders[lora_name] = folder
        return reply
