"""The methods that an operator can call on every rank: ours, and installed plug-ins'. No code comes in a command."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Struct

from kvrelay.checkpoint.places import destination
from kvrelay.checkpoint.saved import Saved
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.resident import Resident
from kvrelay.engine.saving import save_sharded
from kvrelay.node.ranks.group import Group
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.tuning import Call

MAX_RESULT_BYTES = 2**20
_PLUG_INS = "kvrelay.methods"


class RankContext(NamedTuple):
    """A plug-in's first argument."""

    number: int
    ranks: int
    device: torch.device
    weights: Resident


class _Save(Struct, forbid_unknown_fields=True, kw_only=True):
    pattern: str | None = None
    max_size: int | None = None


class _ToFolder(_Save):
    path: str
    draft_path: str | None = None


class _ToUrl(_Save):
    url: str
    draft_url: str | None = None


class Methods:
    def __init__(self, context: RankContext, ranks: Group, saved: Saved, draft: Saved | None, root: str | None) -> None:
        self._context, self._ranks, self._saved, self._draft, self._root = context, ranks, saved, draft, root
        self._own: dict[str, Callable[[Call], object]] = {
            "save_sharded_model": self._save_to_folder,
            "save_remote_model": self._save_to_url,
        }

    def call(self, call: Call) -> bytes:
        return b"[%s]" % b",".join(self._ranks.gather(self._ranks.together(lambda: self._result(call))))

    def _result(self, call: Call) -> bytes:
        result = msgspec.json.encode(self._own.get(call.method, self._plug_in)(call))
        if len(result) > MAX_RESULT_BYTES:
            raise StartupError(f"the result has {len(result)} bytes; the limit is {MAX_RESULT_BYTES}")
        return result

    def _plug_in(self, call: Call) -> Any:
        if call.method not in (found := entry_points(group=_PLUG_INS)).names:
            raise StartupError(f"there is no method {call.method!r}; there are {', '.join([*self._own, *found.names])}")
        return found[call.method].load()(self._context, **msgspec.json.decode(call.arguments))

    def _save_to_folder(self, call: Call) -> list[str]:
        options = msgspec.json.decode(call.arguments, type=_ToFolder)
        return self._save(call, options, options.path, options.draft_path)

    def _save_to_url(self, call: Call) -> list[str]:
        options = msgspec.json.decode(call.arguments, type=_ToUrl)
        return self._save(call, options, options.url, options.draft_url)

    def _save(self, call: Call, options: _Save, place: str, draft_place: str | None) -> list[str]:
        """Returns the files of weights."""
        resident, shard = self._context.weights, self._ranks.shard
        if call.weights is None:
            raise StartupError("its weights are of no one version")
        if draft_place and not self._draft:
            raise StartupError("it has no draft model")
        saves = [(resident, self._saved, shard, place, call.weights)]
        if draft_place and self._draft and resident.draft and not shard.rank:  # each rank has all of the draft
            saves.append((resident.draft, self._draft, Shard(), draft_place, self._draft.digest()))
        places = [destination(each[3], self._root, "--weights-root", call.is_local) for each in saves]
        return [
            f"{where}/{file}"
            for (weights, saved, part, _, digest), where in zip(saves, places, strict=True)
            for file in save_sharded(weights, saved, part, where, digest, options.pattern, options.max_size)
        ]
