"""Concurrent clients that check every reply against the reference and time every stream."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from itertools import pairwise
from typing import Any, Literal

import aiohttp

from chaos.live.reference import Case

_CLIENTS = 8
_UNSTREAMED_ONE_IN = 4
_ABANDONED_ONE_IN = 3  # of a conversation's later turns, which are sent twice
_ABANDON_SECONDS = 0.01, 0.03, 0.06, 0.1, 0.2  # after which the client hangs up on the first copy
_HUNG_SECONDS = 120

Verdict = Literal["right", "wrong", "failed", "shed"]


@dataclass(frozen=True, slots=True)
class CheckedReply:
    verdict: Verdict
    detail: str
    start: float
    end: float
    pause: float | None  # of a stream: its longest wait for an event, the first included
    cached_tokens: int = 0


async def send_all(url: str, cases: Iterator[Case]) -> list[CheckedReply]:
    """Sends all cases. No client retries, so every failure that the cluster lets through is seen."""
    numbered = enumerate(cases)

    async def client(session: aiohttp.ClientSession) -> list[CheckedReply]:
        replies = []
        for number, case in numbered:
            for turn in (*case.earlier, case):
                send = partial(_send, session, turn, stream=number % _UNSTREAMED_ONE_IN > 0)
                if turn.earlier and not number % _ABANDONED_ONE_IN:
                    with suppress(TimeoutError):
                        replies.append(await asyncio.wait_for(send(), _ABANDON_SECONDS[number % len(_ABANDON_SECONDS)]))
                replies.append(await send())
        return replies

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(_HUNG_SECONDS)) as session:
        each = await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))
    return [answer for answers in each for answer in answers]


def judge(events: list[dict[str, Any]], expected: list[int]) -> tuple[Verdict, str]:
    """Each event holds all tokens so far, so a token that is lost, repeated or changed shows in the first after it."""
    seen: list[int] = []
    for event in events:
        if "error" in event:
            return "failed", f"after {len(seen)} tokens: {event['error']}"
        tokens = event["output_ids"]
        if len(tokens) < len(seen) or tokens != expected[: len(tokens)]:
            return "wrong", f"{tokens} came after {len(seen)} tokens of {expected}"
        seen = tokens
    if seen != expected:
        return "wrong", f"it ended without an error after {len(seen)} of {len(expected)} tokens"
    return "right", ""


async def _send(session: aiohttp.ClientSession, case: Case, stream: bool) -> CheckedReply:
    sampling = {"max_new_tokens": len(case.answer), "temperature": 0, "ignore_eos": True}
    body = {"input_ids": case.prompt, "sampling_params": sampling, "stream": stream}
    body |= {"model": case.model, "cache_salt": case.cache_salt}
    headers = {"Authorization": f"Bearer {case.key}"} if case.key else {}
    events, times = [], [time.monotonic()]
    try:
        async with session.post("/generate", json=body, headers=headers) as response:
            if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                reply = CheckedReply("shed", await response.text(), times[0], time.monotonic(), pause=None)
                await asyncio.sleep(int(response.headers["Retry-After"]))
                return reply
            async for line in response.content:  # an unstreamed reply is one line, and has the form of an event
                if (event := line.removeprefix(b"data: ").strip()) not in (b"", b"[DONE]"):
                    events.append(json.loads(event))
                    times.append(time.monotonic())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        events.append({"error": repr(error)})
    times.append(time.monotonic())
    pause = max(later - earlier for earlier, later in pairwise(times)) if stream else None
    verdict, detail = judge(events, case.answer)
    meta: dict[str, Any] = events[-1]["meta_info"] if verdict == "right" else {"cached_tokens": 0}
    if case.is_new and meta["cached_tokens"] and meta["timings"]["attempts"] == 1:  # a retry finds its own pages
        verdict, detail = "wrong", f"{meta['cached_tokens']} tokens were cached, which only other tenants had sent"
    return CheckedReply(verdict, detail, times[0], times[-1], pause, meta["cached_tokens"])
