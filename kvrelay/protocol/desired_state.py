"""The cluster's desired state (weights, LoRA adapters, pause, released memory), and each node's status towards it.

Routers write the desired state to the bootstrap server, under a lock on every node. Each node reconciles itself with
it, also after a restart (`node/control/reconciler.py`).
"""

from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

MAX_ADAPTERS = 256
MAX_UPDATED_MODELS = 16
ADAPTER_NAME = r"^[A-Za-z0-9][A-Za-z0-9_./-]{0,127}\Z"


MAX_SECONDS = 86_400

AdapterName = Annotated[str, Meta(pattern=ADAPTER_NAME)]
AdapterPath = Annotated[str, Meta(min_length=1, max_length=512)]
Digest = Annotated[str, Meta(max_length=64)]
VersionName = Annotated[str, Meta(min_length=1, max_length=128)]
WeightsPath = Annotated[str, Meta(min_length=1, max_length=1024)]
PauseMode = Literal["abort", "retract", "in_place"]
MemoryTag = Literal["kv_cache", "weights", "cuda_graph"]


TimeoutSeconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
# Requests wait for a node that is paused or updating. They do not wait for one that is released or out of service.
NodeState = Literal["ready", "paused", "updating", "released", "out_of_service"]


class WeightsVersion(Struct, frozen=True):
    """One version of a model's weights."""

    digest: Digest = ""  # of their files, or else random
    name: VersionName = "default"
    path: WeightsPath | None = None  # from which a node can load them by itself


def kv_digest(weights: str, kv_scales: str) -> str:
    """Identifies the weights and the KV scales that pages are computed with. If all scales are 1, only the weights."""
    return sha256(f"{weights} {kv_scales}".encode()).hexdigest() if kv_scales else weights


class InitialModel(Struct, frozen=True):
    """The model that a node was started with: its `--model`."""

    model: Digest  # as in its fingerprint
    config: Digest  # as in its `ModelId`, which other flags do not change; empty if it is not known
    weights: WeightsVersion | None  # None if they are not known

    @property
    def names(self) -> frozenset[str]:
        """The digest and path of its weights. Random or unknown ones have none."""
        return frozenset((self.weights.digest, self.weights.path) if self.weights and self.weights.path else ())

    def is_of(self, model: Digest, config: Digest) -> bool:
        return self.model == model or (bool(config) and self.config == config)


class WeightsOverride(Struct, frozen=True):
    """The weights that an update has put in place of some `--model`."""

    weights: WeightsVersion
    model: Digest
    config: Digest = ""
    replaced: frozenset[str] = frozenset()  # `InitialModel.names` of the updated nodes; empty stands for any

    def applies_to(self, node: InitialModel) -> bool:
        is_named = not (self.replaced and node.names) or node.names & {*self.replaced, self.weights.digest}
        return node.is_of(self.model, self.config) and bool(is_named)


class LoraAdapter(Struct, frozen=True):
    path: AdapterPath  # a folder on the nodes, or a name on the hub
    digest: Digest  # of its content, which is all that a sequence knows of it
    pinned: bool = False


class DesiredState(Struct, frozen=True):
    """The cluster's desired state, which every node reconciles with. Of two copies, the higher version counts."""

    version: Annotated[int, Meta(ge=0, le=2**62)] = 0  # Unix microseconds, so that none repeats if the record is lost
    # These override a node's own `--lora`, so None unloads one of those.
    adapters: Annotated[dict[AdapterName, LoraAdapter | None], Meta(max_length=2 * MAX_ADAPTERS)] = {}
    weights: WeightsVersion | None = None  # of the latest update
    model: Digest = ""  # `Fingerprint.model` of the nodes that `weights` are for
    sent: Digest = ""  # what the calls of the latest update add up to so far
    pause: PauseMode | None = None
    released: frozenset[MemoryTag] = frozenset()
    replacements: Annotated[tuple[WeightsOverride, ...], Meta(max_length=MAX_UPDATED_MODELS)] = ()  # the latest first
    # What `sent` was before other updates took it over, as two models may be updated at once.
    sent_earlier: Annotated[tuple[Digest, ...], Meta(max_length=MAX_UPDATED_MODELS)] = ()

    @property
    def all_replacements(self) -> tuple[WeightsOverride, ...]:
        """All overrides. A record that has only `weights` overrides them on every node of that model."""
        return self.replacements or ((WeightsOverride(self.weights, self.model),) if self.weights else ())

    def weights_for(self, node: InitialModel) -> WeightsVersion | None:
        """The version that a node should have, or None if it is to serve its own `--model`."""
        return next((each.weights for each in self.all_replacements if each.applies_to(node)), None)

    def with_replacements(self, replacements: list[WeightsOverride]) -> "DesiredState":
        weights, model = (replacements[0].weights, replacements[0].model) if replacements else (None, "")
        return replace(self, weights=weights, model=model, replacements=tuple(replacements[:MAX_UPDATED_MODELS]))


class SetDesiredState(Struct, frozen=True, tag="Follow", array_like=True):
    """A router's copy of the desired state, which may be newer than the node's."""

    desired_state: DesiredState


class NodeLock(Struct, frozen=True, tag="Claim", array_like=True):
    """An expiring lock on a node, for one admin transaction. Answered like a `Probe`.

    A node grants one lock at a time, so the transactions of all routers queue.
    """

    lock_id: Digest
    seconds: TimeoutSeconds  # until it expires, unless it is sent again; 0 releases it
    blocks_admission: bool = False  # the node takes no new sequences
    reconciles: bool = False  # the node acts on any desired state that has come since the lock was granted
    version: VersionName | None = None  # for the update that is under way
    number: int = 0  # tells the answer to this one from earlier reports


class AdapterReport(Struct, frozen=True):
    """The state of a node's LoRA slots."""

    slots: int = 0
    named: dict[str, LoraAdapter] = {}  # that requests can ask for
    # digests of the adapters in slots, including unloaded ones that are not evicted yet
    resident: frozenset[str] = frozenset()
    failed: dict[str, str] = {}  # the error, by name
    flagged: frozenset[str] = frozenset()  # the names in its `--lora`


class NodeStatus(Struct, frozen=True):
    """A node's status: how far it has come towards the desired state."""

    state: NodeState = "ready"
    weights: WeightsVersion | None = WeightsVersion()  # None if a failed update has left a mix of versions
    failure: str = ""  # why the node is not in the desired state
    released: frozenset[MemoryTag] = frozenset()
    lock: NodeLock | None = field(default=None, name="claim")
    followed: int = 0  # the version of the desired state that it acts on
    is_settled: bool = True  # it has reconciled with that version as far as it can
    is_quiet: bool = False  # it takes no work, has none, and changes nothing by itself
    # It is finishing its answers before an update. Meanwhile it also takes answers that other nodes have begun.
    is_finishing: bool = False
    is_interrupted: bool = False  # a pause has stopped some of its sequences
    update: Digest | None = None  # the version that it has been sent under the lock; empty if that is incomplete
    flushes: int | None = None  # that routers have asked of this incarnation
    storage_flush: Literal["done", "under_way", "failed"] = "done"  # of the latest
    first: WeightsVersion | None = None  # the weights of its `--model`
    lacks: WeightsVersion | None = None  # the version that it should have, while it can get that only from another node
    kv_scales: Digest = ""  # of its FP8 KV cache's scales, which can change with the weights; empty if all are 1
