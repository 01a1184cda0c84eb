"""What a node's first rank, which alone decides, tells the others. Every rank carries out the same orders in turn."""

import msgspec
import numpy as np
from msgspec import Struct

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import Check, Copy, Perform, Push, Seal
from kvrelay.scheduler.step import Chores, StepPlan


class Launch(Struct, tag=True):
    plan: StepPlan
    pushes: list[Push]


class Do(Struct, tag=True):
    chores: Chores


class Connect(Struct, tag=True):
    peer: NodeRecord


class Disconnect(Struct, tag=True):
    peer: str


class Agree(Struct, tag=True):
    """All-reduce the statuses of the tasks under way."""


class Stop(Struct, tag=True):
    pass


Assignment = Seal | Check | Copy | Perform | Connect | Disconnect
Order = Launch | Do | Assignment | Agree | Stop

# The only values that msgspec does not know are arrays of pages.
encode = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tobytes).encode
decode = msgspec.msgpack.Decoder(Order, dec_hook=lambda _, data: np.frombuffer(data, np.int32)).decode
