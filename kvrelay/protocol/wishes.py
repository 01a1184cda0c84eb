"""What the operator wants of every node, and how far a node has come with it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_ADAPTERS = 256
MAX_UPDATED_MODELS = 16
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


class StartedWith(Struct, frozen=True):
    """The model that a node was started with: its `--model`."""

    model: Digest  # as in its fingerprint
    config: Digest  # as in its `ModelId`, which other flags do not change; empty if it is not known
    weights: Weights | None  # None if they are not known

    @property
    def names(self) -> frozenset[str]:
        """The digest and path of its weights. Random or unknown ones have none."""
        return frozenset((self.weights.digest, self.weights.path) if self.weights and self.weights.path else ())

    def is_of(self, model: Digest, config: Digest) -> bool:
        return self.model == model or (bool(config) and self.config == config)


class Replacement(Struct, frozen=True):
    """The weights that an update has put in place of some `--model`."""

    weights: Weights
    model: Digest
    config: Digest = ""
    replaced: frozenset[str] = frozenset()  # `InitialModel.names` of the updated nodes; empty stands for any

    def binds(self, node: StartedWith) -> bool:
        is_named = not (self.replaced and node.names) or node.names & {*self.replaced, self.weights.digest}
        return node.is_of(self.model, self.config) and bool(is_named)


class Adapter(Struct, frozen=True):
    path: AdapterPath  # a folder on the nodes, or a name on the hub
    digest: Digest  # of its content, which is all that a sequence knows of it
    pinned: bool = False


class Wishes(Struct, frozen=True):
    """What the operator wants of every node. The cluster has one record; of two copies, the higher version counts."""

    version: Annotated[int, Meta(ge=0, le=2**62)] = 0  # Unix microseconds, so that none repeats if the record is lost
    # These override a node's own `--lora`, so None unloads one of those.
    adapters: Annotated[dict[AdapterName, Adapter | None], Meta(max_length=2 * MAX_ADAPTERS)] = {}
    weights: Weights | None = None  # of the latest update
    model: Digest = ""  # `Fingerprint.model` of the nodes that `weights` are for
    sent: Digest = ""  # what the calls of the latest update add up to so far
    pause: PauseMode | None = None
    released: frozenset[Tag] = frozenset()
    replacements: Annotated[tuple[Replacement, ...], Meta(max_length=MAX_UPDATED_MODELS)] = ()  # the latest first
    # What `sent` was before other updates took it over, as two models may be updated at once.
    sent_earlier: Annotated[tuple[Digest, ...], Meta(max_length=MAX_UPDATED_MODELS)] = ()

    @property
    def all_replacements(self) -> tuple[Replacement, ...]:
        """All overrides. A record that has only `weights` overrides them on every node of that model."""
        return self.replacements or ((Replacement(self.weights, self.model),) if self.weights else ())

    def weights_for(self, node: StartedWith) -> Weights | None:
        """The version that a node should have, or None if it is to serve its own `--model`."""
        return next((each.weights for each in self.all_replacements if each.binds(node)), None)

    def with_replacements(self, replacements: list[Replacement]) -> "Wishes":
        weights, model = (replacements[0].weights, replacements[0].model) if replacements else (None, "")
        return replace(self, weights=weights, model=model, replacements=tuple(replacements[:MAX_UPDATED_MODELS]))


class AdapterReport(Struct, frozen=True):
    """The state of a node's LoRA slots."""

    slots: int = 0
    named: dict[str, Adapter] = {}  # that requests can ask for
    resident: frozenset[str] = frozenset()  # digests: of those, and of unloaded ones whose slots are not needed yet
    failed: dict[str, str] = {}  # the error, by name
    flagged: frozenset[str] = frozenset()  # the names in its `--lora`
