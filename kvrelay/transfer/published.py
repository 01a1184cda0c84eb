"""Makes a rank's pool reachable: adds its metadata slots, and says where both are."""

import os

import torch
from torch import Tensor

from kvrelay.engine.kv_memory import Store
from kvrelay.protocol.directory import RankAddress, Region, StoreAddress
from kvrelay.transfer.backend import Backend
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

_MAX_PEERS = 1024  # that a prefill rank can be writing a slot to at one time


def publish(backend: Backend, stores: list[Store], slots: int) -> tuple[RankAddress, SlotTable]:
    """Allocates a rank's metadata slots. Returns the addresses of its pool and slots, for peers, and the slots."""
    slots, heads = max(slots, _MAX_PEERS), [len(store.heads) for store in stores]
    table = backend.allocate(sum(heads) * slots * SLOT_BYTES, torch.device("cpu")).zero_().view(sum(heads), slots, -1)
    addresses = tuple(
        StoreAddress(
            first_head=store.heads.start,
            bands=tuple(map(_regions, store.pages)),
            slots=_regions(copies),
            is_tail=store.is_tail,
            patterns=() if store.patterns is None else _regions(store.patterns),
        )
        for store, copies in zip(stores, table.split(heads), strict=True)
    )
    return RankAddress(os.getpid(), backend.endpoint(), addresses), SlotTable(table.numpy())


def _regions(memory: Tensor) -> tuple[Region, ...]:
    """memory: [region, page, byte]"""
    return tuple(Region(region.data_ptr(), region.shape[1], len(region)) for region in memory)
