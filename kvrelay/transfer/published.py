"""Makes a rank's pool reachable: adds its metadata slots, and says where both are."""

import os

import torch

from kvrelay.engine.kv_memory import KvMemory, regions_of
from kvrelay.protocol.directory import RankAddress
from kvrelay.transfer.backend import Backend
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

_PEERS = 1024  # that a prefill rank can be writing a slot to at one time


def publish(backend: Backend, memory: KvMemory, heads: range, slots: int) -> tuple[RankAddress, SlotTable]:
    slots = max(slots, _PEERS)
    table = backend.allocate(len(heads) * slots * SLOT_BYTES, torch.device("cpu")).zero_().view(len(heads), slots, -1)
    address = RankAddress(os.getpid(), backend.endpoint(), heads.start, memory.regions, regions_of(table))
    return address, SlotTable(table.numpy())
