"""Fair sharing and preemption victims: how requests of one priority divide a node's slots, pages and queue.

A sequence's *share* is the fraction of the node that it takes, of whatever is scarcest. Its *offset* is the share that
its request has before it, so each request's first sequence has the offset 0. Three rules use these:

- A sequence with a low offset goes ahead of those with a high one.
- If it finds no memory, it preempts running sequences with a higher offset. No request loses its first sequence so.
- A request that has had a quantum of the node goes to the back of the queue, so that short sequences take turns too.

With one sequence in each request, or with only one request, the queue stays in order of arrival.

While a node has the sequences of several tenants, the first two rules hold between tenants in place of requests. An
offset is then the share that the tenant has before the sequence, divided by the tenant's weight, and the tenant's
requests take turns in that order. `PrefillShare` divides the steps' token budget between them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import inf
from operator import attrgetter

from kvrelay.kvcache.pool import PagePool
from kvrelay.scheduler.prefill_share import PrefillShare, tenant_of, weight_of
from kvrelay.scheduler.sequence import Sequence, precedence

# Requests with several sequences leave each other this share. Under overload their samples then still run together,
# and share their prompt's pages.
_QUANTUM = 1 / 8
_MARGIN = 1.125  # by which a victim's offset must be higher, so that two growing requests do not preempt each other
# Reordering holds up the step loop for a few µs for each sequence, so a long queue is reordered less often.
_MIN_REORDER_SECONDS, _MAX_REORDER_SECONDS, _REORDER_SECONDS_PER_SEQUENCE = 0.1, 0.5, 1e-4
_URGENT_SPEEDUP = 5  # for a tenant's first waiting sequence, which must not sit behind another tenant's flood
_TENANT_HANDOFFS = 3 / 8  # of a decode node, so that another tenant finds room in the half that one prefill node gets
MAX_OVERFLOW = 4  # times a queue's capacity. It takes about 30 requests, each as large as its share, to get there.

_Claim = tuple[Sequence, float, float]  # a waiting sequence, its offset, and the offset above which it would preempt


@dataclass(slots=True)
class _QueuePlace:
    """A waiting request's place in the queue."""

    place: float  # compared with the ages of sequences
    demand: float  # the share that it was waiting for when it took this place


