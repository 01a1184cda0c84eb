"""Multi-turn traffic: each request is a conversation's history as text, with the server's own replies in it."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay.bench.client import BodyBuilder, LoadClient, StreamRecorder, TargetServer, connect, random_words
from kvrelay.bench.datasets import TraceRequest
from kvrelay.bench.results import LoadSummary
from kvrelay.bench.settings import SloTargets


@dataclass(frozen=True, slots=True)
class Traffic:
    """Conversations that take turns in rotation. Lengths are in tokens, and a pair is a range to draw from."""

    conversations: int
    concurrency: int
    turns: int
    new_input: tuple[int, int]  # what each turn adds to the history
    output: tuple[int, int]
    opening: int = 0  # the history before the first turn, such as a system prompt
    teams: int | None = None  # how many different openings there are, if not one for each conversation

    def turn_lengths(self) -> list[list[tuple[int, int]]]:
        """Each conversation's turns, as new input and output. They are the same in every run."""
        rng = random.Random(0)
        return [
            [(rng.randint(*self.new_input), rng.randint(*self.output)) for _ in range(self.turns)]
            for _ in range(self.conversations)
        ]

    def last_requests(self) -> list[tuple[int, int]]:
        """The prompt and output tokens of each conversation's longest request."""
        return [(self.opening + sum(map(sum, turns)) - turns[-1][1], turns[-1][1]) for turns in self.turn_lengths()]


@dataclass(slots=True)
class _Conversation:
    history: str
    turns: deque[tuple[str, int]]  # those to come: the new text, and the tokens to ask for


async def measure_traffic(
    server: TargetServer, fields: dict[str, Any], name: str, traffic: Traffic, repeats: int, targets: SloTargets
) -> tuple[list[float], LoadSummary]:
    """The seconds of each run on fresh text, and a summary of all runs together. `fields` are added to each body."""
    bodies, rng = BodyBuilder("text", server.vocab_size, fields, (0,)), np.random.default_rng()
    runs = [_write_conversations(traffic, rng) for _ in range(repeats)]
    seconds: list[float] = []
    streams: list[StreamRecorder] = []
    async with connect(server, bodies.route) as client:
        for waiting in runs:
            started = client.now()
            await asyncio.gather(*(_take_turns(client, bodies, waiting, streams) for _ in range(traffic.concurrency)))
            seconds.append((client.now() - started) / 1000)
        return seconds, client.summarize(targets, None, {name: streams})[0]


def _write_conversations(traffic: Traffic, rng: np.random.Generator) -> deque[_Conversation]:
    openings = [random_words(rng, traffic.opening) for _ in range(traffic.teams or traffic.conversations)]
    return deque(
        _Conversation(openings[number % len(openings)], deque((random_words(rng, new), out) for new, out in turns))
        for number, turns in enumerate(traffic.turn_lengths())
    )


async def _take_turns(
    client: LoadClient, bodies: BodyBuilder, waiting: deque[_Conversation], streams: list[StreamRecorder]
) -> None:
    """One client, which always continues the conversation that has waited longest."""
    while waiting:
        conversation = waiting.popleft()
        text, output_tokens = conversation.turns.popleft()
        prompt, stream = conversation.history + text, StreamRecorder(output_tokens, keep_text=True)
        await client.send(bodies(TraceRequest(0, output_tokens, text=prompt)), stream)
        stream.check_whole()
        streams.append(stream)
        conversation.history = prompt + "".join(stream.text)
        if conversation.turns:
            waiting.append(conversation)
