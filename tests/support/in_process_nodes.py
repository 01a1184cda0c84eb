"""A real prefill node and a real decode node in the test's process. Unlike a cluster, they start at once."""

import itertools
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import patch

import torch

from kvrelay.decode_node.session_store import RpcHandler
from kvrelay.faults import NO_FAULTS
from kvrelay.node.grammar.pool import GrammarWorkerPool
from kvrelay.node.interfaces import LoopOutputs
from kvrelay.node.loop import StepLoop
from kvrelay.node.rank import RankWorker
from kvrelay.node.rank_group import RankGroup
from kvrelay.node.serve import new_role
from kvrelay.protocol.commands import Command, CommandResult
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import PeerJoined, Received
from kvrelay.protocol.messages import Refused, SequenceUpdates, Submit
from kvrelay.protocol.sampling_params import AuxOutputs, SamplingParams
from kvrelay.protocol.stats import SpecStats
from kvrelay.scheduler.draft_length import DraftCosts
from kvrelay.scheduler.scheduler import audit
from kvrelay.settings import NodeSettings
from tests.support.models import fresh_prompt, greedy

DEFAULTS = {"dtype": "float32", "kv_tokens": 2048, "max_sequences": 8, "step_tokens": 40, "threads": 1}
# Every prompt is handed off and checksummed, and no node is given up however slow the machine is.
ROLE_SETTINGS = {"local_prefill_below": 0, "kv_checksum": True, "quarantine_seconds": 10**6, "quarantine_limit": 1}
TIMING = SimpleNamespace(silence_seconds=10**6, drain_seconds=10)


class InProcessBackend:
    """A transfer backend, as CUDA does not let a process map its own memory."""

    reach = "process"

    def __init__(self):
        self._blocks = []

    def allocate(self, size, device):
        self._blocks.append(torch.full((size,), 255, dtype=torch.uint8, device=device))  # NaN, in every type
        return self._blocks[-1]

    def endpoint(self):
        return b""

    def connect(self, _endpoint):
        return self

    def write(self, ranges):
        for source, destination, size in ranges.tolist():
            self._at(destination, size).copy_(self._at(source, size))
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()

    def _at(self, address, size):
        block = next(block for block in self._blocks if 0 <= address - block.data_ptr() < len(block))
        return block[address - block.data_ptr() :][:size]


class InProcessNode:
    def __init__(self, harness, name, settings):
        free_drafts = patch("kvrelay.engine.sizing._draft_costs", return_value=DraftCosts())  # no tiny draft would pay
        with patch("kvrelay.node.rank.open_backend", return_value=harness.backend), free_drafts:
            self.rank = rank = RankWorker(settings, RankGroup(), "127.0.0.1", NO_FAULTS, harness.woken.set)
        self.record = NodeRecord(
            id=name,
            incarnation=name,
            role=name,
            address="",
            url="",
            fingerprint=rank.fingerprint,
            max_tokens=rank.sizes.max_tokens,
            ranks=rank.resources.addresses,
            capacity=999,
        )
        self.scheduler, self.inbox = rank.new_scheduler(), deque()
        self.counters = self.scheduler.counters
        settings = replace(settings, **ROLE_SETTINGS)
        context = SimpleNamespace(settings=settings, rank=rank, faults=NO_FAULTS, timing=TIMING)
        self.role = new_role(context, self.record, self.scheduler, RpcHandler())
        outputs = LoopOutputs(lambda send: harness.deliver(name, send), harness.request_mask, lambda changes: None)
        self.loop = StepLoop(self.role, self.scheduler, rank, outputs, TIMING.drain_seconds, reconciler=rank.reconciler)

    def turn(self):
        events = [self.inbox.popleft() for _ in range(len(self.inbox))]
        wait = self.loop.run_once(events, time.monotonic())
        audit(self.scheduler, self.role.ownership())
        return wait


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    cached_tokens: int = 0
    aux_outputs: AuxOutputs = field(default_factory=AuxOutputs)
    spec_stats: SpecStats = field(default_factory=SpecStats)
    finish: str | None = None
    refusal: str | None = None


