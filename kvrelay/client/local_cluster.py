"""Runs `kvrelay up` as a child process, with an engine's keywords as its flags."""

import asyncio
import difflib
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from typing import Any

import msgspec

from kvrelay.launch.child import ChildProcess
from kvrelay.launch.cluster import seconds_to_stop
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import ClusterSettings, LogFormat, NodeSettings, RouterSettings, TimingSettings
from kvrelay.weight_sync import nccl_cumem

_SETTINGS = [
    field for kind in (ClusterSettings, NodeSettings, RouterSettings, TimingSettings) for field in fields(kind)
]
_BOUNDS = {field.name: field.metadata for field in _SETTINGS} | {"port": {"min": 0, "max": 65535}}
FLAGS: dict[str, Any] = {field.name: field.type for field in _SETTINGS}
FLAGS |= {"cluster_secret": str, "revision": str, "host": str, "port": int, "log_format": LogFormat}


def validate_flags(keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that are set. They are checked here, as the child reports only on standard error."""
    for name in sorted(keywords.keys() - FLAGS.keys() - {"model_path"}):
        hint = "".join(f"; did you mean `{each}`?" for each in difflib.get_close_matches(name, FLAGS, 1))
        raise StartupError(f"`{name}` is not a flag of `kvrelay up`{hint}")
    given = {name: value for name, value in keywords.items() if value is not None}
    if "model_path" in given:
        if "model" in given:
            raise StartupError("`model` and `model_path` are the same flag; give one")
        given["model"] = given.pop("model_path")
    return {name: _validate_value(name, value) for name, value in given.items()}


def _validate_value(name: str, given: Any) -> Any:
    try:
        value = msgspec.convert(os.fspath(given) if isinstance(given, os.PathLike) else given, FLAGS[name])
    except msgspec.ValidationError as error:
        raise StartupError(f"`{name}`: {error}") from None
    bounds = _BOUNDS.get(name, {})
    if "min" in bounds and value < bounds["min"]:
        raise StartupError(f"`{name}` must be at least {bounds['min']}, not {value}")
    if "max" in bounds and value > bounds["max"]:
        raise StartupError(f"`{name}` can be at most {bounds['max']}, not {value}")
    return value


@asynccontextmanager
async def run_local_cluster(flags: dict[str, Any], seconds: float) -> AsyncIterator[str]:
    """Yields the router's URL. If `kvrelay up` has to be killed, the kernel kills its children."""
    nccl_cumem.set_default()  # here, before the nodes inherit it, as this process may be their trainer
    up = ChildProcess("the cluster", "up", {"host": "127.0.0.1", "port": 0} | flags)
    try:
        url = await _wait_until_ready(up, seconds)
        try:
            yield url
        finally:
            up.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                up.process.wait(seconds_to_stop(flags.get("drain_seconds", TimingSettings.drain_seconds)))
    finally:
        up.kill()


async def _wait_until_ready(up: ChildProcess, seconds: float) -> str:
    deadline = asyncio.get_running_loop().time() + seconds
    while not (url := up.url()):
        if up.process.poll() is not None:
            raise StartupError(up.exit_reason())
        if asyncio.get_running_loop().time() > deadline:
            raise StartupError(f"the cluster was not ready within the `timeout` of {seconds:g} s")
        await asyncio.sleep(0.05)
    return url
