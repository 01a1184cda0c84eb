"""Fair sharing and preemption victims: how requests of one priority divide a node's slots, pages and queue.

A sequence's *share* is the fraction of the node that it takes, of whatever is scarcest. Its *offset* is the share that
its request has before it, so each request's first sequence has the offset 0. Three rules use these:

- A sequence with a low offset goes ahead of those with a high one.
- If it finds no memory, it preempts running sequences with a higher offset. No request loses its first sequence so.
- A request that has had a quantum of the node goes to the back of the queue, so that short sequences take turns too.

With one sequence in each request, or with only one request, the queue stays in order of arrival.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import inf

from kvrelay.kvcache.pool import PagePool
from kvrelay.scheduler.sequence import Sequence, precedence

# Requests with several sequences leave each other this share. Under overload their samples then still run together,
# and share their prompt's pages.
_QUANTUM = 1 / 8
_MARGIN = 1.125  # by which a victim's offset must be higher, so that two growing requests do not preempt each other
# Reordering holds up the step loop for a few µs for each sequence, so a long queue is reordered less often.
_MIN_REORDER_SECONDS, _MAX_REORDER_SECONDS, _REORDER_SECONDS_PER_SEQUENCE = 0.1, 0.5, 1e-4
MAX_OVERFLOW = 4  # times a queue's capacity. It takes about 30 requests, each as large as its share, to get there.


@dataclass(slots=True)
class _QueuePlace:
    """A waiting request's place in the queue."""

    place: float  # compared with the ages of sequences
    demand: float  # the share that it was waiting for when it took this place


