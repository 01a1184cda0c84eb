"""Rank commands: the admin operations that every rank of a node executes, on a thread beside the steps."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.protocol.desired_state import Digest, MemoryTag, TimeoutSeconds, WeightsVersion

TRACE_PIECE_BYTES = 16 * 2**20


NO_EXPERTS = "the model has no experts, or runs them in the code of `transformers`, so there are none"


MAX_UPLOAD_BYTES = 2**32
SAVE_METHODS = "save_sharded_model", "save_remote_model"  # of `CallMethod`


Activity = Literal["CPU", "GPU", "MEM", "CUDA_PROFILER"]
Natural = Annotated[int, Meta(ge=0)]
ProfileSteps = Annotated[int, Meta(ge=1, le=10_000)]
SleepSeconds = Annotated[float, Meta(ge=0, le=20)]  # seconds, which the watchdog must allow


TensorSpec = tuple[str, str, tuple[Natural, ...]]  # a tensor's name, dtype and shape


class _Tagged(Struct, frozen=True, array_like=True):
    pass


# LoRA adapters


class CheckAdapter(_Tagged, frozen=True, tag="CheckAdapter"):
    """Validate a LoRA adapter without loading it. The result is its digest."""

    path: str
    is_local: bool  # the operator is on this host, and so may name any folder unless there is a `--lora-root`


class LoadAdapter(_Tagged, frozen=True, tag="LoadAdapter"):
    """Load a LoRA adapter into a slot. Only the node's own reconciler sends this, as it assigns the slots."""

    path: str
    digest: str
    slot: int


# Weight updates, and device memory


class CheckWeights(_Tagged, frozen=True, tag="CheckWeights"):
    """Validate a checkpoint without loading it. The result is its digest."""

    path: str
    is_local: bool  # as in `CheckAdapter`


class LoadWeights(_Tagged, frozen=True, tag="LoadWeights"):
    """Load a version from disk. Only the node's own reconciler sends this. The result is a `WeightWriteResult`."""

    weights: WeightsVersion


class AppendToUpload(_Tagged, frozen=True, tag="AddToParcel"):
    """The next bytes of an uploaded safetensors file, which is kept in host memory. Offset 0 starts a new upload."""

    offset: Natural
    data: bytes


class UploadedTensors(_Tagged, frozen=True, tag="Parcel"):
    """Update source: the file that `AppendToUpload` has delivered."""

    size: Natural


class BroadcastTensors(_Tagged, frozen=True, tag="Broadcast"):
    """Update source: a broadcast in a process group."""

    group: str
    specs: list[TensorSpec] | None  # None if the sender announces them


class IpcTensors(_Tagged, frozen=True, tag="Handles"):
    """Update source: IPC handles, which the sender serves at these addresses."""

    addresses: dict[str, str]
    node: str  # the receiver's id


class AnnouncedTensors(_Tagged, frozen=True, tag="Announced"):
    """Update source that can only be checked: the specs of tensors that come later."""

    specs: list[TensorSpec]


UpdateSource = UploadedTensors | BroadcastTensors | IpcTensors | AnnouncedTensors


class CheckSource(_Tagged, frozen=True, tag="CheckSource"):
    """Check that a source's tensors would fit the model, as far as that is known before they arrive."""

    source: UpdateSource


class DropSource(_Tagged, frozen=True, tag="DropSource"):
    """Discard a source that will not be read. The node leaves its group, as the sender would stay out of step."""

    source: UpdateSource


class ReceiveWeights(_Tagged, frozen=True, tag="TakeWeights"):
    """Overwrite weights from a source, under a lock that blocks admission. The result is a `WeightWriteResult`."""

    source: UpdateSource
    lock_id: Digest
    digest: Digest  # of the version that the tensors make
    base: Digest | None  # of the version before the update, which has the tensors that are never sent
    previous: Digest | None  # of the update's call before this one
    seconds: TimeoutSeconds


class WeightWriteResult(Struct, frozen=True):
    """The result of overwriting weights, on all ranks together."""

    error: str | None
    is_begun: bool  # something has been overwritten
    is_complete: bool  # every tensor has arrived under this lock
    has_backup: bool = False  # of all that has been overwritten under this lock
    kv_scales: str = ""  # their digest after the write, as in `NodeStatus`
    clipped_adapters: frozenset[str] = frozenset()  # the digests of loaded adapters that those scales could clip


class EndUpdate(_Tagged, frozen=True, tag="EndUpdate"):
    """Free an update's backup. Only the node's own reconciler sends this. The result is a `WeightWriteResult`."""

    roll_back_to: WeightsVersion | None  # the version in the backup, if it is to be restored first


class ReadWeight(_Tagged, frozen=True, tag="ReadWeight"):
    """Read the first rows of a tensor. The result is JSON."""

    name: str
    rows: Natural


class SendWeights(_Tagged, frozen=True, tag="SendWeights"):
    """Announce and broadcast all weights to a group."""

    group: str
    seconds: TimeoutSeconds


