"""The bodies of the routes that change and read weights."""

from typing import Annotated, Literal

from msgspec import Meta

from kvrelay.protocol.commands import Spec
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.tuning import Natural
from kvrelay.protocol.wishes import Digest, VersionName, WeightsPath
from kvrelay.router.api.bodies import Unsupported
from kvrelay.router.api.commands import Timed

Name = Annotated[str, Meta(min_length=1, max_length=512)]
Port = Annotated[int, Meta(ge=1, le=65_535)]
WorldSize = Annotated[int, Meta(ge=2, le=2**16)]
Backend = Literal["nccl", "gloo"]

# KV computed with the old weights would give wrong output, so the cache is always flushed.
UNSUPPORTED: Unsupported = {"flush_cache": (True,), "load_format": ("auto", "safetensors")}


class NewVersion(Timed, kw_only=True):
    weight_version: VersionName | None = None  # None keeps the name
    abort_all_requests: bool = False


class Outlined(NewVersion, kw_only=True):
    """Announces the tensors that will come, so that they are checked before any is written."""

    names: list[Name] | None = None
    dtypes: list[Name] = []
    shapes: list[tuple[Natural, ...]] = []

    @property
    def specs(self) -> list[Spec] | None:
        if not len(self.names or ()) == len(self.dtypes) == len(self.shapes):
            raise RequestError("`names`, `dtypes` and `shapes` must be equally long")
        return None if self.names is None else [*zip(self.names, self.dtypes, self.shapes, strict=True)]


class Part(Outlined, kw_only=True):
    update_id: Digest | None = None  # of an open update; without one, this is a whole update


class End(Timed):
    update_id: Digest
    abandon: bool = False


class FromDisk(NewVersion):
    model_path: WeightsPath
    rolling: bool = False


class FromTensor(Part):
    serialized_named_tensors: Annotated[list[bytes], Meta(min_length=1)]  # base64 of safetensors


class FromGroup(Part):
    """`names` is absent if another cluster sends, as that announces the names itself."""

    group_name: Name = "weight_update_group"


class FromIpc(Part):
    zmq_handles: Annotated[dict[Name, Name], Meta(min_length=1)]


class FromNode(Timed):
    source: Name | None = None  # a node's id
    abort_all_requests: bool = False


class Rename(Timed):
    new_version: VersionName
    abort_all_requests: bool = True


class Lookup(Timed):
    name: Name
    truncate_size: Natural = 100


class Join(Timed):
    master_address: Name
    master_port: Port
    rank_offset: Annotated[int, Meta(ge=1)]  # 0 is the sender
    world_size: WorldSize
    group_name: Name = "weight_update_group"
    backend: Backend = "nccl"


class Leave(Timed):
    group_name: Name = "weight_update_group"


class Send(Timed):
    master_address: Name  # of the node that is to send
    ports: Annotated[str, Meta(pattern=r"^\s*\d{1,5}\s*\Z")]  # one, whatever the number of ranks
    group_name: Name = "weight_send_group"


class JoinToSend(Send, kw_only=True):
    group_rank: Literal[0]
    world_size: WorldSize
    backend: Backend = "nccl"