class FairShare:
    def __init__(self, pool: PagePool, reservation: Callable[[Sequence], int]) -> None:
        """`reservation` gives the tokens that a waiting sequence will reserve."""
        self._pool, self._reservation = pool, reservation
        self._places: dict[int, _QueuePlace] = {}  # by request
        self._reordered_at, self._period = -inf, _MIN_REORDER_SECONDS
        self._share_of = cache(lambda pages: pool.share_taken_by([pages]))

    def is_due(self, now: float) -> bool:
        """True once in each period."""
        if now < self._reordered_at + self._period:
            return False
        self._reordered_at, self._period = now, _MIN_REORDER_SECONDS
        return True

    def reorder(self, allocated: list[Sequence], waiting: list[Sequence]) -> bool:
        """Sets what `queue_order` reads of the waiting sequences. Returns whether the queues need sorting."""
        requests = len({sequence.request for sequence in allocated + waiting})
        are_all_single = requests == len(allocated) + len(waiting)
        if requests <= 1 or are_all_single:
            reordered = [sequence for sequence in waiting if sequence.offset or sequence.preempt_above is not None]
            for sequence in reordered:
                sequence.offset, sequence.preempt_above = 0.0, None
            return bool(reordered)
        period = (len(allocated) + len(waiting)) * _REORDER_SECONDS_PER_SEQUENCE
        self._period = min(max(period, _MIN_REORDER_SECONDS), _MAX_REORDER_SECONDS)
        held = {request: sum(self._shares(group)) for request, group in _by_request(allocated).items()}
        preemptible = sorted(self._preemptible(allocated), key=_retraction_order)
        highest = {sequence.priority: offset for offset, sequence in preemptible}
        available_to = {
            own: max((offset for priority, offset in highest.items() if priority <= own), default=0)
            for own in {sequence.priority for sequence in waiting}
        }
        levels: dict[int, float] = {}  # by priority: the lowest offset from which a waiting sequence would preempt
        newest, turns = max((sequence.age for sequence in waiting), default=0), {}
        for request, group in _by_request(waiting).items():
            first, shares, held_share = group[0], self._shares(group), held.get(request, 0.0)
            turns[request] = turn = self._place_of(first, sum(shares), newest)
            floor = (
                min(held_share + self._full_demand(group), _QUANTUM)
                if held_share or first.siblings or len(group) > 1
                else 0
            )
            available = available_to[first.priority]
            for sequence, offset in zip(group, accumulate(shares, initial=held_share), strict=False):
                threshold = max(offset * _MARGIN, floor)
                sequence.offset, sequence.place = offset, turn.place
                sequence.preempt_above = threshold if threshold < available else None
                levels[first.priority] = min(threshold, levels.get(first.priority, threshold))
        for sequence in waiting:
            if sequence.offset <= levels[sequence.priority]:  # nobody would preempt it, so it keeps its place
                sequence.offset = 0.0
        self._places = turns
        return True

    def victims(self, running: list[Sequence], claimant: Sequence) -> list[Sequence]:
        """The sequences that a waiting one may preempt, in the order in which they should be preempted."""
        if claimant.preempt_above is None:
            return []
        candidates = sorted(self._preemptible(running), key=_retraction_order, reverse=True)
        return [
            each
            for offset, each in candidates
            if offset > claimant.preempt_above and each.priority <= claimant.priority
        ]

    def first_to_retract(self, running: list[Sequence]) -> Sequence:
        """The victim when the pool is full: at the lowest priority, the last sequence of the request that has most."""
        return max(self._offsets(running), key=_retraction_order)[1]

    def _preemptible(self, sequences: list[Sequence]) -> list[tuple[float, Sequence]]:
        """The sequences that are decoding, with their offsets.

        A prefill is spared, so every admission gains a token.
        """
        return [
            (offset, sequence)
            for offset, sequence in self._offsets(sequences)
            if offset and sequence.prompt_length < len(sequence.tokens) <= sequence.num_computed + 1
        ]

    def _offsets(self, sequences: list[Sequence]) -> list[tuple[float, Sequence]]:
        groups = _by_request(sequences).values()
        return [pair for each in groups for pair in zip(accumulate(self._shares(each), initial=0), each, strict=False)]

    def _shares(self, group: list[Sequence]) -> list[float]:
        """Each sequence's share. Choices of one prompt have the same age, and the first pays for the prompt's pages."""
        pool, shares, last_age = self._pool, [], None
        for sequence in group:
            pages = (
                len(sequence.allocation.pages) if sequence.allocation else pool.pages_for(self._reservation(sequence))
            )
            shared = sequence.prompt_length // pool.page_size if sequence.age == last_age else 0
            shares.append(self._share_of(pages - shared))
            last_age = sequence.age
        return shares

    def _full_demand(self, group: list[Sequence]) -> float:
        """The share that the sequences and their samples could grow to, counted until it passes a quantum."""
        pool, demand = self._pool, 0.0
        for sequence in group:
            of_sample = self._share_of(pool.pages_for(sequence.sampling.max_new_tokens) + 1)
            demand += self._share_of(pool.pages_for(sequence.max_kv_length)) + len(sequence.siblings) * of_sample
            if demand >= _QUANTUM:
                break
        return demand

    def _place_of(self, first: Sequence, demand: float, newest: int) -> _QueuePlace:
        turn = self._places.get(first.request) or _QueuePlace(first.place, demand)
        if turn.demand - demand >= _QUANTUM:
            return _QueuePlace(newest + 0.5, demand)
        return _QueuePlace(turn.place, max(turn.demand, demand))


def has_room_in_queue(newcomer: Sequence, sequences: Iterable[Sequence], capacity: int) -> bool:
    """Whether a full queue takes a sequence anyway, because it would fit if no other request had more than its own.

    Requests of a higher priority count in full. Nothing that is in the queue has to make way, so the queue overflows.
    """
    counts = Counter((sequence.priority, sequence.request) for sequence in sequences)
    own = counts[newcomer.priority, newcomer.request]
    evened = sum(n if priority > newcomer.priority else min(n, own) for (priority, _), n in counts.items())
    return evened <= capacity and counts.total() <= MAX_OVERFLOW * capacity


def _by_request(sequences: list[Sequence]) -> dict[int, list[Sequence]]:
    groups: defaultdict[int, list[Sequence]] = defaultdict(list)
    for sequence in sorted(sequences, key=precedence):
        groups[sequence.request].append(sequence)
    return groups


def _retraction_order(pair: tuple[float, Sequence]) -> tuple[int, float, tuple[int, bool, int]]:
    offset, sequence = pair
    return -sequence.priority, offset, precedence(sequence)
