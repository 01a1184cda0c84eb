"""What the operator wants of every node, and how far a node has come with it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_ADAPTERS = 256
ADAPTER_NAME = r"^[A-Za-z0-9][A-Za-z0-9_./-]{0,127}\Z"

AdapterName = Annotated[str, Meta(pattern=ADAPTER_NAME)]
AdapterPath = Annotated[str, Meta(min_length=1, max_length=512)]
Digest = Annotated[str, Meta(max_length=64)]
VersionName = Annotated[str, Meta(min_length=1, max_length=128)]
WeightsPath = Annotated[str, Meta(min_length=1, max_length=1024)]
PauseMode = Literal["abort", "retract", "in_place"]
Tag = Literal["kv_cache", "weights", "cuda_graph"]


class Weights(Struct, frozen=True):
    """One version of a model's weights."""

    digest: Digest = ""  # of their files, or else random
    name: VersionName = "default"
    path: WeightsPath | None = None  # from which a node can load them by itself


class Adapter(Struct, frozen=True):
    path: AdapterPath  # a folder on the nodes, or a name on the hub
    digest: Digest  # of its content, which is all that a sequence knows of it
    pinned: bool = False


class Wishes(Struct, frozen=True):
    """One record for the whole cluster. Of two copies, the one with the higher version counts."""

    version: Annotated[int, Meta(ge=0, le=2**62)] = 0  # Unix microseconds, so that none repeats if the record is lost
    # They go before a node's own `--lora`, so None unloads one of those.
    adapters: Annotated[dict[AdapterName, Adapter | None], Meta(max_length=2 * MAX_ADAPTERS)] = {}
    weights: Weights | None = None  # in place of a node's own `--model`
    model: Digest = ""  # in the fingerprint of the nodes that those are for
    sent: Digest = ""  # what the calls of the latest update add up to so far
    pause: PauseMode | None = None
    released: frozenset[Tag] = frozenset()


class AdapterReport(Struct, frozen=True):
    slots: int = 0
    named: dict[str, Adapter] = {}  # that requests can ask for
    resident: frozenset[str] = frozenset()  # digests: of those, and of unloaded ones whose slots are not needed yet
    failed: dict[str, str] = {}  # why, by name
    flagged: frozenset[str] = frozenset()  # the names in its `--lora`
