"""`Engine`, the Python API. Its methods mirror the router's routes."""

import math
import os
from collections.abc import Coroutine, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack

from kvrelay.client.connection import GRACE_SECONDS, ControlError, JsonDict, RouterConnection
from kvrelay.client.inference import (
    ScoreQuery,
    ScoreResult,
    async_run_batch,
    async_stream_events,
    check_options,
    embedding_batch,
    generation_batch,
    rerank_pairs,
    run_batch,
    stream_events,
)
from kvrelay.client.local_cluster import validate_flags
from kvrelay.client.weights import BUCKET_BYTES, DEFAULT_GROUP, LoraSender, WeightSender, WeightUpdateKeywords
from kvrelay.net.auth import bearer_token
from kvrelay.net.tls import client_context
from kvrelay.protocol.errors import StartupError

if TYPE_CHECKING:
    from kvrelay.client.tensors import TrainerTensors

TIMEOUT = 3600.0
PROFILE_FIELDS = {
    *("output_dir", "start_step", "num_steps", "activities", "with_stack", "record_shapes"),
    *("profile_by_stage", "merge_profiles", "timeout"),
}

PromptArgument = str | Sequence[str] | None
SamplingArgument = JsonDict | Sequence[JsonDict] | None


class Engine:
    """Starts a cluster on this host, with any flags of `kvrelay up` as keywords; or joins the one at `url`.

    `timeout` is the most seconds to wait for the start, for an answer, and for room in a cluster that is full.
    `tls_ca` is a PEM file of the authorities that vouch for an https:// `url`.
    `model_name` picks one of the models at `url`, for inference and for admin commands.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = TIMEOUT,
        tls_ca: str | PathLike[str] | None = None,
        model_name: str | None = None,
        **flags: Any,
    ) -> None:
        flags = validate_flags(flags)
        if url is not None and flags:
            raise StartupError(f"`{min(flags)}` does not apply with `url`, as that cluster is already running")
        if url is None and model_name is not None:
            raise StartupError("`model_name` needs `url`; a cluster that the engine starts has `served_model_name`")
        connection = self._connect(api_key, admin_key, timeout, tls_ca)
        connection.model_name = model_name
        self._open(connection.start(flags) if url is None else connection.join(url))

    @classmethod
    def on_all_ranks(cls, **keywords: Any) -> Self:
        """Every rank of a torch.distributed trainer calls this. Rank 0 starts or joins, and the others get its URL."""
        from kvrelay.client.tensors import trainer_ranks

        engine, timeout = cls.__new__(cls), keywords.get("timeout", TIMEOUT)

        def start() -> str:
            cls.__init__(engine, **keywords)
            return engine.url

        with trainer_ranks(timeout + GRACE_SECONDS) as trainers:
            url = trainers.on_rank_zero(start)
        if not trainers.is_rank_zero:  # the router is not contacted, as this rank may not reach it
            keys = keywords.get("api_key"), keywords.get("admin_key")
            engine._open(engine._connect(*keys, timeout, keywords.get("tls_ca")).open_session(url))
            engine._connection.model_name = keywords.get("model_name")
        return engine

    @property
    def url(self) -> str:
        """The router's URL."""
        return self._connection.url

    def shutdown(self) -> None:
        """Aborts this engine's requests, and stops a cluster that it started. It may be called again."""
        self._weights.close()
        self._connection.loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    # Inference

    def generate(
        self,
        prompt: PromptArgument = None,
        sampling_params: SamplingArgument = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Returns what `/generate` answers, for a batch of any size. `options` are its other fields.

        With `stream`, returns an iterator of events. It sends nothing until it is read, and aborts if it is dropped.
        """
        batch = generation_batch(prompt, sampling_params, input_ids, options)
        if stream:
            return stream_events(self._connection, batch)
        return run_batch(self._connection, "/generate", batch)

    async def async_generate(
        self,
        prompt: PromptArgument = None,
        sampling_params: SamplingArgument = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Like `generate`. Cancelling the call aborts its requests."""
        batch = generation_batch(prompt, sampling_params, input_ids, options)
        if stream:
            return async_stream_events(self._connection, batch)
        return await async_run_batch(self._connection, "/generate", batch)

    def encode(self, prompt: PromptArgument = None, **options: Any) -> Any:
        """Returns the embeddings that `/encode` answers with. `options` are its other fields."""
        return run_batch(self._connection, "/encode", embedding_batch(prompt, options))

    async def async_encode(self, prompt: PromptArgument = None, **options: Any) -> Any:
        return await async_run_batch(self._connection, "/encode", embedding_batch(prompt, options))

    def score(
        self,
        query: Any,
        items: Any,
        label_token_ids: Any = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Any,
    ) -> ScoreResult:
        """For each item, the probability of each label token after the query and that item; or a classifier's logits.

        `options` are `temperature`, `return_token_logprobs` and `rid`.
        """
        scoring = ScoreQuery(query, items, label_token_ids, apply_softmax, item_first, **options)
        path, batch = scoring.requests(self.get_model_info()["is_generation"])
        return scoring.result(run_batch(self._connection, path, batch))

    async def async_score(
        self,
        query: Any,
        items: Any,
        label_token_ids: Any = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Any,
    ) -> ScoreResult:
        scoring = ScoreQuery(query, items, label_token_ids, apply_softmax, item_first, **options)
        model = await self._connection.loop.run_async(self._connection.call("/model_info"))
        path, batch = scoring.requests(model["is_generation"])
        return scoring.result(await async_run_batch(self._connection, path, batch))

    def rerank(self, prompt: Sequence[Sequence[str]]) -> list[JsonDict]:
        """A classifier's logits for each pair of a query and a document, as `encode` gives them."""
        return rerank_pairs(self._connection, prompt)

    def open_session(
        self,
        capacity_of_str_len: int | None = None,
        session_id: str | None = None,
        streaming: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Returns the session's id, for `session_params`."""
        body = {"capacity_of_str_len": capacity_of_str_len, "session_id": session_id, "streaming": streaming}
        return str(self._connection.call_sync("/open_session", body | {"timeout": timeout}))

    def close_session(self, session_id: str) -> None:
        self._connection.call_sync("/close_session", {"session_id": session_id})

    def get_model_info(self) -> JsonDict:
        return dict(self._connection.call_sync("/model_info"))

    def get_server_info(self) -> JsonDict:
        return dict(self._connection.call_sync("/server_info"))

    # Weight updates

    def begin_weight_update(self, **options: Unpack[WeightUpdateKeywords]) -> Any:
        """This engine's updates until `end_weight_update` make one version. Meanwhile new requests wait."""
        return self._weights.begin(options)

    def end_weight_update(self, abandon: bool = False) -> Any:
        """Commits or abandons the open update. Call it after a failure too, or later updates would join that one."""
        return self._weights.end(abandon)

    def update_weights_from_disk(
        self,
        model_path: str | PathLike[str],
        load_format: str | None = None,
        *,
        rolling: bool = False,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        if self._weights.update_id:
            raise ControlError("an update from disk cannot be part of the open one; call `end_weight_update` first")
        fields = {"model_path": model_path, "load_format": load_format, "rolling": rolling}
        return self._connection.control_sync(
            "/update_weights_from_disk", fields | self._weights.request_fields(options)
        )

    def update_weights_from_node(
        self, source: str | None = None, abort_all_requests: bool = False, timeout: float | None = None
    ) -> Any:
        """Copies the current version to the nodes that lack it."""
        fields = {"source": source, "abort_all_requests": abort_all_requests, "timeout": timeout}
        return self._connection.control_sync("/update_weights_from_node", fields)

    def update_weights_from_tensor(
        self,
        named_tensors: "TrainerTensors",
        load_format: str | None = None,
        *,
        bucket_bytes: int = BUCKET_BYTES,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        """Updates the weights from `named_parameters()` or a state dict. With DTensors, every rank calls this."""
        return self._weights.send_by_http(named_tensors, load_format, bucket_bytes, options)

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
            return self._connection.control_sync(
                "/update_weights_from_ipc", {"zmq_handles": dict(given)} | self._weights.request_fields(options)
            )
        return self._weights.send_by_ipc(given, options)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> Any:
        """Every rank of every node joins the caller's group. Returns once all have joined."""
        membership = {"master_address": master_address, "master_port": master_port, "rank_offset": rank_offset}
        group = {"world_size": world_size, "group_name": group_name, "backend": backend}
        return self._connection.control_sync("/init_weights_update_group", membership | group)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        load_format: str | None = None,
        **options: Unpack[WeightUpdateKeywords],
    ) -> Any:
        """Returns once the group's rank 0 has broadcast those tensors, in that order."""
        specs = {"names": [*names], "dtypes": [*map(str, dtypes)], "shapes": [*map(list, shapes)]}
        fields = specs | {"group_name": group_name, "load_format": load_format}
        return self._connection.control_sync(
            "/update_weights_from_distributed", fields | self._weights.request_fields(options)
        )

    def lead_weights_update_group(
        self, group_name: str = DEFAULT_GROUP, backend: str = "nccl", master_address: str = "127.0.0.1"
    ) -> Any:
        """Makes a group for `broadcast_weights`. Its rank 0 is this process, which nodes reach at `master_address`."""
        return self._weights.lead_group(group_name, backend, master_address)

    def broadcast_weights(
        self, named_tensors: "TrainerTensors", group_name: str = DEFAULT_GROUP, **options: Unpack[WeightUpdateKeywords]
    ) -> Any:
        """As `update_weights_from_tensor`, but over a group that this engine leads."""
        return self._weights.broadcast(named_tensors, group_name, options)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> Any:
        try:
            return self._connection.control_sync("/destroy_weights_update_group", {"group_name": group_name})
        finally:
            self._weights.leave_group(group_name)

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> Any:
        return self._connection.control_sync("/get_weights_by_name", {"name": name, "truncate_size": truncate_size})

    def get_weight_version(self) -> str:
        return str(self._connection.call_sync("/model_info")["weight_version"])

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Any:
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return self._connection.control_sync("/update_weight_version", fields)

    # LoRA adapters

    def load_lora_adapter(self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False) -> Any:
        return self._connection.loop.run(self._adapters.load(lora_name, lora_path, pinned))

    async def async_load_lora_adapter(
        self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False
    ) -> Any:
        return await self._connection.loop.run_async(self._adapters.load(lora_name, lora_path, pinned))

    def unload_lora_adapter(self, lora_name: str) -> Any:
        return self._connection.loop.run(self._adapters.unload(lora_name))

    async def async_unload_lora_adapter(self, lora_name: str) -> Any:
        return await self._connection.loop.run_async(self._adapters.unload(lora_name))

    def load_lora_adapter_from_tensors(
        self, lora_name: str, tensors: "TrainerTensors", config_dict: JsonDict, pinned: bool = False
    ) -> Any:
        """Loads a LoRA adapter from PEFT's state dict and config, through a folder that lasts as long as it does."""
        return self._adapters.load_tensors(lora_name, tensors, config_dict, pinned)

    # Admin commands. Each returns the router's reply, or raises `ControlError`.

    def get_cluster(self) -> Any:
        """Each node's state and counters."""
        return self._connection.control_sync("/cluster")

    def flush_cache(self) -> Any:
        return self._control("flush_cache")

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """`rid` is a result's `meta_info.id`."""
        connection, body = self._connection, {"rid": rid, "abort_all": abort_all}
        self._connection.loop.run((connection.control if abort_all else connection.call)("/abort_request", body))

    def pause_generation(self, mode: str = "abort", timeout: float | None = None) -> Any:
        return self._control("pause_generation", mode=mode, timeout=timeout)

    def continue_generation(self) -> Any:
        return self._control("continue_generation")

    def release_memory_occupation(self, tags: Sequence[str] | None = None, timeout: float | None = None) -> Any:
        return self._control("release_memory_occupation", tags=tags, timeout=timeout)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None, timeout: float | None = None) -> Any:
        return self._control("resume_memory_occupation", tags=tags, timeout=timeout)

    def checkpoint_prepare(self, mode: str = "abort") -> JsonDict:
        """Pauses and releases the KV cache, which leaves the nodes idle and small. The weights stay."""
        if mode not in ("abort", "retract"):
            raise ControlError(f"`mode` must be abort or retract, not {mode!r}")
        if (before := self.checkpoint_state())["state"] == "prepared":
            return before
        self.pause_generation(mode)
        try:
            self.release_memory_occupation(["kv_cache"])
        except ControlError:
            if all(node["state"] == "ready" for node in before["nodes"]):
                self.checkpoint_restore()
            raise
        return self.checkpoint_state()

    def checkpoint_restore(self) -> JsonDict:
        self.resume_memory_occupation(["kv_cache"])
        self.continue_generation()
        return self.checkpoint_state()

    def checkpoint_state(self) -> JsonDict:
        """`state` is running, prepared once no node has its KV cache, preparing while only some have, or failed."""
        shown = "id", "role", "state", "released", "failure"
        nodes = [{name: node[name] for name in shown} for node in self.get_cluster()["nodes"]]
        failure = next((f"{node['id']}: {node['failure']}" for node in nodes if node["failure"]), "")
        released = ["kv_cache" in node["released"] for node in nodes]
        state = (
            "failed" if failure else "running" if not any(released) else "prepared" if all(released) else "preparing"
        )
        return {"success": not failure, "message": failure, "state": state, "nodes": nodes}

    def start_profile(self, **options: Any) -> Any:
        """`options` are the fields of `/start_profile`."""
        return self._control("start_profile", **check_options(options, PROFILE_FIELDS, "start_profile"))

    def stop_profile(self) -> Any:
        return self._control("stop_profile")

    def set_internal_state(self, server_args: JsonDict) -> Any:
        return self._control("set_internal_state", server_args=server_args)

    def slow_down(self, forward_sleep_time: float | None) -> Any:
        return self._control("slow_down", forward_sleep_time=forward_sleep_time)

    def freeze_gc(self) -> Any:
        return self._control("freeze_gc")

    def start_expert_distribution_record(self) -> Any:
        return self._control("start_expert_distribution_record")

    def stop_expert_distribution_record(self) -> Any:
        return self._control("stop_expert_distribution_record")

    def dump_expert_distribution_record(self) -> Any:
        return self._control("dump_expert_distribution_record")

    def collective_rpc(
        self, method: str, *, node: str | None = None, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """Calls a registered method on every rank, or on one node's. The reply's `nodes` have their `results`."""
        return self._control("collective_rpc", method=method, kwargs=kwargs, node=node, timeout=timeout)

    def save_sharded_model(self, path: str | PathLike[str], **options: Any) -> Any:
        """`options` are `pattern`, `max_size`, and those of `collective_rpc`."""
        return self.collective_rpc("save_sharded_model", path=path, **_without_none(options))

    def save_remote_model(self, url: str, **options: Any) -> Any:
        """`options` are `draft_url`, and those of `collective_rpc`."""
        return self.collective_rpc("save_remote_model", url=url, **_without_none(options))

    def _control(self, route: str, /, **fields: Any) -> Any:
        return self._connection.control_sync(f"/{route}", fields)

    def _connect(
        self, api_key: str | None, admin_key: str | None, timeout: float, tls_ca: str | PathLike[str] | None
    ) -> RouterConnection:
        if not 0 < timeout < math.inf:
            raise StartupError(f"`timeout` must be a number of seconds above 0, not {timeout}")
        api_key = bearer_token(api_key or os.environ.get("KVRELAY_API_KEY"), "`api_key`")
        admin_key = bearer_token(admin_key or os.environ.get("KVRELAY_ADMIN_KEY"), "`admin_key`")
        tls = client_context(os.fspath(tls_ca or os.environ.get("KVRELAY_TLS_CA", "")), "`tls_ca`")
        self._connection = RouterConnection(api_key, admin_key, timeout, tls)
        self._weights, self._adapters = WeightSender(self._connection), LoraSender(self._connection)
        return self._connection

    def _open(self, opening: Coroutine[Any, Any, None]) -> None:
        try:
            self._connection.loop.run(opening)
        except BaseException:
            self.shutdown()
            raise


def _without_none(values: JsonDict) -> JsonDict:
    return {name: value for name, value in values.items() if value is not None}