class InProcessNodes:
    """Every transfer is checksummed, and the leak check runs after every turn."""

    def __init__(self, folder, **settings):
        self.woken, self._rooms = threading.Event(), itertools.count(1)
        self._answers, self._done = defaultdict(Answer), {}
        settings = NodeSettings(model=str(folder), **DEFAULTS | settings)
        self.backend = InProcessBackend()
        self.nodes = self.prefill, self.decode = (
            InProcessNode(self, "prefill", settings),
            InProcessNode(self, "decode", settings),
        )
        self.prefill.inbox.append(PeerJoined(self.decode.record))
        self.decode.inbox.append(PeerJoined(self.prefill.record))

    @cached_property
    def _grammar_pool(self):
        def post(*events):
            self.decode.inbox.extend(events)
            self.woken.set()

        return GrammarWorkerPool(self.decode.rank.folder, self.decode.rank.limits.vocab_size, post)

    def request_mask(self, order):
        self._grammar_pool.request_mask(order)

    def submit(self, prompt, sampling, handed_off=True, **fields):
        room = next(self._rooms)
        submit = Submit(room, list(prompt), sampling, "prefill" if handed_off else None, **fields)
        self.decode.inbox.append(Received("router", submit))
        return self._answers[room]

    def room(self):
        """For a sibling, with where its answer will be."""
        return (room := next(self._rooms)), self._answers[room]

    def run(self):
        """Until both nodes are empty."""
        deadline = time.monotonic() + 90
        while any(node.inbox or not node.loop.is_empty for node in self.nodes):
            assert time.monotonic() < deadline, "the nodes hang"
            self.woken.clear()
            if min(node.turn() for node in self.nodes) and not any(node.inbox for node in self.nodes):
                self.woken.wait(0.01)
        for node in self.nodes:
            for counts in filter(None, (node.scheduler.pool.counts(), node.scheduler.pool.state_counts())):
                assert counts.free + counts.cached == counts.total

    def generate(self, prompts, new_tokens, **options):
        """Greedily, and all at once."""
        answers = [self.submit(prompt, SamplingParams(new_tokens), **options) for prompt in prompts]
        self.run()
        assert not any(answer.refusal for answer in answers), answers
        return answers

    def command(self, rank_command):
        """Each node's `CommandResult`, the prefill node's first."""
        for node in self.nodes:
            node.inbox.append(Received("router", Command(0, rank_command)))
        self.run()
        return self._done.pop("prefill"), self._done.pop("decode")

    def deliver(self, sender, send):
        match send.message:
            case message if send.peer != "router":
                getattr(self, send.peer).inbox.append(Received(sender, message))
            case CommandResult() as done:
                self._done[sender] = done
            case Refused(room, reason):
                self._answers[room].refusal = reason
            case SequenceUpdates(updates):
                for update in updates:
                    answer = self._answers[update.room]
                    answer.tokens += update.tokens
                    answer.cached_tokens, answer.finish = update.cached_tokens, update.finish
                    answer.aux_outputs.extend(update.aux_outputs or AuxOutputs())
                    answer.spec_stats.add(update.spec_stats or SpecStats())


def assert_equals_transformers(model, folder, **settings):
    """What every family must pass: across a hand-off and without one, with an empty prefix cache and a filled one."""
    harness, prompts = InProcessNodes(folder, **settings), [fresh_prompt(length) for length in (1, 32, 117)]

    def check(prompts, **options):
        answers = harness.generate(prompts, 20, **options)
        assert [answer.tokens for answer in answers] == [greedy(model, prompt, 20) for prompt in prompts]
        return answers

    *_, first = check(prompts)
    [again] = check([prompts[2] + fresh_prompt(9)])
    assert (harness.decode.counters.prompt_tokens_computed, again.cached_tokens) == (0, 112)
    assert harness.decode.counters.kv_bytes_received == harness.prefill.counters.kv_bytes_sent > 0
    [next_turn, _] = check([prompts[2] + first.tokens + fresh_prompt(5), fresh_prompt(70)], handed_off=False)
    assert next_turn.cached_tokens == 128
    return harness