class FindPort(_Tagged, frozen=True, tag="FindPort"):
    """Find a free port for a process group that this node will lead. The result is its number."""


class JoinGroup(_Tagged, frozen=True, tag="JoinGroup"):
    """Join a process group, with consecutive ranks from `rank` on.

    A sending node joins with its first rank only, as 0.
    """

    name: str
    address: str
    port: int
    rank: Natural
    world_size: int
    backend: Literal["nccl", "gloo"]
    seconds: TimeoutSeconds
    is_internal: bool = False  # all its ranks are nodes of this cluster


class LeaveGroup(_Tagged, frozen=True, tag="LeaveGroup"):
    name: str


class SetReleasedMemory(_Tagged, frozen=True, tag="Occupy"):
    """Release this device memory, and restore the rest. Only the node's own reconciler sends this."""

    released: frozenset[MemoryTag]


# Inspecting and tuning a running node. None of this outlasts a restart.


class RecordExperts(_Tagged, frozen=True, tag="RecordExperts"):
    """Start, stop or dump the count of tokens that are routed to each MoE expert."""

    action: Literal["start", "stop", "dump"]


class LayerCounts(Struct, frozen=True):
    layer: int
    tokens: list[int]  # by expert
    steps: list[int]  # by expert: the steps in which it had any token, so that its weights were read


class ExpertCounts(Struct, frozen=True):
    """The result of `RecordExperts`."""

    recording: bool
    layers: list[LayerCounts]


class PrepareProfile(_Tagged, frozen=True, tag="PrepareProfile"):
    """Import what the profiler needs, which would stall the steps for seconds."""


class StartProfile(_Tagged, frozen=True, tag="StartProfile"):
    name: Annotated[str, Meta(pattern=r"^[\w-]{1,64}\Z")]  # the prefix of its files
    node: str
    folder: str | None
    is_local: bool  # the operator is on this host
    skipped_steps: Natural
    steps: ProfileSteps
    activities: frozenset[Activity] | None  # None means CPU, and GPU if the node has one
    with_stack: bool
    record_shapes: bool
    by_stage: bool
    merges: bool


class StopProfile(_Tagged, frozen=True, tag="StopProfile"):
    """The result is a `ProfileResult`."""


class ProfileResult(Struct, frozen=True):
    files: list[str]  # of all ranks
    share: int | None  # the size in bytes of this node's share of a merged trace, if one is wanted


class ReadTraceShare(_Tagged, frozen=True, tag="ReadShare"):
    """Read the next piece of this node's share of a merged trace."""

    offset: Natural


class AppendToMergedTrace(_Tagged, frozen=True, tag="AddToMerged"):
    """Append a piece of some node's share to the merged trace. None ends the trace, and the result is then its path."""

    data: bytes | None


class SlowDown(_Tagged, frozen=True, tag="SlowDown"):
    seconds: SleepSeconds


class FreezeGc(_Tagged, frozen=True, tag="FreezeGc"):
    pass


class Adjustments(Struct, frozen=True, forbid_unknown_fields=True):
    """Flags that can change while a node runs."""

    step_tokens: Annotated[int, Meta(ge=1)] | None = None
    reserved_decode_tokens: Natural | None = None
    draft_tokens: Annotated[int, Meta(ge=1)] | None = None
    draft_batch: Natural | None = None


class AdjustLimits(_Tagged, frozen=True, tag="Adjust"):
    flags: Adjustments
    is_trial: bool  # a dry run: validate the flags and change nothing


class CallMethod(_Tagged, frozen=True, tag="Call"):
    """Call a registered plug-in method on every rank. The result is a JSON list, by rank."""

    method: str
    arguments: bytes  # a JSON object
    is_local: bool
    weights: str | None  # the digest of the node's weights


GroupCommand = FindPort | JoinGroup | LeaveGroup
_UpdateCommand = CheckWeights | LoadWeights | AppendToUpload | CheckSource | DropSource | ReceiveWeights | EndUpdate
WeightCommand = _UpdateCommand | ReadWeight | SendWeights


ProfileCommand = StopProfile | ReadTraceShare | AppendToMergedTrace
TuningCommand = PrepareProfile | StartProfile | ProfileCommand | SlowDown | FreezeGc | AdjustLimits | CallMethod
RankCommand = (
    RecordExperts | CheckAdapter | LoadAdapter | WeightCommand | GroupCommand | SetReleasedMemory | TuningCommand
)


def reads_all_replicas(command: RankCommand) -> bool:
    """Whether it needs a whole model. The first replica of a data-parallel node takes it, and has the others join."""
    return isinstance(command, ReadWeight | SendWeights) or (
        isinstance(command, CallMethod) and command.method in SAVE_METHODS
    )


class Command(_Tagged, frozen=True, tag="Command"):
    """The message that carries a `RankCommand` to a node. Answered by a `CommandResult` with the same `call`."""

    call: int
    rank_command: RankCommand


class CommandResult(_Tagged, frozen=True, tag="Done"):
    call: int
    error: str | None  # on any rank
    result: bytes = b""  # the first rank's
