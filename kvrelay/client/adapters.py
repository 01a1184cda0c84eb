"""The engine's methods that load and unload adapters."""

import shutil
import tempfile
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from kvrelay.client.connection import Connection, ControlError, Json, encode
from kvrelay.protocol.addresses import is_loopback

if TYPE_CHECKING:
    from kvrelay.client.tensors import NamedTensors


class Adapters:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._background = connection, connection.background
        self._folders: dict[str, Path] = {}  # of those that came as tensors: a node that restarts reads them again

    def load_lora_adapter(self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False) -> Any:
        return self._background.run(self._load(lora_name, lora_path, pinned))

    async def async_load_lora_adapter(
        self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False
    ) -> Any:
        return await self._background.awaited(self._load(lora_name, lora_path, pinned))

    def unload_lora_adapter(self, lora_name: str) -> Any:
        return self._background.run(self._unload(lora_name))

    async def async_unload_lora_adapter(self, lora_name: str) -> Any:
        return await self._background.awaited(self._unload(lora_name))

    def load_lora_adapter_from_tensors(
        self, lora_name: str, tensors: "NamedTensors", config_dict: Json, pinned: bool = False
    ) -> Any:
        """From PEFT's state dict and config, through a temporary folder that lasts as long as the adapter."""
        from kvrelay.checkpoint.lora.config import CONFIG_FILE
        from kvrelay.checkpoint.lora.file import WEIGHTS_FILE
        from kvrelay.client.tensors import checked, serialized

        flags, host = self._connection.flags, urlsplit(self._connection.url).hostname or ""
        if flags is None and not is_loopback(host):
            raise ControlError("`load_lora_adapter_from_tensors` needs a cluster on this host; use `load_lora_adapter`")
        files = {CONFIG_FILE: encode({"peft_type": "LORA"} | config_dict), WEIGHTS_FILE: serialized(checked(tensors))}
        root = (flags or {}).get("lora_root")
        folder = Path(tempfile.mkdtemp(prefix="kvrelay-lora-", dir=root and Path(root).expanduser().resolve()))
        if flags is not None:  # one that was joined keeps its adapters
            self._background.exits.callback(shutil.rmtree, folder, ignore_errors=True)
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
