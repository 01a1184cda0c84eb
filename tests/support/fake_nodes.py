"""A decode node and a prefill node with real step loops, on fake ranks. The test decides what happens when."""

from collections import defaultdict, deque
from concurrent.futures import Future
from math import inf

import numpy as np

from kvrelay.decode_node.prealloc_queue import DecodeConfig
from kvrelay.decode_node.role import DecodeRole
from kvrelay.node.control.reconciler import NodeReconciler
from kvrelay.node.interfaces import ConnectPeer, LoopOutputs, TaskConsensus
from kvrelay.node.loop import StepLoop
from kvrelay.prefill_node import PrefillRole
from kvrelay.protocol.events import PeerJoined, PushPages, Received, TaskOutcome, VerifyTransfer, WriteMetadata
from kvrelay.protocol.messages import Abort, Refused, SequenceUpdates, Submit
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.scheduler import audit
from kvrelay.transfer.layout import SLOT_BYTES, MetadataSlots, SlotHeader
from tests.support.fakes import PAGE, FakeDevice, make_scheduler, record

SLOTS = 8


class FakeRanks:
    """A `RankExecutor` whose steps and writes end only when the test ends them."""

    def __init__(self, device, slots, writes):
        self.consensus, self.outcomes = TaskConsensus(0, lambda rows: rows), []
        self._device, self._slots, self._writes = device, slots, writes
        self._in_flight, self._connected = deque(), set()

    def all_responsive(self):
        return True

    def launch(self, plan, pushes):
        assert {push.peer for push in pushes} <= self._connected
        self._device.steps.append(plan)
        self._in_flight.append((step := Future(), pushes))
        return step

    def finish_step(self):
        """Ends the oldest step, if there is one, and starts its pushes."""
        if self._in_flight:
            step, pushes = self._in_flight.popleft()
            step.set_result(self._device.finish_step())
            self._writes.extend(pushes)

    def execute(self, order):
        if isinstance(order, ConnectPeer):
            self._connected.add(order.peer.incarnation)
        elif isinstance(order, PushPages | WriteMetadata):
            assert order.peer in self._connected
            self._writes.append(order)
        elif isinstance(order, VerifyTransfer):
            error = self._slots.rejection_reason(order.slot, order.room, order.token_count)
            self.outcomes.append(TaskOutcome(order, error))

    def agree_on_tasks(self):
        outcomes, self.outcomes = self.outcomes, []
        return outcomes


class FakeNode:
    def __init__(self, pair, name, pages, config, **limits):
        self.name, self.device, self.inbox = name, FakeDevice(pages), deque()
        self.scheduler, reconciler = make_scheduler(pages, SLOTS, **limits), NodeReconciler()
        self.slots = MetadataSlots(np.zeros((1, SLOTS, SLOT_BYTES), np.uint8))
        self.record = record(name, name, pages * PAGE, SLOTS)
        self.ranks = FakeRanks(self.device, self.slots, pair.writes)
        role = DecodeRole if name == "decode" else PrefillRole
        self.role = role(self.scheduler, self.slots, self.record, config, reconciler=reconciler)
        self.mask_orders = []
        outputs = LoopOutputs(lambda send: pair.deliver(name, send), self.mask_orders.append, lambda changes: None)
        self.loop = StepLoop(self.role, self.scheduler, self.ranks, outputs, inf, reconciler=reconciler)

    @property
    def pages(self):
        return self.scheduler.pool.counts()


class FakeNodePair:
    def __init__(
        self, decode_pages=32, prefill_pages=32, local_prefill_below=0, joined=True, capacity=99, fetches=True, **limits
    ):
        config = DecodeConfig(
            capacity=capacity,
            local_prefill_below=local_prefill_below,
            checksum=False,
            silence_seconds=5,
            quarantine_seconds=10**6,
            quarantine_limit=0.25,
            fetches=fetches,
        )
        self.now = 0.0
        self.writes = deque()  # under way
        self.tokens, self.finished, self.refused = defaultdict(list), {}, {}  # as the router sees them, by room
        self.decode = FakeNode(self, "decode", decode_pages, config, **limits)
        self.prefill = FakeNode(self, "prefill", prefill_pages, config, **limits)
        if joined:
            self.join()

    def join(self):
        self.decode.inbox.append(PeerJoined(self.prefill.record))
        self.prefill.inbox.append(PeerJoined(self.decode.record))

    def submit(self, room, prompt, sampling=None):
        submit = Submit(room, list(prompt), sampling or SamplingParams(3), "prefill")
        self.decode.inbox.append(Received("router", submit))

    def abort(self, room):
        self.decode.inbox.append(Received("router", Abort(room)))

    def step(self, node, finish=True):
        """One iteration of the node's step loop, and the leak check. With `finish`, its oldest step ends first."""
        if finish:
            node.ranks.finish_step()
        node.loop.run_once([node.inbox.popleft() for _ in range(len(node.inbox))], self.now)
        audit(node.scheduler, node.role.ownership())

    def land(self, error=None, may_still_land=False):
        """Ends the oldest write. One that fails leaves rubbish behind."""
        task = self.writes.popleft()
        writer, receiver = (self.prefill, self.decode) if task.peer == "decode" else (self.decode, self.prefill)
        match task:
            case PushPages(_, _, source, destination):
                receiver.device.kv[destination.main] = -7 if error else writer.device.kv[source.main]
            case WriteMetadata(_, room, token_count, cached_tokens, first_tokens, slot) if not error:
                receiver.slots.write(slot, 0, SlotHeader(room, token_count, cached_tokens), first_tokens)
        writer.ranks.outcomes.append(TaskOutcome(task, error, may_still_land=may_still_land))

    def run(self, turns=50, land=True):
        for _ in range(turns):
            self.step(self.decode)
            self.step(self.prefill)
            while land and self.writes:
                self.land()

    def assert_clean(self):
        for node in (self.decode, self.prefill):
            assert (node.role.sequences, node.pages.held, node.pages.quarantined) == (0, 0, 0)

    def deliver(self, sender, send):
        match send.message:
            case message if send.peer != "router":
                getattr(self, send.peer).inbox.append(Received(sender, message))
            case Refused() as refusal:
                self.refused[refusal.room] = refusal
            case SequenceUpdates(updates):
                for update in updates:
                    self.tokens[update.room] += update.tokens
                    if update.finish:
                        self.finished[update.room] = update
