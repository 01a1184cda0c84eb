"""What a node's first rank, which alone decides, tells the others. Every rank carries out the same orders in turn."""

import msgspec
import numpy as np
from msgspec import Struct

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Check, Copy, Perform, Push, Seal
from kvrelay.scheduler.step import Chores, StepPlan


class Launch(Struct, tag="Launch"):
    plan: StepPlan
    pushes: list[Push]


class Do(Struct, tag="Do"):
    ops: Chores = msgspec.field(name="chores")


class Connect(Struct, tag="Connect"):
    peer: NodeRecord


class Disconnect(Struct, tag="Disconnect"):
    peer: str


class Agree(Struct, tag="Agree"):
    """All-reduce the statuses of the tasks under way."""


class Stop(Struct, tag="Stop"):
    pass


Assignment = Seal | Check | Copy | Perform | Connect | Disconnect  # these run beside the steps
Order = Launch | Do | Assignment | Agree | Stop

# The only values that msgspec does not know are arrays of pages.
encode = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tobytes).encode
decode = msgspec.msgpack.Decoder(Order, dec_hook=lambda _, data: np.frombuffer(data, np.int32)).decode
