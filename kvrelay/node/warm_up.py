"""A generation that needs no peer, so that a node which registers is known to work."""

from kvrelay.engine.runner import Runner
from kvrelay.kvcache.pool import PagePool
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.scheduler import Limits, Scheduler
from kvrelay.scheduler.sequence import Sequence


def warm_up(runner: Runner, pages: int, page_size: int, limits: Limits) -> None:
    """It has a scheduler of its own, so it leaves no cached page and moves no counter."""
    scheduler = Scheduler(PagePool(pages, page_size, slots=1), limits)
    length = min(4, limits.max_tokens // 2)
    scheduler.waiting.append(Sequence(1, "", [0] * length, Sampling(length, temperature=1.0, top_p=0.9), age=0))
    while plan := scheduler.plan():
        scheduler.digest(runner.launch(plan).result())
