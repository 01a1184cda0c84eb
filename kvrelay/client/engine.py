"""The engine's methods that generate, embed and score."""

# MERGED: The engine's methods that act on every node. Each gives the router's reply, or raises `ControlError`.
# MERGED: The engine's methods that load and unload adapters.
# MERGED: `Engine`: how it starts or joins a cluster, and shuts down. Its other methods are in its base classes.

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from kvrelay.client.batching import (
    ENCODE_FIELDS,
    GENERATE_FIELDS,
    PromptBatch,
    async_stream_events,
    check_options,
    progress_bar,
    send_batch,
    split_batch,
    stream_events,
)
from kvrelay.client.connection import GRACE_SECONDS, ControlError, JsonDict, RouterConnection, encode_json
from kvrelay.client.local_cluster import validate_flags
from kvrelay.client.scoring import ScoreQuery, ScoreResult
from kvrelay.client.weights import WeightSender
from kvrelay.net.keys import bearer_token
from kvrelay.protocol.addresses import is_loopback
from kvrelay.protocol.errors import RequestError, StartupError

if TYPE_CHECKING:
    from kvrelay.client.tensors import TrainerTensors

PROFILE_FIELDS = {
    *("output_dir", "start_step", "num_steps", "activities", "with_stack", "record_shapes"),
    *("profile_by_stage", "merge_profiles", "timeout"),
}


TIMEOUT = 3600.0


PromptArgument = str | Sequence[str] | None
SamplingArgument = JsonDict | Sequence[JsonDict] | None


