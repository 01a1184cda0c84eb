"""What a rank computes with, which must be the same on all ranks of its node."""

from pathlib import Path

import msgspec

from kvrelay.checkpoint.files import digest, tokenizer_digest
from kvrelay.checkpoint.saved import Saved
from kvrelay.engine.sizing import Sizes
from kvrelay.node.ranks.group import Group
from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.wishes import Weights

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # identifies the host, also from within a container


def fingerprint_of(saved: Saved, draft: Saved | None, sizes: Sizes, reach: str) -> Fingerprint:
    """The fingerprint that paired nodes must share. It includes a draft model's weights, as those never change."""
    models = saved.config.computation(), draft and (draft.config.computation(), draft.digest())
    model = digest([], msgspec.json.encode(models))
    return Fingerprint(model, tokenizer_digest(saved.folder), str(sizes.precision), sizes.page_size, reach)


def digest_once(saved: Saved, group: Group) -> str:
    """The checkpoint's digest. All ranks call it, and of those that see the same files, only the first reads them."""
    rank, stamps = group.shard.rank, group.together(saved.stamps)
    views = group.gather(msgspec.json.encode([_BOOT_ID.read_text(), stamps]))
    reader = views.index(views[rank])
    own = group.together(saved.digest if reader == rank else str)
    return group.gather(own.encode())[reader].decode()


def first_weights(saved: Saved, path: str, sizes: Sizes, group: Group) -> Weights:
    """The version of the weights at start-up. Random weights differ by the type of device, so it goes into theirs."""
    weights = digest_once(saved, group)
    return Weights(weights, path=path) if saved.files else Weights(digest([], sizes.device.type.encode()))


def check_all_ranks_are_alike(group: Group, fingerprint: Fingerprint, weights: Weights, limits: str) -> None:
    for rank, theirs in enumerate(group.exchange("fingerprint", fingerprint)):
        if differences := fingerprint.differences(theirs):
            raise StartupError(f"ranks {group.shard.rank} and {rank} differ: {differences}")
    if len(set(group.exchange("weights", weights.digest))) > 1:
        raise StartupError("the ranks have different weights")
    if len(all_limits := set(group.exchange("limits", limits))) > 1:
        raise StartupError(f"the ranks were given different limits: {' and '.join(sorted(all_limits))}")
