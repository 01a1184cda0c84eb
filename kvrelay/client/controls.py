"""The engine's methods that act on every node. Each gives the router's reply, or raises `ControlError`."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from kvrelay.client.batches import known
from kvrelay.client.connection import Connection, ControlError, Json

Location = str | PathLike[str]

PROFILE_FIELDS = {
    *("output_dir", "start_step", "num_steps", "activities", "with_stack", "record_shapes"),
    *("profile_by_stage", "merge_profiles", "timeout"),
}


class Controls:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._background = connection, connection.background

    def get_cluster(self) -> Any:
        """Each node's state and counters."""
        return self._background.run(self._connection.control("/cluster"))

    def flush_cache(self) -> Any:
        return self._control("flush_cache")

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """`rid` is a result's `meta_info.id`."""
        connection, body = self._connection, {"rid": rid, "abort_all": abort_all}
        self._background.run((connection.control if abort_all else connection.ask)("/abort_request", body))

    def pause_generation(self, mode: str = "abort", timeout: float | None = None) -> Any:
        return self._control("pause_generation", mode=mode, timeout=timeout)

    def continue_generation(self) -> Any:
        return self._control("continue_generation")

    def release_memory_occupation(self, tags: Sequence[str] | None = None, timeout: float | None = None) -> Any:
        return self._control("release_memory_occupation", tags=tags, timeout=timeout)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None, timeout: float | None = None) -> Any:
        return self._control("resume_memory_occupation", tags=tags, timeout=timeout)

    def checkpoint_prepare(self, mode: str = "abort") -> Json:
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

    def checkpoint_restore(self) -> Json:
        self.resume_memory_occupation(["kv_cache"])
        self.continue_generation()
        return self.checkpoint_state()

    def checkpoint_state(self) -> Json:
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
        return self._control("start_profile", **known(options, PROFILE_FIELDS, "start_profile"))

    def stop_profile(self) -> Any:
        return self._control("stop_profile")

    def set_internal_state(self, server_args: Json) -> Any:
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

    def save_sharded_model(self, path: Location, **options: Any) -> Any:
        """`options` are `pattern`, `max_size`, and those of `collective_rpc`."""
        return self.collective_rpc("save_sharded_model", path=path, **_given(options))

    def save_remote_model(self, url: str, **options: Any) -> Any:
        """`options` are `draft_url`, and those of `collective_rpc`."""
        return self.collective_rpc("save_remote_model", url=url, **_given(options))

    def _control(self, route: str, /, **fields: Any) -> Any:
        return self._background.run(self._connection.control(f"/{route}", fields))


def _given(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}
