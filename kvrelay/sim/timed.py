"""A node that is as fast as a profile says."""

from collections.abc import Callable
from functools import partial
from math import inf

import numpy as np

from kvrelay.decode_node.policy import Policy
from kvrelay.kvcache.pool import PagePool
from kvrelay.node.reviews import REVIEW_SECONDS
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, Region, RoleName, StoreAddress
from kvrelay.protocol.events import CacheChange, Event
from kvrelay.protocol.extras import Extras
from kvrelay.protocol.liveness import SILENCE_SECONDS
from kvrelay.scheduler.limits import Limits
from kvrelay.settings import NodeSettings
from kvrelay.sim.device import Device, Links
from kvrelay.sim.network import Network
from kvrelay.sim.node import WAKING_SECONDS, SimulatedNode
from kvrelay.sim.profile import Profile
from kvrelay.sim.strides import StridingScheduler
from kvrelay.sim.trace import Prompts
from kvrelay.transfer.slot import SLOT_BYTES, SlotTable

_USUAL = NodeSettings()


class _Trusting(Limits):
    def objection(self, tokens: list[int], new_tokens: int, extras: Extras | None) -> str | None:
        """Skips validation: the token ids are synthetic, and the router has checked the length."""
        return None


class TimedNode(SimulatedNode):
    def __init__(
        self,
        network: Network,
        links: Links,
        profile: Profile,
        role: RoleName,
        number: int,
        publish: Callable[[str, list[CacheChange]], None],
        exact: bool,
    ) -> None:
        record = _record(profile, role, f"{role}-{number}")
        name, sizes = record.incarnation, (record.max_tokens, profile.step_tokens, _USUAL.reserved_decode_tokens)
        pool = PagePool(profile.pool_tokens // profile.page_size, profile.page_size, profile.max_sequences)
        self.scheduler = StridingScheduler(pool, (Limits if exact else _Trusting)(Prompts.VOCAB, *sizes))
        self._device = Device(name, network.clock, profile, self.scheduler, links, self.wake)
        self._strides = role == "decode" and not exact  # a prefill node has writes to start with each step
        links.slots[name] = slots = SlotTable(np.zeros((1, pool.slots, SLOT_BYTES), np.uint8))
        patience = SILENCE_SECONDS, _USUAL.quarantine_seconds, _USUAL.quarantine_limit
        policy = Policy(record.capacity, record.local_prefill_below, False, *patience)
        parts = record, self.scheduler, slots, self._device, policy, partial(publish, name)
        # periodic reports decide nothing
        super().__init__(network, *parts, review_seconds=REVIEW_SECONDS if exact else inf)

    def _turn(self, events: list[Event]) -> None:
        """Sets no timer for deadlines, as the router's probes wake the loop often enough."""
        self._device.catch_up()
        wait = self.loop.turn(events, self.clock.now)
        step_end = self._device.next_news(self._strides)
        has_work = wait == 0 or self._device.agreement.waits_for_others
        self.wake(WAKING_SECONDS if has_work else step_end - self.clock.now + 1e-9)


def _record(profile: Profile, role: RoleName, name: str) -> NodeRecord:
    size, pages = profile.page_size, profile.pool_tokens // profile.page_size
    kv, slots = Region(0, size * profile.token_bytes, pages), Region(0, SLOT_BYTES, profile.max_sequences)
    ranks, fingerprint = (
        (RankAddress(0, b"", (StoreAddress(0, ((kv,),), (slots,)),)),),
        Fingerprint("", "", "", size, ""),
    )
    limits = min(profile.max_tokens, pages * size), ranks, profile.max_sequences + _USUAL.max_queued
    return NodeRecord(name, name, role, "", "", fingerprint, *limits, local_prefill_below=_USUAL.local_prefill_below)
