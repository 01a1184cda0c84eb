"""The engine's methods that change and read the weights. Only those that take tensors import torch."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from kvrelay.client.connection import ControlError, JsonDict, RouterConnection, begin_update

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
    def __init__(self, connection: RouterConnection) -> None:
        self._connection, self._background = connection, connection.loop
        self._update_id: str | None = None
        self._groups: dict[str, EngineLedGroup] = {}

    def begin_weight_update(self, **options: Unpack[WeightUpdateKeywords]) -> Any:
        """This engine's updates until `end_weight_update` make one version. Meanwhile new requests wait."""
        if self._update_id:
            raise ControlError("an update is already open; call `end_weight_update` first")
        reply = self._background.run(begin_update(self._connection, self._fields(options)))
        self._update_id = reply["update_id"]
        return reply

    def end_weight_update(self, abandon: bool = False) -> Any:
        """Also needed after a failure, so that later calls are not taken for more of that update."""
        update_id, self._update_id = self._update_id, None
        if not update_id:
            raise ControlError("no update is open; call `begin_weight_update` first")
        return self._post("/end_weight_update", {"update_id": update_id, "abandon": abandon})

    def update_weights_from_disk(
        self,
        model_path: str | PathLike[str],
        load_format: str | None = None,
        *,
        rolling: bool = False,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        if self._update_id:
            raise ControlError("an update from disk cannot be part of the open one; call `end_weight_update` first")
        fields = {"model_path": model_path, "load_format": load_format, "rolling": rolling}
        return self._post("/update_weights_from_disk", fields | self._fields(options))

    def update_weights_from_node(
        self, source: str | None = None, abort_all_requests: bool = False, timeout: float | None = None
    ) -> Any:
        """Copies the current version to the nodes that lack it."""
        fields = {"source": source, "abort_all_requests": abort_all_requests, "timeout": timeout}
        return self._post("/update_weights_from_node", fields)

    def update_weights_from_tensor(
        self,
        named_tensors: "TrainerTensors",
        load_format: str | None = None,
        *,
        bucket_bytes: int = BUCKET_BYTES,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        """From `named_parameters()` or a state dict, as one version. With DTensors, every rank calls this."""
        from kvrelay.client.tensors import serialize_bucket, validate_tensors

        def deliver(bucket: "TensorBucket", fields: JsonDict) -> Any:
            return self._post(
                "/update_weights_from_tensor", fields | {"load_format": load_format}, serialize_bucket(bucket)
            )

        return self._push(validate_tensors(named_tensors), bucket_bytes, deliver, options)

    def update_weights_from_ipc(
        self,
        named_tensors: "TrainerTensors | Mapping[str, str] | None" = None,
        *,
        zmq_handles: Mapping[str, str] | None = None,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        """Nodes on this host copy the tensors out of shared memory; or they take what another sender offers."""
        if (named_tensors is None) == (zmq_handles is None):
            raise ControlError("exactly one of `named_tensors` and `zmq_handles` is needed")
        given: Any = zmq_handles if named_tensors is None else named_tensors
        if zmq_handles is not None or (isinstance(given, Mapping) and isinstance(next(iter(given.values()), 0), str)):
            return self._post("/update_weights_from_ipc", {"zmq_handles": dict(given)} | self._fields(options))
        from kvrelay.client.tensors import check_finite, tensor_specs
        from kvrelay.weight_sync.ipc import serve_ipc_buffer

        def deliver(bucket: "TensorBucket", fields: JsonDict) -> Any:
            check_finite(bucket)
            with serve_ipc_buffer(bucket, self._ranks(), seconds=self._connection.control_seconds(fields)) as handles:
                return self._post("/update_weights_from_ipc", {"zmq_handles": handles} | tensor_specs(bucket) | fields)

        return self._push_in_place(given, deliver, options)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> Any:
        """Every rank of every node joins the caller's group. It returns once all have met."""
        place = {"master_address": master_address, "master_port": master_port, "rank_offset": rank_offset}
        group = {"world_size": world_size, "group_name": group_name, "backend": backend}
        return self._post("/init_weights_update_group", place | group)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        load_format: str | None = None,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        """It returns once the group's rank 0 has broadcast those tensors, in that order."""
        outline = {"names": [*names], "dtypes": [*map(str, dtypes)], "shapes": [*map(list, shapes)]}
        fields = outline | {"group_name": group_name, "load_format": load_format}
        return self._post("/update_weights_from_distributed", fields | self._fields(options))

    def lead_weights_update_group(
        self, group_name: str = DEFAULT_GROUP, backend: str = "nccl", master_address: str = "127.0.0.1"
    ) -> Any:
        """Makes a group for `broadcast_weights`. Its rank 0 is this process, which nodes reach at `master_address`."""
        from kvrelay.client.tensors import EngineLedGroup

        self._leave(group_name)
        self._groups[group_name] = EngineLedGroup(
            self._connection, group_name, backend, master_address, len(self._ranks())
        )
        return self._groups[group_name].joined

    def broadcast_weights(
        self, named_tensors: "TrainerTensors", group_name: str = DEFAULT_GROUP, **options: Unpack[WeightUpdateKeywords]
    ) -> Any:
        """As `update_weights_from_tensor`, but over a group that this engine leads."""

        def deliver(bucket: "TensorBucket", fields: JsonDict) -> Any:
            if group_name not in self._groups:
                raise ControlError(f"this engine leads no group {group_name!r}; call `lead_weights_update_group`")
            return self._groups[group_name].deliver(bucket, fields)

        return self._push_in_place(named_tensors, deliver, options)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> Any:
        try:
            return self._post("/destroy_weights_update_group", {"group_name": group_name})
        finally:
            self._leave(group_name)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> Any:
        return self._post("/get_weights_by_name", {"name": name, "truncate_size": truncate_size})

    def get_weight_version(self) -> str:
        return str(self._background.run(self._connection.call("/model_info"))["weight_version"])

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Any:
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return self._post("/update_weight_version", fields)

    def _push_in_place(
        self, named_tensors: "TrainerTensors", deliver: "BucketSender", options: WeightUpdateKeywords
    ) -> Any:
        """Only tensors that have to be gathered take memory, and so need buckets."""
        from kvrelay.client.tensors import is_sharded, validate_tensors

        tensors = validate_tensors(named_tensors)
        return self._push(tensors, 4 * BUCKET_BYTES if is_sharded(tensors) else math.inf, deliver, options)

    def _push(
        self, tensors: "TensorBucket", most_bytes: float, deliver: "BucketSender", options: WeightUpdateKeywords
    ) -> Any:
        from kvrelay.client.tensors import push_weights

        return push_weights(self._connection, tensors, most_bytes, deliver, self._fields(options))

    def _fields(self, options: WeightUpdateKeywords) -> JsonDict:
        for name in sorted(options.keys() - WeightUpdateKeywords.__optional_keys__):
            raise ControlError(f"an update has no option `{name}`")
        return {"timeout": None, **options, "update_id": self._update_id}

    def _ranks(self) -> list[str]:
        nodes = self._post("/cluster", None)["nodes"]
        ours = (node for node in nodes if node["state"] != "other_model")
        return [f"{node['id']}/{rank}" for node in ours for rank in range(len(node["pids"]))]

    def _leave(self, group_name: str) -> None:
        if group := self._groups.pop(group_name, None):
            group.close()

    def _post(self, path: str, fields: JsonDict | None, data: bytes | None = None) -> Any:
        return self._background.run(self._connection.control(path, fields, data))
