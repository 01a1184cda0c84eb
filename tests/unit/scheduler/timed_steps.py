"""A scheduler on virtual time, with two steps in flight as in the step loop, and clients that wait for its tokens."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count, pairwise
from random import Random

import numpy as np

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence
from kvrelay.scheduler.step import SmPartition, StepResult
from kvrelay.scheduler.step_cost import StepWork

PAGE = 64
GRAPH_ROWS = 16, 32, 64, 96, 128, 160, 192, 224, 256, 320, 384, 512, 640, 768, 896, 1024, 1280, 1536
PARTITIONS = SmPartition(28, 104), SmPartition(36, 96), SmPartition(44, 88)


@dataclass
class Device:
    """Milliseconds by rows, and nanoseconds for each token of context and each query-key pair."""

    curve: dict[int, float]
    context: float
    pair: float
    graph_rows: tuple[int, ...] = GRAPH_ROWS
    decode_factor: float = 1  # on a partition, beyond what its share of the SMs explains
    prefill_power: float = 1  # of the share

    def seconds(self, plan):
        work = StepWork.of((span.start, len(span.tokens)) for span in plan)
        rows = min((rows for rows in self.graph_rows if rows >= work.rows), default=work.rows)
        gemms = np.interp(rows, [*self.curve], [*self.curve.values()])
        seconds = gemms / 1e3 + (work.context * self.context + work.pairs * self.pair) / 1e9
        if not (partition := plan[0].partition):
            return seconds
        if work.pairs:
            return seconds * (132 / partition.prefill_sms) ** self.prefill_power
        return seconds * self.decode_factor * (132 / partition.decode_sms) ** 0.75


# Llama-3.1-8B, and Qwen3-30B-A3B in FP8, about as they were measured on an H100.
_DENSE_CURVE = {1: 5.6, 128: 6.2, 256: 7.9, 320: 9.6, 384: 10.3, 512: 12, 640: 15.6, 768: 17.6, 1024: 23, 8192: 172}
DENSE = Device(_DENSE_CURVE, 46, 0.85, decode_factor=0.59, prefill_power=1.7)
MOE = Device({1: 3, 16: 7, 64: 11, 512: 13, 1024: 16.5, 8192: 66}, 35, 1.25, decode_factor=0.73, prefill_power=1.07)
CPU = Device({1: 30, 8: 45, 512: 1500, 8192: 24_000}, 4000, 1500, graph_rows=())


@dataclass
class Reply:
    sent: float
    times: list[float] = field(default_factory=list)

    @property
    def gaps_ms(self):
        return [1000 * (later - earlier) for earlier, later in pairwise(self.times)]


class TimedScheduler:
    def __init__(self, device, target_ms, step_tokens=8192, pool_tokens=450_000, partitions=()):
        limits = SchedulerLimits(
            2**30,
            2**17,
            step_tokens,
            256,
            target_itl=target_ms and target_ms / 1000,
            mixed_graph_rows=device.graph_rows,
            partitions=partitions,
        )
        self.scheduler = Scheduler(PagePool(pool_tokens // PAGE, PAGE, 256), limits)
        self.device, self.now, self.steps = device, 0.0, []
        self._rng, self._rooms = Random(0), count(1)
        self._clients, self._main, self._lane = {}, deque(), deque()

    def send(self, prompt, new_tokens, then=None, **fields):
        """`prompt` is a length, or tokens. `then` is called with the sequence once it has ended."""
        room, reply = next(self._rooms), Reply(self.now)
        tokens = [room] * prompt if isinstance(prompt, int) else prompt
        sequence = Sequence(room, "", tokens, SamplingParams(new_tokens), age=room, **fields)
        self._clients[sequence] = reply, then
        self.scheduler.enqueue(sequence)
        return reply

    def closed_loop(self, clients, requests):
        """Returns the replies, to which each is added as its request is sent."""
        unsent, replies = deque(requests), []

        def send_next(_=None):
            if unsent:
                replies.append(self.send(*unsent.popleft(), send_next))

        for _ in range(clients):
            send_next()
        return replies

    def run(self, until=lambda: False):
        scheduler, lane = self.scheduler, self.scheduler.lane
        while self._clients and not until():
            while len(self._main) < 2 and (plan := scheduler.plan(self.now)):
                self._launch(self._main, plan)
            while lane and lane.outbox:
                self._launch(self._lane, lane.outbox.pop(0))
            stream = min(filter(None, (self._main, self._lane)), key=lambda each: each[0][0])
            self.now, seconds, plan = stream.popleft()
            self.steps.append(plan)
            scheduler.note_step(plan, seconds)
            for sequence in scheduler.process_result(StepResult([0] * len(plan)), is_lane=stream is self._lane):
                reply, then = self._clients[sequence]
                reply.times += [self.now] * (len(sequence.tokens) - sequence.prompt_length - len(reply.times))
                if sequence.finish and self._clients.pop(sequence) and then:
                    then(sequence)
        return self.now

    def _launch(self, stream, plan):
        seconds = self.device.seconds(plan) * self._rng.gauss(1, 0.02 if plan[0].partition else 0.01)
        stream.append(((stream[-1][0] if stream else self.now) + seconds, seconds, plan))


def gaps_of(replies):
    return np.array([gap for reply in replies for gap in reply.gaps_ms])


def start_streams(node, count, context, new_tokens=2000):
    streams = [node.send(context, new_tokens) for _ in range(count)]
    node.run(until=lambda: all(len(stream.times) > 100 for stream in streams))
    return streams


def prefill_rate(node, tokens, prompts=3):
    began, replies = node.now, [node.send(tokens, 1) for _ in range(prompts)]
    return prompts * tokens / (node.run(until=lambda: replies[-1].times) - began)
