"""A scheduler on virtual time, with two steps in flight as in the step loop, and clients that wait for its tokens."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count, pairwise
from random import Random

import numpy as np

from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.graph_rows import mixed_graph_rows
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import SchedulerLimits, Sequence
from kvrelay.scheduler.step import StepResult
from kvrelay.scheduler.step_cost import StepWork

PAGE = 64
GRAPH_ROWS = mixed_graph_rows(8192, has_long_graphs=True)


@dataclass
class Device:
    """Milliseconds by rows, and nanoseconds for each token of context and each query-key pair."""

    curve: dict[int, float]
    context: float
    pair: float
    graph_rows: tuple[int, ...] = GRAPH_ROWS

    def seconds(self, plan):
        work = StepWork.of((span.start, len(span.tokens)) for span in plan)
        rows = min((rows for rows in self.graph_rows if rows >= work.rows), default=work.rows)
        gemms = np.interp(rows, [*self.curve], [*self.curve.values()])
        return gemms / 1e3 + (work.context * self.context + work.pairs * self.pair) / 1e9


# Llama-3.1-8B, and Qwen3-30B-A3B in FP8, about as they were measured on an H100.
_DENSE_CURVE = {1: 5.6, 128: 6.2, 256: 7.9, 320: 9.6, 384: 10.3, 512: 12, 640: 15.6, 768: 17.6, 1024: 23, 8192: 172}
DENSE = Device(_DENSE_CURVE, 46, 0.85)
MOE = Device({1: 3, 16: 7, 64: 11, 512: 13, 1024: 16.5, 8192: 66}, 35, 1.25)
CPU = Device({1: 30, 8: 45, 512: 1500, 8192: 24_000}, 4000, 1500, graph_rows=())


@dataclass
class Reply:
    sent: float
    times: list[float] = field(default_factory=list)

    @property
    def gaps_ms(self):
        return [1000 * (later - earlier) for earlier, later in pairwise(self.times)]


class TimedScheduler:
    def __init__(self, device, target_ms, step_tokens=8192, pool_tokens=450_000, spread_steps=1):
        limits = SchedulerLimits(
            2**30,
            2**17,
            step_tokens,
            256,
            target_itl=target_ms and target_ms / 1000,
            mixed_graph_rows=device.graph_rows,
            spread_steps=spread_steps,
        )
        self.scheduler = Scheduler(PagePool(pool_tokens // PAGE, PAGE, 256), limits)
        self.device, self.now, self.steps = device, 0.0, []
        self._rng, self._rooms = Random(0), count(1)
        self._clients, self._in_flight = {}, deque()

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
        scheduler, in_flight = self.scheduler, self._in_flight
        while self._clients and not until():
            while len(in_flight) < 2 and (plan := scheduler.plan(self.now)):
                in_flight.append(plan)
            self.steps.append(plan := in_flight.popleft())
            seconds = self.device.seconds(plan) * self._rng.gauss(1, 0.01)
            self.now += seconds
            scheduler.note_step(plan, seconds)
            for sequence in scheduler.process_result(StepResult([0] * len(plan))):
                reply, then = self._clients[sequence]
                reply.times += [self.now] * (len(sequence.tokens) - sequence.prompt_length - len(reply.times))
                if sequence.finish and self._clients.pop(sequence) and then:
                    then(sequence)
        return self.now


def gaps_of(replies):
    return np.array([gap for reply in replies for gap in reply.gaps_ms])


def start_streams(node, count, context, new_tokens=2000):
    streams = [node.send(context, new_tokens) for _ in range(count)]
    node.run(until=lambda: all(len(stream.times) > 100 for stream in streams))
    return streams


def prefill_rate(node, tokens, prompts=3):
    began, replies = node.now, [node.send(tokens, 1) for _ in range(prompts)]
    return prompts * tokens / (node.run(until=lambda: replies[-1].times) - began)
