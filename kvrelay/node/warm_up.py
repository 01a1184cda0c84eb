"""Generations that need no peer, so that a node which registers is known to work, and has loaded its kernels."""

from kvrelay.engine.runner import Runner
from kvrelay.engine.sizing import Sizes
from kvrelay.kvcache.pool import PagePool
from kvrelay.kvcache.tail import TailPool
from kvrelay.protocol.extras import Extras, Shaping, Wanted
from kvrelay.protocol.messages import Sampling
from kvrelay.scheduler.limits import Limits
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


def new_pool(sizes: Sizes) -> PagePool:
    tails = TailPool(sizes.tail_pages, sizes.tail) if sizes.tail else None
    return PagePool(sizes.pages, sizes.page_size, sizes.slots, tails)


def warm_up(runner: Runner, sizes: Sizes, limits: Limits) -> None:
    """Runs two short generations, so that a node which registers is known to work and has loaded its kernels.

    They have a pool and a scheduler of their own, so they leave no cached page and move no counter.
    """
    scheduler = Scheduler(new_pool(sizes), limits)
    length, generates = min(4, limits.max_tokens // 2), limits.head == "tokens"
    sampling = Sampling(length * generates, temperature=1.0, top_p=0.9, stop_ids=frozenset([0]))
    shaping = Shaping(repetition_penalty=1.1, min_new_tokens=length)
    wanted = Wanted(logprobs=True, prompt_from=1 if generates else None, top=1, ids=[0], states_from=0)
    for extras in (None, Extras(length, shaping, wanted=wanted)):
        scheduler.waiting.append(Sequence(1, "", [0] * length, sampling, age=0, extras=extras))
    while True:
        if chores := scheduler.chores():
            scheduler.digest(runner.do(chores).result())
        elif plan := scheduler.plan():
            scheduler.digest(runner.launch(plan).result())
        else:
            return
