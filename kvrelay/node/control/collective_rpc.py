"""`/collective_rpc`: calls a built-in or plug-in method, by name, on every rank. A command never carries code."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Struct

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.draft_heads import DraftHeadConfig
from kvrelay.checkpoint.files import allowed_destination
from kvrelay.checkpoint.saved_model import Checkpoint
from kvrelay.engine.weights.loaded import LoadedWeights
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.commands import CallMethod, reads_all_replicas
from kvrelay.protocol.errors import CommandError

MAX_RESULT_BYTES = 2**20
_ENTRY_POINT_GROUP = "kvrelay.methods"


class RankContext(NamedTuple):
    """The first argument of a plug-in method."""

    number: int
    ranks: int
    device: torch.device
    weights: LoadedWeights


class _SaveOptions(Struct, forbid_unknown_fields=True, kw_only=True):
    pattern: str | None = None
    max_size: int | None = None


class _SaveToFolder(_SaveOptions):
    path: str
    draft_path: str | None = None


class _SaveToUrl(_SaveOptions):
    url: str
    draft_url: str | None = None


class CollectiveRpc:
    def __init__(
        self, context: RankContext, ranks: RankGroup, saved: Checkpoint, draft: Checkpoint | None, root: str | None
    ) -> None:
        self._context, self._ranks, self._saved, self._draft, self._root = context, ranks, saved, draft, root
        self._built_in: dict[str, Callable[[CallMethod], object]] = {
            "save_sharded_model": self._save_to_folder,
            "save_remote_model": self._save_to_url,
        }

    def call(self, call: CallMethod) -> bytes:
        """Returns a JSON list of every rank's result."""
        ranks = self._ranks.whole_node if reads_all_replicas(call) else self._ranks
        return b"[%s]" % b",".join(ranks.all_gather(ranks.run_on_all(lambda: self._result(call))))

    def _result(self, call: CallMethod) -> bytes:
        result = msgspec.json.encode(self._built_in.get(call.method, self._call_plug_in)(call))
        if len(result) > MAX_RESULT_BYTES:
            raise CommandError(f"the result has {len(result)} bytes; the limit is {MAX_RESULT_BYTES}")
        return result

    def _call_plug_in(self, call: CallMethod) -> Any:
        if call.method not in (found := entry_points(group=_ENTRY_POINT_GROUP)).names:
            raise CommandError(
                f"there is no method {call.method!r}; there are {', '.join([*self._built_in, *found.names])}"
            )
        return found[call.method].load()(self._context, **msgspec.json.decode(call.arguments))

    def _save_to_folder(self, call: CallMethod) -> list[str]:
        options = msgspec.json.decode(call.arguments, type=_SaveToFolder)
        return self._save(call, options, options.path, options.draft_path)

    def _save_to_url(self, call: CallMethod) -> list[str]:
        options = msgspec.json.decode(call.arguments, type=_SaveToUrl)
        return self._save(call, options, options.url, options.draft_url)

    def _save(self, call: CallMethod, options: _SaveOptions, target: str, draft_target: str | None) -> list[str]:
        """Saves this rank's shard, and returns the paths of the weight files."""
        loaded, shard = self._context.weights, Shard(self._ranks.whole_node.rank, self._ranks.whole_node.size)
        if call.weights is None:
            raise CommandError("its weights are of no one version")
        if draft_target and not self._draft:
            raise CommandError("it has no draft model")
        if draft_target and self._draft and isinstance(self._draft.config, DraftHeadConfig):
            raise CommandError("a draft head is not saved, as it never changes; load it from its own checkpoint")
        saves = [(loaded, self._saved, shard, target, call.weights)]
        if draft_target and self._draft and loaded.draft and not shard.rank:  # each rank has all of the draft
            saves.append((loaded.draft, self._draft, Shard(), draft_target, self._draft.digest()))
        folders = [allowed_destination(each[3], self._root, "--weights-root", call.is_local) for each in saves]
        return [
            f"{folder}/{file}"
            for (weights, saved, part, _, digest), folder in zip(saves, folders, strict=True)
            for file in save_sharded(weights, saved, part, folder, digest, options.pattern, options.max_size)
        ]
