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
        name = record.incarnation
        pool = PagePool(profile.pool_tokens // profile.page_size, profile.page_size, profile.max_sequences)
        limits = (Limits if exact else _Trusting)(
            vocab_size=Prompts.VOCAB,
            max_tokens=record.max_tokens,
            step_tokens=profile.step_tokens,
            reserved_tokens=_USUAL.reserved_decode_tokens,
        )
        self.scheduler = StridingScheduler(pool, limits)
        self._device = Device(name, network.clock, profile, self.scheduler, links, self.wake)
        self._strides = role == "decode" and not exact  # a prefill node has writes to start with each step
        links.slots[name] = slots = SlotTable(np.zeros((1, pool.slots, SLOT_BYTES), np.uint8))
        policy = Policy(
            capacity=record.capacity,
            local_prefill_below=record.local_prefill_below,
            checksum=False,
            silence_seconds=SILENCE_SECONDS,
            quarantine_seconds=_USUAL.quarantine_seconds,
            quarantine_limit=_USUAL.quarantine_limit,
        )
        super().__init__(
            network,
            record,
            scheduler=self.scheduler,
            slots=slots,
            ranks=self._device,
            policy=policy,
            publish=partial(publish, name),
            review_seconds=REVIEW_SECONDS if exact else inf,  # periodic reports decide nothing
        )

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
    return NodeRecord(
        id=name,
        incarnation=name,
        role=role,
        address="",
        url="",
        fingerprint=Fingerprint("", "", "", size, ""),
        max_tokens=min(profile.max_tokens, pages * size),
        ranks=(RankAddress(0, b"", (StoreAddress(0, ((kv,),), (slots,)),)),),
        capacity=profile.max_sequences + _USUAL.max_queued,
        local_prefill_below=_USUAL.local_prefill_below,
    )
