"""Decides when a node has lost too much to quarantine to go on."""

import numpy as np

from kvrelay.kvcache.pool import Holding
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import Sequence


def why_spent(stuck: list[Holding], waiting: list[Sequence], scheduler: Scheduler, limit: float) -> str | None:
    if not stuck:
        return None
    pool = scheduler.pool
    pages = len(np.unique(np.concatenate([holding.pages for holding in stuck])))
    loss = f"{pages} of {pool.pages} pages and {len(stuck)} of {pool.slots} slots are stuck in quarantine"
    if max(pages / pool.pages, len(stuck) / pool.slots) > limit:
        return f"{loss}, which is over --quarantine-limit"
    left = pool.pages - pages if len(stuck) < pool.slots else 0
    if any(pool.pages_for(scheduler.reservation(sequence)) > left for sequence in waiting):
        return f"{loss}, and a sequence waits for them"
    return None