class Inference:
    def __init__(self, connection: RouterConnection) -> None:
        self._connection, self._background = connection, connection.loop

    def generate(
        self,
        prompt: PromptArgument = None,
        sampling_params: SamplingArgument = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """What `/generate` answers, for a batch of any size; `options` are its other fields.

        With `stream`, an iterator over its events. That sends nothing until it is read, and aborts once it is dropped.
        """
        batch = _to_generate(prompt, sampling_params, input_ids, options)
        return stream_events(self._connection, batch) if stream else self._answers("/generate", batch)

    async def async_generate(
        self,
        prompt: PromptArgument = None,
        sampling_params: SamplingArgument = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """As `generate`. Cancelling it aborts."""
        batch = _to_generate(prompt, sampling_params, input_ids, options)
        return async_stream_events(self._connection, batch) if stream else await self._async_answers("/generate", batch)

    def encode(self, prompt: PromptArgument = None, **options: Any) -> Any:
        """What `/encode` answers; `options` are its other fields."""
        return self._answers("/encode", split_batch({"text": prompt} | check_options(options, ENCODE_FIELDS, "encode")))

    async def async_encode(self, prompt: PromptArgument = None, **options: Any) -> Any:
        return await self._async_answers(
            "/encode", split_batch({"text": prompt} | check_options(options, ENCODE_FIELDS, "encode"))
        )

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
        return scoring.result(self._answers(*scoring.requests(self.get_model_info()["is_generation"])))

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
        model = await self._background.run_async(self._connection.call("/model_info"))
        return scoring.result(await self._async_answers(*scoring.requests(model["is_generation"])))

    def rerank(self, prompt: Sequence[Sequence[str]]) -> list[JsonDict]:
        """A classifier's logits for each pair of a query and a document, as `encode` gives them."""
        if not all(len(pair) == 2 and not isinstance(pair, str) for pair in prompt):
            raise RequestError("`rerank` takes a list of pairs, each of a query and a document")
        if (model := self.get_model_info())["is_generation"]:
            raise RequestError(
                f"`rerank` needs a classification head, which {model['model_path']!r} lacks; try `score`"
            )

        async def send(index: int) -> Any:
            query, document = (await self._connection.infer("/tokenize", {"prompt": prompt[index]}))["tokens"]
            return await self._connection.infer("/classify", {"input_ids": query + document})

        with progress_bar(len(prompt)) as advance:
            return self._background.run(send_batch(len(prompt), send, self._connection.timeout, advance))

    def open_session(
        self,
        capacity_of_str_len: int | None = None,
        session_id: str | None = None,
        streaming: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Its id, for `session_params`."""
        body = {"capacity_of_str_len": capacity_of_str_len, "session_id": session_id, "streaming": streaming}
        return str(self._background.run(self._connection.call("/open_session", body | {"timeout": timeout})))

    def close_session(self, session_id: str) -> None:
        self._background.run(self._connection.call("/close_session", {"session_id": session_id}))

    def get_model_info(self) -> JsonDict:
        return dict(self._background.run(self._connection.call("/model_info")))

    def get_server_info(self) -> JsonDict:
        return dict(self._background.run(self._connection.call("/server_info")))

    def _answers(self, path: str, batch: PromptBatch) -> Any:
        with progress_bar(len(batch.bodies)) as advance:
            return batch.join_replies(self._background.run(self._fed(path, batch, advance)))

    async def _async_answers(self, path: str, batch: PromptBatch) -> Any:
        with progress_bar(len(batch.bodies)) as advance:
            return batch.join_replies(await self._background.run_async(self._fed(path, batch, advance)))

    async def _fed(self, path: str, batch: PromptBatch, advance: Callable[[], None]) -> list[Any]:
        connection, bodies = self._connection, batch.bodies
        return await send_batch(len(bodies), lambda at: connection.infer(path, bodies[at]), connection.timeout, advance)


def _to_generate(
    prompt: PromptArgument, sampling_params: SamplingArgument, input_ids: Any, options: JsonDict
) -> PromptBatch:
    named = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids}
    return split_batch(check_options(options, GENERATE_FIELDS, "generate") | named)


_Path = str | PathLike[str]


class Controls:
    def __init__(self, connection: RouterConnection) -> None:
        self._connection, self._background = connection, connection.loop

    def get_cluster(self) -> Any:
        """Each node's state and counters."""
        return self._background.run(self._connection.control("/cluster"))

    def flush_cache(self) -> Any:
        return self._control("flush_cache")

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """`rid` is a result's `meta_info.id`."""
        connection, body = self._connection, {"rid": rid, "abort_all": abort_all}
        self._background.run((connection.control if abort_all else connection.call)("/abort_request", body))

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

    def save_sharded_model(self, path: _Path, **options: Any) -> Any:
        """`options` are `pattern`, `max_size`, and those of `collective_rpc`."""
        return self.collective_rpc("save_sharded_model", path=path, **_without_none(options))

    def save_remote_model(self, url: str, **options: Any) -> Any:
        """`options` are `draft_url`, and those of `collective_rpc`."""
        return self.collective_rpc("save_remote_model", url=url, **_without_none(options))

    def _control(self, route: str, /, **fields: Any) -> Any:
        return self._background.run(self._connection.control(f"/{route}", fields))


def _without_none(values: JsonDict) -> JsonDict:
    return {name: value for name, value in values.items() if value is not None}


class Adapters:
    def __init__(self, connection: RouterConnection) -> None:
        self._connection, self._background = connection, connection.loop
        self._folders: dict[str, Path] = {}  # of those that came as tensors: a node that restarts reads them again

    def load_lora_adapter(self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False) -> Any:
        return self._background.run(self._load(lora_name, lora_path, pinned))

    async def async_load_lora_adapter(
        self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False
    ) -> Any:
        return await self._background.run_async(self._load(lora_name, lora_path, pinned))

    def unload_lora_adapter(self, lora_name: str) -> Any:
        return self._background.run(self._unload(lora_name))

    async def async_unload_lora_adapter(self, lora_name: str) -> Any:
        return await self._background.run_async(self._unload(lora_name))

    def load_lora_adapter_from_tensors(
        self, lora_name: str, tensors: "TrainerTensors", config_dict: JsonDict, pinned: bool = False
    ) -> Any:
        """From PEFT's state dict and config, through a temporary folder that lasts as long as the adapter."""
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
        if flags is not None:  # one that was joined keeps its adapters
            self._background.exit_stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            for name, content in files.items():
                (folder / name).write_bytes(content)
            reply = self.load_lora_adapter(lora_name, folder, pinned)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._folders[lora_name] = folder
        return reply

    async def _load(self, name: str, path: str | PathLike[str], pinned: bool) -> Any:
        fields = {"lora_name": name, "lora_path": path, "pinned": pinned}
        return await self._connection.control("/load_lora_adapter", fields)

    async def _unload(self, name: str) -> Any:
        reply = await self._connection.control("/unload_lora_adapter", {"lora_name": name})
        if folder := self._folders.pop(name, None):
            shutil.rmtree(folder, ignore_errors=True)
        return reply


class Engine(Inference, WeightSender, Adapters, Controls):
    """Starts a cluster on this host, with any flags of `kvrelay up` as keywords; or joins the one at `url`.

    `timeout` is the most seconds to wait for the start, for an answer, and for room in a cluster that is full.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float = TIMEOUT,
        **flags: Any,
    ) -> None:
        flags = validate_flags(flags)
        if url is not None and flags:
            raise StartupError(f"`{min(flags)}` does not apply with `url`, as that cluster is already running")
        connection = self._connect(api_key, admin_key, timeout)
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
        if not trainers.is_rank_zero:  # without a word to the router, which may be out of its reach
            engine._open(engine._connect(keywords.get("api_key"), keywords.get("admin_key"), timeout).open_session(url))
        return engine

    @property
    def url(self) -> str:
        """The router's."""
        return self._connection.url

    def shutdown(self) -> None:
        """Aborts this engine's requests, and stops a cluster that it started. It may be called again."""
        for name in [*self._groups]:
            self._leave(name)
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _connect(self, api_key: str | None, admin_key: str | None, timeout: float) -> RouterConnection:
        if not 0 < timeout < math.inf:
            raise StartupError(f"`timeout` must be a number of seconds above 0, not {timeout}")
        api_key = bearer_token(api_key or os.environ.get("KVRELAY_API_KEY"), "`api_key`")
        admin_key = bearer_token(admin_key or os.environ.get("KVRELAY_ADMIN_KEY"), "`admin_key`")
        connection = RouterConnection(api_key, admin_key, timeout)
        for part in (Inference, WeightSender, Adapters, Controls):
            part.__init__(self, connection)
        return connection

    def _open(self, opening: Coroutine[Any, Any, None]) -> None:
        try:
            self._background.run(opening)
        except BaseException:
            self.shutdown()
            raise
