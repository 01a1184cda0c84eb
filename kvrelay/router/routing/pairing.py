"""Pairing, and the circuit breaker: the choice of a decode node and a prefill node for an attempt.

A pair whose hand-offs keep failing is avoided for a while, so that not every sequence has to find that out for itself.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain, filterfalse
from operator import methodcaller
from random import Random

from kvrelay.protocol.desired_state import WeightsVersion
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import RefusalStatus
from kvrelay.router.policies import load_policy
from kvrelay.router.routing.costs import Costs
from kvrelay.router.routing.load_shedding import LoadShedder, overloaded
from kvrelay.router.routing.prefix_index import PrefixIndex
from kvrelay.router.routing.ranking import Ranking
from kvrelay.router.routing.roster import NodeRegistry, NodeView
from kvrelay.router.routing.routed_sequence import FailedPair, RoutedSequence
from kvrelay.settings import PairingPolicy

FAILURES_IN_A_ROW = 6  # failures are reported sooner than successes, so short streaks come by chance
OPEN_SECONDS = 4.0  # after which one sequence tries the pair again
_FORGET_SECONDS = 60.0


_MAX_FULL_NODES = 3  # that are asked for one sequence: the least loaded come first, so the others are full too
_MIN_LOOKUP_TOKENS = 48  # tokens; fewer add next to nothing to a step, cached or not
_SLOW_FETCH = 1 / 4  # of the time to compute a token; a faster fetch is not worth hashing each prompt for


@dataclass(slots=True)
class _Streak:
    failures: int = 0
    idle: float = 0.0  # seconds since the last failure or trial


class PairCircuitBreaker:
    """Opens for a (decode, prefill) pair of incarnations after several failures in a row, and closes on a success."""

    def __init__(self) -> None:
        self._streaks: dict[tuple[str, str], _Streak] = {}

    def is_open(self, decode: str, prefill: str) -> bool:
        streak = self._streaks.get((decode, prefill))
        return streak is not None and streak.failures >= FAILURES_IN_A_ROW and streak.idle < OPEN_SECONDS

    def tried(self, decode: str, prefill: str) -> None:
        if streak := self._streaks.get((decode, prefill)):
            streak.idle = 0

    def failed(self, decode: str, prefill: str) -> None:
        streak = self._streaks.setdefault((decode, prefill), _Streak())
        streak.failures, streak.idle = streak.failures + 1, 0

    def succeeded(self, decode: str, prefill: str) -> None:
        self._streaks.pop((decode, prefill), None)

    def tick(self) -> None:
        for streak in self._streaks.values():
            streak.idle += PROBE_SECONDS
        self._streaks = {pair: streak for pair, streak in self._streaks.items() if streak.idle < _FORGET_SECONDS}


_Candidates = Iterator[NodeView]  # the best first, and found only as they are needed: as a rule, the first will do


class LoadReservation:
    """Counts a prompt as load on its nodes from the moment it is sent, as reports and events lag behind a burst."""

    __slots__ = ("_expected", "_index", "_is_local", "_node", "_prompts", "_tokens")

    def __init__(self, index: PrefixIndex, costs: Costs, decode: NodeView, prefill: NodeView | None) -> None:
        self._index = index
        self._node = node = prefill if prefill and not costs.stays_local(decode, prefill) else decode  # that computes
        self._is_local = node is decode or node.role != "prefill"
        work = costs.work_for(node, decode)
        self._tokens, sampled = work.tokens, costs.sampled_hashes(decode)
        self._prompts = {decode: costs.tokens, node: costs.tokens - work.offered}  # as their reports may count it
        self._expected = [index.expect(each.cache, sampled) for each in self._prompts] if sampled.hashes else []
        decode.take_room(costs.tokens)
        self._count(1)

    def settle(self) -> None:
        """Releases the reservation, once the prompt has been computed or never will be."""
        self._count(-1)
        for expected in self._expected:
            self._index.settle(expected)

    def _count(self, sign: int) -> None:
        for node, tokens in self._prompts.items():
            node.own_prompt_tokens += sign * tokens
        if self._is_local:
            self._node.local_tokens += sign * self._tokens
        else:
            self._node.add_load(tokens=sign * self._tokens)


@dataclass(slots=True)
class NodePair:
    """The nodes of one attempt, on which it counts as load until `prefilled` and `ended` are called."""

    decode: NodeView
    prefill: NodeView | None
    avoids_prefill: bool  # it goes without a prefill node for another reason than that there is none
    local_below: int  # with fewer uncached tokens than this, the decode node computes the prompt itself
    reservation: LoadReservation
    weights: WeightsVersion | None  # the decode node's, which refuses the sequence if they have changed
    tokens: int  # of its prompt
    is_prefilled: bool = False

    def prefilled(self) -> None:
        if not self.is_prefilled:
            self.reservation.settle()
        self.is_prefilled = True

    def ended(self) -> None:
        self.prefilled()
        self.decode.add_load(-1)
        self.decode.free_room(self.tokens)


class Pairing:
    """Picks a sequence's decode node and prefill node: away from those that have failed it, then by the policy."""

    def __init__(
        self,
        registry: NodeRegistry,
        tokenizer: str,
        policy: PairingPolicy = "cost",
        rng: Random | None = None,
        shedder: LoadShedder | None = None,
    ) -> None:
        self.circuit_breaker, self.policy = PairCircuitBreaker(), load_policy(policy, rng or Random(0))
        self._registry, self._tokenizer = registry, tokenizer
        self.shedder, self._turn = shedder or LoadShedder(), 0

    @property
    def uses_prefix_index(self) -> bool:
        """Whether what the nodes have cached can change which of them are picked, or whether a hand-off is worth it."""
        for ranking in self._registry.rankings.values() if self.policy.reads_caches else ():
            if len(ranking.members) > 1 or ranking.rates.fetched_token > _SLOW_FETCH * ranking.rates.prefill_token:
                return True
        return False

    @property
    def has_decode_nodes(self) -> bool:
        return bool(self._registry.rankings.get(self._tokenizer))

    def page_sizes(self) -> set[int]:
        """The page sizes for which a prompt would be hashed."""
        rankings = self._registry.rankings.values() if self.uses_prefix_index else ()
        return {ranking.members[0].record.fingerprint.page_size for ranking in rankings if ranking}

    def tick(self) -> None:
        self.circuit_breaker.tick()
        self._registry.index.tick()
        for ranking in self._registry.rankings.values():
            ranking.measure()

    def is_held(self) -> bool:
        """Whether no decode node takes any sequence now, though some will again."""
        nodes = self._registry.rankings.get(self._tokenizer) or ()
        return bool(nodes) and not any(node.takes(admitted=True) for node in nodes)

    def decode_nodes(self) -> Ranking[NodeView]:
        """The decode nodes that are expected to take a sequence. If there is none, the error says why."""
        if nodes := self._registry.rankings.get(self._tokenizer):
            return nodes
        listed = [node for node in self._registry.nodes.values() if node.record.role == "decode" and not node.lost]
        decodes, reason = [node for node in listed if not node.other_model], "no decode node is ready"
        if any(node.status.state == "released" for node in decodes):
            reason += ": the cluster's memory is released"
        elif out := next((node for node in decodes if node.status.state == "out_of_service"), None):
            reason += f": {out.record.id!r} is out of service, and /cluster says why"
        elif listed and not decodes:
            reason += f": {listed[0].record.id!r} serves another model, as {listed[0].other_model}"
        raise RequestError(reason, HTTPStatus.SERVICE_UNAVAILABLE)

    def pair(self, routed: RoutedSequence, local: bool = False) -> NodePair | None:
        """Picks the nodes, or returns None if the sequence must wait.

        Without a prefill node, it is prefilled locally.
        """
        costs = Costs(
            self._registry, routed, local, len(routed.prompt) >= _MIN_LOOKUP_TOKENS and self.uses_prefix_index
        )
        decodes: _Candidates = filter(methodcaller("takes", routed.is_admitted), self._candidates(routed, costs))
        if routed.failures:
            decodes = self._suspects_last(decodes, [each.decode for each in routed.failures if not each.prefill])
        if (best := next(decodes, None)) is None:
            return None
        decodes = chain([best], decodes)
        if may_refuse := self.shedder.may_refuse(routed):
            costs = costs.with_holder(best)
            decodes = self.shedder.with_room(routed, costs, decodes)
        if (first := next(decodes, None)) is None:
            self.shedder.hold(routed, best)
            return None
        found = None if local else self._with_partner(chain([first], decodes), routed, costs)
        decode, prefill = found or (first, None)
        if may_refuse and self.shedder.would_be_late(routed, costs, decode, prefill):
            if decode is best:
                raise overloaded("too many prompts wait to be computed")
            self.shedder.hold(routed, best)
            return None
        self._turn += 1
        decode.last_turn, local_below = self._turn, 0
        if prefill is not None:
            self.circuit_breaker.tried(decode.name, prefill.name)
            prefill.last_turn, local_below = self._turn, costs.local_below(decode, prefill)
        reservation = LoadReservation(self._registry.index, costs, decode, prefill)
        decode.add_load(1)
        return NodePair(
            decode=decode,
            prefill=prefill,
            avoids_prefill=not found,
            local_below=local_below,
            reservation=reservation,
            weights=decode.status.weights,
            tokens=costs.tokens,
        )

    def _candidates(self, routed: RoutedSequence, costs: Costs) -> _Candidates:
        def fits(node: NodeView) -> bool:
            has_room = node.record.max_tokens >= len(routed.prompt) + routed.sampling.max_new_tokens
            is_alike = routed.fingerprint in (None, node.record.fingerprint) and node.computes_as(routed.weights)
            return has_room and node.has(costs.adapter) and node.applies(costs.revision) and is_alike

        def is_eligible(node: NodeView) -> bool:
            return node.name not in declined and fits(node)

        def is_willing(node: NodeView) -> bool:
            return node.takes(routed.is_admitted) and is_eligible(node)

        def may_wait(node: NodeView) -> bool:
            """Where its pages are in quarantine, it can still wait."""
            return declined.get(node.name) == RefusalStatus.QUARANTINED and fits(node)

        ranking, declined = self.decode_nodes(), routed.declined
        best = self.policy.pick(ranking, is_willing, costs)
        nodes = _if_any(filter(is_eligible, _policy_first(best, ranking))) or _if_any(filter(may_wait, ranking))
        full = list(declined.values()).count(RefusalStatus.QUEUE_FULL)
        if full >= _MAX_FULL_NODES or (full and not nodes):
            raise RequestError("the queue of every decode node is full", HTTPStatus.TOO_MANY_REQUESTS)
        if not nodes:  # a pool's prefill nodes can decode too, if no other has the room, the weights or the adapter
            spare = [node for node in self._registry.nodes.values() if node.record.prefills_for_peers and node.expected]
            nodes = _if_any(filter(is_eligible, spare)) or _if_any(filter(may_wait, spare))
        if not nodes:
            which = "decode node that has the adapter" if costs.adapter else "decode node"
            if routed.weights and not any(node.computes_as(routed.weights) for node in ranking):
                which = "decode node has the weights that began the answer, so none"
            elif not any(node.applies(costs.revision) for node in ranking):
                which = "decode node has a release that knows all of the request's options, so none"
            raise RequestError(f"no {which} can take the sequence", HTTPStatus.SERVICE_UNAVAILABLE)
        return nodes

    def _with_partner(
        self, decodes: _Candidates, routed: RoutedSequence, costs: Costs
    ) -> tuple[NodeView, NodeView | None] | None:
        """The first decode node that has a partner which can be trusted, or that has no partner at all."""
        for decode in decodes:
            if (holder := costs.holder_for(decode)) and not self.circuit_breaker.is_open(decode.name, holder.name):
                return decode, holder
            if decode.role != "decode" or not (ranking := self._registry.rankings.get(decode.record.fingerprint)):
                return decode, None
            costs.decode = decode
            best = self.policy.pick(ranking, costs.can_prefill, costs)
            alike = filter(methodcaller("can_send_kv_to", decode), _policy_first(best, ranking))
            if not (partners := _if_any(filter(costs.can_prefill, alike))):
                return decode, None
            if prefill := self._trusted(decode, partners, routed):
                return decode, prefill
        return None

    def _trusted(self, decode: NodeView, partners: _Candidates, routed: RoutedSequence) -> NodeView | None:
        if routed.failures:
            untried = (node for node in partners if FailedPair(decode.name, node.name) not in routed.failures)
            partners = self._suspects_last(untried, [each.prefill for each in routed.failures if each.prefill])
        for node in partners:
            if not self.circuit_breaker.is_open(decode.name, node.name):
                return node
        return None

    def _suspects_last(self, nodes: _Candidates, failed: list[str]) -> _Candidates:
        """Sorts by failures. A replica's count against its whole node, whose other replicas may be about to go too."""
        known = self._registry.nodes
        by_node = Counter(known[name].record.whole_node for name in failed if name in known)
        return iter(sorted(nodes, key=lambda node: (by_node[node.record.whole_node], failed.count(node.name))))


def _policy_first(best: list[NodeView], ranking: Ranking[NodeView]) -> _Candidates:
    """The policy's choices that are neither full nor late, and then the others by load."""
    preferred = dict.fromkeys(filter(ranking.is_preferred, best))
    return chain(preferred, filterfalse(preferred.__contains__, ranking))


def _if_any(nodes: _Candidates) -> _Candidates | None:
    """The same nodes, or None if there are none. It advances the iterator only by one."""
    first = next(nodes, None)
    return chain([first], nodes) if first else None
