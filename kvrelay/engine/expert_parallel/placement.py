"""Expert placement: which expert each slot of each rank holds, and the plan that evens out the ranks' loads (EPLB).

A placement is [ranks, slots]. There are at least as many slots as experts, and an expert with several copies has its
tokens divided among them. Every rank computes the same plan by itself, so all arithmetic is in integers.
"""

import numpy as np
from numpy.typing import NDArray

Placement = NDArray[np.int64]
Loads = NDArray[np.int64]  # [experts], in tokens

ROUTE_COLUMNS = 64  # of a table of routes; consecutive rows of a step take consecutive columns

_SCALE = 840  # of a copy's load, so that dividing by a number of copies loses little
_NEVER = np.iinfo(np.int64).max


def initial_placement(experts: int, ranks: int, slots: int) -> Placement:
    """Consecutive experts on each rank. A spare slot has a copy of the next rank's first expert, and so on."""
    return (np.arange(ranks)[:, None] * experts // ranks + np.arange(slots)) % experts


def routes(placement: Placement, first_copy: int) -> NDArray[np.int64]:
    """[experts, ROUTE_COLUMNS]: each expert's slots in turn, from its `first_copy` on, numbered through all ranks."""
    copies = np.bincount(placement.ravel())[:, None]
    starts = copies.cumsum(0) - copies
    by_expert = placement.ravel().argsort(kind="stable")
    table: NDArray[np.int64] = by_expert[starts + (first_copy + np.arange(ROUTE_COLUMNS)) % copies]
    return table


def imbalance(placement: Placement, loads: Loads) -> float:
    """The busiest rank's load, as a multiple of the mean. An MoE layer takes as long as that rank does."""
    totals = (loads * _SCALE // np.bincount(placement.ravel()))[placement].sum(1)
    return int(totals.max()) * len(totals) / int(totals.sum()) if totals.any() else 1.0


def rebalanced(placement: Placement, loads: Loads) -> Placement:
    """A placement for these loads. It starts from the present one, so that few experts have to move."""
    copies = _count_copies(loads, placement)
    shares = loads * _SCALE // copies
    return _swap_until_even(_with_copies(placement, copies, shares), shares)


def _count_copies(loads: Loads, placement: Placement) -> NDArray[np.int64]:
    """Gives each spare slot to the expert whose copies are the busiest, up to one copy for each rank."""
    copies = np.ones_like(loads)
    for _ in range(placement.size - len(loads)):
        copies[np.where(copies < len(placement), loads * _SCALE // copies, -1).argmax()] += 1
    return copies


def _with_copies(placement: Placement, copies: NDArray[np.int64], shares: Loads) -> Placement:
    """Replaces each surplus copy with a missing one: the busiest first, on the least loaded rank that lacks it."""
    placement, surplus = placement.copy(), np.bincount(placement.ravel()) - copies
    busiest_first = np.argsort(-shares, kind="stable")
    for expert in busiest_first.repeat((-surplus[busiest_first]).clip(0)):
        totals = shares[placement].sum(1)
        costs = totals + totals.sum() * (placement == expert).any(1)
        slot = np.where(surplus[placement] > 0, costs[:, None], _NEVER).argmin()
        surplus[placement.flat[slot]] -= 1
        placement.flat[slot] = expert
    return placement


def _swap_until_even(placement: Placement, shares: Loads) -> Placement:
    """Swaps an expert of the busiest rank with the one that helps most, for as long as that gains 0.5%."""
    for _ in range(placement.size):
        held = shares[placement]
        totals = held.sum(1)
        top = totals.argmax()
        moved = held[top][:, None, None] - held  # [the busiest rank's slots, ranks, slots]
        is_equal = placement[top][:, None, None] == placement
        would_repeat = is_equal.any(2, keepdims=True) | is_equal.any(0)
        peaks = np.where(would_repeat, _NEVER, np.maximum(totals[top] - moved, totals[:, None] + moved))
        if peaks.min() >= totals[top] - totals[top] // 200:
            break
        own, rank, slot = np.unravel_index(peaks.argmin(), peaks.shape)
        placement[top, own], placement[rank, slot] = placement[rank, slot], placement[top, own]
    return placement
