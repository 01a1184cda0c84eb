"""A real decode role and a real prefill role on fake devices. The test decides what happens when."""

from collections import defaultdict, deque

import numpy as np

from kvrelay.decode_node.handoffs import DecodeConfig
from kvrelay.decode_node.role import DecodeRole
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.prefill_node.role import PrefillRole
from kvrelay.protocol.events import PeerJoined, PushPages, Received, TaskOutcome, VerifyTransfer, WriteMetadata
from kvrelay.protocol.messages import Abort, Refused, Submit
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.scheduler import audit
from kvrelay.transfer.metadata import SLOT_BYTES, MetadataSlots, SlotHeader
from tests.support.fakes import PAGE, FakeDevice, make_scheduler, record

SLOTS = 8


class FakeNode:
    def __init__(self, name, pages, make_role, **limits):
        self.name, self.device = name, FakeDevice(pages)
        self.scheduler = make_scheduler(pages, SLOTS, **limits)
        self.slots = MetadataSlots(np.zeros((1, SLOTS, SLOT_BYTES), np.uint8))
        self.role = make_role(self.scheduler, self.slots)
        self.record = record(name, name, pages * PAGE, SLOTS)
        self.inbox, self.pushes = deque(), deque()  # the pushes of each step in flight

    @property
    def pages(self):
        return self.scheduler.pool.counts()


class FakeNodePair:
    def __init__(self, decode_pages=32, prefill_pages=32, local_prefill_below=0, joined=True, capacity=99, **limits):
        policy = DecodeConfig(capacity, local_prefill_below, False, 5, quarantine_seconds=10**6, quarantine_limit=0.25)
        self.decode = FakeNode(
            "decode",
            decode_pages,
            lambda *given: DecodeRole(*given, record("decode", "decode"), policy, reconciler=NodeReconciler()),
            **limits,
        )
        self.prefill = FakeNode(
            "prefill", prefill_pages, lambda scheduler, _: PrefillRole(scheduler, reconciler=NodeReconciler()), **limits
        )
        self.now = 0.0
        self.writes = deque()  # under way
        self.tokens, self.finished, self.refused = defaultdict(list), {}, {}  # as the router sees them, by room
        if joined:
            self.join()

    def join(self):
        self.decode.inbox.append(PeerJoined(self.prefill.record))
        self.prefill.inbox.append(PeerJoined(self.decode.record))

    def submit(self, room, prompt, sampling=None):
        self.decode.inbox.append(
            Received("router", Submit(room, list(prompt), sampling or SamplingParams(3), "prefill"))
        )

    def abort(self, room):
        self.decode.inbox.append(Received("router", Abort(room)))

    def step(self, node, finish=True):
        """One turn of the step loop."""
        while node.inbox:
            node.role.handle(node.inbox.popleft(), self.now)
        if finish and node.device.steps:
            node.role.publish(node.scheduler.digest(node.device.finish_step()), self.now)
            self.writes += node.pushes.popleft()
        node.role.advance(self.now)
        for action in node.role.outbox:
            self._execute(node, action)
        node.role.outbox.clear()
        if len(node.device.steps) < 2 and (plan := node.scheduler.plan(self.now)):
            node.device.steps.append(plan)
            node.pushes.append(node.role.pushes())
        audit(node.scheduler, node.role.ownership())

    def land(self, error=None, may_still_land=False):
        """Ends the oldest write. One that fails leaves rubbish behind."""
        match task := self.writes.popleft():
            case PushPages(_, _, source, destination):
                self.decode.device.kv[destination.main] = -7 if error else self.prefill.device.kv[source.main]
            case WriteMetadata(_, room, token_count, cached_tokens, first_tokens, slot) if not error:
                self.decode.slots.write(slot, 0, SlotHeader(room, token_count, cached_tokens), first_tokens)
        self.prefill.inbox.append(TaskOutcome(task, error, may_still_land=may_still_land))

    def run(self, turns=50, land=True):
        for _ in range(turns):
            self.step(self.decode)
            self.step(self.prefill)
            while land and self.writes:
                self.land()

    def assert_clean(self):
        for node in (self.decode, self.prefill):
            assert (node.role.sequences, node.pages.held, node.pages.quarantined) == (0, 0, 0)

    def _execute(self, sender, action):
        if isinstance(action, WriteMetadata):
            self.writes.append(action)
        elif isinstance(action, VerifyTransfer):
            sender.inbox.append(
                TaskOutcome(action, sender.slots.rejection_reason(action.slot, action.room, action.token_count))
            )
        else:
            self._deliver(sender, action)

    def _deliver(self, sender, action):
        message = action.message
        if action.peer != "router":
            getattr(self, action.peer).inbox.append(Received(sender.name, message))
        elif isinstance(message, Refused):
            self.refused[message.room] = message
        else:
            for update in message.updates:
                self.tokens[update.room] += update.tokens
                if update.finish:
                    self.finished[update.room] = update
