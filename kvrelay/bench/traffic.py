"""Ages a page pool as hours of chat traffic would, with the real allocator and prefix cache."""

import heapq
import random

from kvrelay.kvcache.holding import Holding
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.directory import RoleName
from kvrelay.protocol.keys import Chain

_BUSY_SHARE = {"prefill": 0.15, "decode": 0.6}  # of the pool, held by sequences that are under way


def age(pool: PagePool, role: RoleName, reserved_tokens: int, seed: int = 0) -> None:
    """Fragments a page pool as hours of chat traffic would, with the real allocator and prefix cache.

    The pool's contents are replaced twenty times, and it is left busy. Prompts add 100 to 4,096 tokens and answers 100
    to 1,024. A third of the prompts continue a recent conversation.
    """
    rng, busy = random.Random(seed), pool.capacity * _BUSY_SHARE[role]
    running: list[tuple[int, int, Holding, list[int]]] = []  # a heap, by the step in which each ends
    conversations: list[list[int]] = []
    now = added = 0
    while added < 20 * pool.capacity:
        history = rng.choice(conversations[-32:]) if conversations and rng.random() < 1 / 3 else []
        name, new, answer = len(conversations), rng.randint(100, 4096), rng.randint(100, 1024)
        prompt = (history if len(history) < busy / 2 else []) + [name] * new
        conversations.append(prompt + [name] * answer)
        added += new
        decoded = answer if role == "decode" else 0
        while running and sum(len(entry[3]) for entry in running) + len(prompt) + decoded > busy:
            now, _, finished, tokens = heapq.heappop(running)
            grew = pool.grow(finished, len(tokens))
            pool.share(finished, len(tokens) if grew else 0)
            pool.release(finished)
        if holding := pool.reserve(
            Chain(conversations[-1], pool.page_size), len(prompt), len(prompt) + min(decoded, reserved_tokens)
        ):
            pool.share(holding, len(prompt))
            heapq.heappush(running, (now + decoded, name, holding, prompt + [name] * decoded))