class FairShare:
    def __init__(self, pool: PagePool, reservation: Callable[[Sequence], int], step_tokens: int) -> None:
        """`reservation` gives the tokens that a waiting sequence will reserve."""
        self._pool, self._reservation = pool, reservation
        self._places: dict[int, _QueuePlace] = {}  # by request
        self._reordered_at, self._period = -inf, _MIN_REORDER_SECONDS
        self._share_of = cache(lambda pages: pool.share_taken_by([pages]))
        self.prefill = PrefillShare(step_tokens)
        self._tenants_compete, self._sequences = False, 0  # as of the last reordering
        self._last_queued: dict[str, Sequence] = {}  # by tenant

    def note_queued(self, sequence: Sequence) -> None:
        """Call it before a sequence joins a queue, as the next reordering may be a while away."""
        if not (tenant := tenant_of(sequence)):
            return
        last, self._last_queued[tenant] = self._last_queued.get(tenant), sequence
        if not (last and _is_waiting(last)):
            self._period = min(self._period, self._sequences * _REORDER_SECONDS_PER_SEQUENCE / _URGENT_SPEEDUP)
        elif self._tenants_compete:
            sequence.offset = max(sequence.offset, last.offset)

    def is_due(self, now: float) -> bool:
        """True once in each period."""
        if now < self._reordered_at + self._period:
            return False
        self._reordered_at, self._period = now, _MIN_REORDER_SECONDS
        self.prefill.decay(now)
        return True

    def reorder(self, allocated: list[Sequence], waiting: list[Sequence]) -> bool:
        """Sets what `queue_order` reads of the waiting sequences. Returns whether the queues need sorting."""
        self._last_queued = {tenant: last for tenant, last in self._last_queued.items() if _is_waiting(last)}
        self._sequences = len(allocated) + len(waiting)
        self._tenants_compete = len({*map(tenant_of, allocated + waiting)}) > 1
        requests = len({sequence.request for sequence in allocated + waiting})
        if not self._tenants_compete and (requests <= 1 or requests == self._sequences):
            reordered = [sequence for sequence in waiting if sequence.offset or sequence.preempt_above is not None]
            for sequence in reordered:
                sequence.offset, sequence.preempt_above = 0.0, None
            return bool(reordered)
        if not waiting:
            self._places = {}
            return False
        period = self._sequences * _REORDER_SECONDS_PER_SEQUENCE
        self._period = min(max(period, _MIN_REORDER_SECONDS), _MAX_REORDER_SECONDS)
        preemptible = sorted(self._preemptible(allocated), key=_retraction_order)
        highest = {sequence.priority: offset for offset, sequence in preemptible}
        available_to = {
            own: max((offset for priority, offset in highest.items() if priority <= own), default=0)
            for own in {sequence.priority for sequence in waiting}
        }
        levels: dict[int, float] = {}  # by priority: the lowest offset from which a waiting sequence would preempt
        claims = self._claims_of_tenants if self._tenants_compete else self._claims_of_requests
        for sequence, offset, threshold in claims(allocated, waiting):
            sequence.offset = offset
            sequence.preempt_above = threshold if threshold < available_to[sequence.priority] else None
            levels[sequence.priority] = min(threshold, levels.get(sequence.priority, threshold))
        for sequence in waiting:
            if sequence.offset <= levels[sequence.priority]:  # nobody would preempt it, so it keeps its place
                sequence.offset = 0.0
        return True

    def _claims_of_requests(self, allocated: list[Sequence], waiting: list[Sequence]) -> Iterator[_Claim]:
        """Also gives each request its place in the queue."""
        held, newest, turns = self._held_by_request(allocated), max(sequence.age for sequence in waiting), {}
        for request, group in _by_request(waiting).items():
            first, shares, held_share = group[0], self._shares(group), held.get(request, 0.0)
            turns[request] = turn = self._place_of(first, sum(shares), newest)
            floor = (
                min(held_share + self._full_demand(group), _QUANTUM)
                if held_share or first.siblings or len(group) > 1
                else 0
            )
            for sequence, offset in zip(group, accumulate(shares, initial=held_share), strict=False):
                sequence.place = turn.place
                yield sequence, offset, max(offset * _MARGIN, floor)
        self._places = turns

    def _claims_of_tenants(self, allocated: list[Sequence], waiting: list[Sequence]) -> Iterator[_Claim]:
        held = defaultdict[str, float](float)
        self._tenant_offsets(allocated, {}, held)
        for offset, sequence in self._tenant_offsets(waiting, self._held_by_request(allocated), held):
            yield sequence, offset, offset * _MARGIN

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

    def by_offset(self, decoding: list[Sequence]) -> list[Sequence]:
        """The order for a step that cannot take all decodes, so that a batch does not keep out a later request."""
        return [sequence for _, sequence in sorted(self._offsets(decoding), key=_retraction_order)]

    def may_hand_off(self, sequence: Sequence, under_way: list[Sequence]) -> bool:
        """Whether a sequence's tenant may have it join the hand-offs that one prefill node has `under_way`."""
        if not (tenant := tenant_of(sequence)):
            return True
        own = [len(each.allocation.pages) for each in under_way if each.allocation and tenant_of(each) == tenant]
        pages = self._pool.pages_for(self._reservation(sequence))
        return not own or self._pool.share_taken_by([*own, pages]) <= _TENANT_HANDOFFS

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
        if self._tenants_compete:
            return self._tenant_offsets(sequences, {}, defaultdict(float))
        groups = _by_request(sequences).values()
        return [pair for each in groups for pair in zip(accumulate(self._shares(each), initial=0), each, strict=False)]

    def _tenant_offsets(
        self, sequences: list[Sequence], of_requests: dict[int, float], of_tenants: defaultdict[str, float]
    ) -> list[tuple[float, Sequence]]:
        """The offsets after the shares that requests and tenants hold already. Adds these sequences to `of_tenants`."""
        turns: list[tuple[float, float, Sequence]] = []
        for request, group in _by_request(sequences).items():
            shares = self._shares(group)
            turns += zip(accumulate(shares, initial=of_requests.get(request, 0.0)), shares, group, strict=False)
        turns.sort(key=lambda turn: (-turn[2].priority, turn[0]))  # stable, so equals stay in their order of precedence
        offsets = []
        for _, share, sequence in turns:
            offsets.append((of_tenants[tenant := tenant_of(sequence)], sequence))
            of_tenants[tenant] += share / weight_of(sequence)
        return offsets

    def _held_by_request(self, allocated: list[Sequence]) -> dict[int, float]:
        return {request: sum(self._shares(group)) for request, group in _by_request(allocated).items()}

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
    If it has several tenants, they count in place of requests.
    """
    sequences = [*sequences]
    tenants_compete = tenant_of(newcomer) and len({*map(tenant_of, sequences)}) > 1
    owner_of: Callable[[Sequence], object] = tenant_of if tenants_compete else attrgetter("request")
    counts = Counter((sequence.priority, owner_of(sequence)) for sequence in sequences)
    own = counts[newcomer.priority, owner_of(newcomer)]
    evened = sum(n if priority > newcomer.priority else min(n, own) for (priority, _), n in counts.items())
    return evened <= capacity and counts.total() <= MAX_OVERFLOW * capacity


def _is_waiting(sequence: Sequence) -> bool:
    return not (sequence.allocation or sequence.ended)


def _by_request(sequences: list[Sequence]) -> dict[int, list[Sequence]]:
    groups: defaultdict[int, list[Sequence]] = defaultdict(list)
    for sequence in sorted(sequences, key=precedence):
        groups[sequence.request].append(sequence)
    return groups


def _retraction_order(pair: tuple[float, Sequence]) -> tuple[int, float, tuple[int, bool, int]]:
    offset, sequence = pair
    return -sequence.priority, offset, precedence(sequence)
