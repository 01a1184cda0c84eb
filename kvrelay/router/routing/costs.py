"""The routing cost model: what a sequence would cost on each node, in seconds of its own TTFT and of others' delay."""

from collections.abc import Callable
from copy import copy
from math import ceil
from typing import NamedTuple

from kvrelay.protocol.directory import Fingerprint
from kvrelay.protocol.stats import is_next_turn
from kvrelay.router.routing.prefix_index import NO_HASHES, Overlap, SampledHashes
from kvrelay.router.routing.ranking import Ranking, Rates
from kvrelay.router.routing.roster import NodeRegistry, NodeView
from kvrelay.router.routing.routed_sequence import RoutedSequence

Fits = Callable[[NodeView], bool]

# Until they are measured: seconds for a step and for a computed token, and the rest as shares of the latter.
_STEP, _TOKEN, _HOST, _STORAGE, _SENT = 0.01, 1e-4, 0.1, 0.3, 0.05

WORK_WEIGHT = 4.0  # a prefill or a fetch also delays those behind it, and its pages push others out of the cache
_STEPS_TO_TURN_OVER = 256  # in which a decode node's sequences are taken to give all their pages back
_ROW_TOKENS = 256  # of context, which add as much to a decode step as one more row does
_LEAST_LOADED = 8  # decode nodes that are priced at most, in search of one that has the pages


class PromptWork(NamedTuple):
    """What a node has left to do for a prompt."""

    tokens: int  # that it has in no tier, and cannot fetch
    loading: float  # seconds, for those in its lower tiers, or to fetch them
    offered: int = 0  # tokens that the decode node would send it, if it lacked them
    is_fetched: bool = False


class Costs:
    """The costs of one attempt.

    Without `uses_index`, the prompt is not hashed, and no node is taken to have any of it.
    """

    def __init__(self, registry: NodeRegistry, routed: RoutedSequence, local: bool, uses_index: bool) -> None:
        self.tokens = len(routed.prompt) + len(routed.delivered)
        self.adapter = routed.options.adapter if routed.options else ""
        self.revision = routed.options.revision if routed.options else 0
        self.decode: NodeView | None = None  # the node for which a policy is to pick a prefill node, once it is chosen
        self._registry, self._routed, self._local, self._uses_index = registry, routed, local, uses_index
        self._holder: NodeView | None = None  # only in a copy that `with_holder` has made
        self._sampled: dict[int, SampledHashes] = {}  # by page size
        self._overlaps: dict[NodeView, Overlap] = {}
        self._own_work: dict[NodeView, PromptWork] = {}
        self._prefills: dict[Fingerprint, list[NodeView]] = {}

    def with_holder(self, node: NodeView) -> "Costs":
        """The costs if this node prefills for whichever other node decodes, which moves the conversation there.

        They are unchanged unless the node has the conversation, and can compute this turn of it and hand it off.
        """
        may_hand_off = node.record.prefills_for_peers and not (self._local or self._routed.failures)
        if not (may_hand_off and self.is_next_turn_on(node) and self.can_prefill(node)):
            return self
        costs = copy(self)
        costs._holder = node
        return costs

    def cheapest(self, ranking: Ranking[NodeView], fits: Fits) -> list[NodeView]:
        """For policies: the nodes that are worth pricing, the cheapest first."""
        if self.decode:
            return self._best_prefills(self.decode)
        nodes = self._contenders(ranking, fits)
        return sorted(nodes, key=self._decode_cost) if len(nodes) > 1 else nodes

    def work(self, node: NodeView) -> PromptWork:
        """For policies: the work of a node in the role that is being picked."""
        return self.work_for(node, self.decode or node)

    def can_prefill(self, node: NodeView) -> bool:
        is_there = (
            node.takes() and node.listed and node.name not in self._routed.declined and not node.lacks_time_for(0)
        )
        is_able = node.has(self.adapter) and node.applies(self.revision)
        return is_there and is_able and node.record.max_tokens > self.tokens

    def sampled_hashes(self, node: NodeView) -> SampledHashes:
        size = node.record.fingerprint.page_size
        if self._uses_index and size not in self._sampled:
            self._sampled[size] = self._routed.prefixes.sampled(size, self._registry.index.stride)
        return self._sampled.get(size, NO_HASHES)

    def _best_prefills(self, decode: NodeView) -> list[NodeView]:
        if (fingerprint := decode.record.fingerprint) not in self._prefills:
            ranking = self._registry.rankings.get(fingerprint)
            self._prefills[fingerprint] = self._contenders(ranking, self.can_prefill) if ranking else []
        nodes = self._prefills[fingerprint]
        return sorted(nodes, key=lambda node: self._prefill_cost(node, decode)) if len(nodes) > 1 else nodes

    def local_below(self, decode: NodeView, prefill: NodeView) -> int:
        """The number of uncached tokens below which a local prefill beats a hand-off. 0 until that is measured."""
        if self.is_next_turn_on(decode):
            return self.tokens + 1
        if prefill is self._holder or decode.lacks_time_for(self.tokens):
            return 0
        here, there = decode.ranking.rates, prefill.ranking.rates
        if not (there.prefill_token and here.handoff):
            return 0
        # Short prompts make a node look slow. That must not be what sends a long one to stall the streams.
        token = max(here.prefill_token, there.prefill_token)
        # A stream may start at any moment, so even an idle node counts as having one.
        cost_per_token = token * (1 + max(1, decode.load))
        cost_per_token -= min(here.sent_token, token / 2)  # or a link that once was slow would never be measured again
        saved = here.handoff + prefill.load * there.prefill_token - decode.local_tokens * token
        if self._uses_index:
            work = self.work_for(prefill, decode)
            saved += work.tokens * there.prefill_token + work.loading
        else:  # the decode node alone knows what is cached, and the prefill node has or fetches the same
            cost_per_token -= there.prefill_token
        return max(0, ceil(min(saved / cost_per_token, self.tokens + 1)))

    def stays_local(self, decode: NodeView, prefill: NodeView) -> bool:
        """Whether the decode node is expected to compute the prompt itself."""
        fixed = decode.record.local_prefill_below
        below = self.local_below(decode, prefill) if fixed is None else fixed
        return below > 0 and self.own_work(decode).tokens < below

    def is_local(self, decode: NodeView) -> bool:
        """Whether the decode node is expected to compute the prompt itself, whichever prefill node it would get."""
        partners = self._partners(decode)
        return not partners or self.stays_local(decode, partners[0])

    def is_next_turn_on(self, decode: NodeView) -> bool:
        """Whether the node has most of the prompt cached, and an ITL target that lets it compute the rest unnoticed."""
        has_target = decode.report is not None and decode.report.utilization is not None
        return has_target and is_next_turn(self.tokens - self.own_work(decode).tokens, self.tokens)

    def holder_for(self, decode: NodeView) -> NodeView | None:
        """The holder, if there is one and it can hand off to this node."""
        holder = self._holder
        if not holder or holder is decode or holder.record.fingerprint != decode.record.fingerprint:
            return None
        return holder if holder.can_send_kv_to(decode) else None

    def _partners(self, decode: NodeView) -> list[NodeView]:
        if holder := self.holder_for(decode):
            return [holder]
        return [] if self._local or decode.role != "decode" else self._best_prefills(decode)

    def work_for(self, prefill: NodeView, decode: NodeView) -> PromptWork:
        """The work of the node that prefills. If that is not the decode node, it fetches what only the latter has."""
        own, sampled = self.own_work(prefill), self.sampled_hashes(decode)
        if prefill is decode or not (sampled.hashes and prefill.fetches and decode.fetches):
            return own
        offered, in_pool = (sampled.tokens[self._overlap(node, sampled).pool] for node in (decode, prefill))
        if offered <= self.tokens - own.tokens:
            return own._replace(offered=offered)
        here, there = decode.ranking.rates, prefill.ranking.rates
        per_token = there.fetched_token or _SENT * (there.prefill_token or _TOKEN)
        return PromptWork(self.tokens - offered, here.handoff + (offered - in_pool) * per_token, offered, True)

    def own_work(self, node: NodeView) -> PromptWork:
        """The work that a node's own caches leave."""
        if node not in self._own_work:
            self._own_work[node] = self._find_own_work(node)
        return self._own_work[node]

    def _find_own_work(self, node: NodeView) -> PromptWork:
        sampled, rates = self.sampled_hashes(node), node.ranking.rates
        if not sampled.hashes or not (overlap := self._overlap(node, sampled)).storage:
            return PromptWork(self.tokens, 0.0)
        pool, host, storage = map(sampled.tokens.__getitem__, overlap)
        token = rates.prefill_token or _TOKEN
        from_host = rates.host_token or _HOST * token
        from_storage = from_host + (rates.storage_token or _STORAGE * token)
        loading = (host - pool) * min(token, from_host) + (storage - host) * min(token, from_storage)
        return PromptWork(self.tokens - storage, loading)

    def _prefill_cost(self, node: NodeView, decode: NodeView) -> float:
        work, token = self.work_for(node, decode), node.ranking.rates.prefill_token or _TOKEN
        return (node.load + WORK_WEIGHT * work.tokens) * token + work.loading * (WORK_WEIGHT if work.is_fetched else 1)

    def _decode_cost(self, node: NodeView) -> float:
        work, rates = self.own_work(node), node.ranking.rates
        partners = self._partners(node)
        there = partners[0].ranking.rates if partners else Rates()
        token = max(rates.prefill_token, there.prefill_token) or _TOKEN
        if not partners or self.stays_local(node, partners[0]):
            prompt = (node.local_tokens + work.tokens * (1 + max(1, node.load))) * token
        else:
            theirs = self.work_for(partners[0], node)
            prompt = (partners[0].load + theirs.tokens) * (there.prefill_token or token) + theirs.loading
            prompt += rates.handoff + work.tokens * (rates.sent_token or _SENT * token) + node.local_tokens * token
        lacking = max(0, self.tokens - node.free_tokens) / node.pool_tokens
        steps = node.load * (1 - self._shared_share(node) / 2) + lacking * _STEPS_TO_TURN_OVER
        return prompt + work.loading + steps * (rates.decode_step or _STEP)

    def _shared_share(self, node: NodeView) -> float:
        """The share of the sequence's work in a step that is saved, as it would decode beside others with its prefix.

        That lessens only half of the cost of a node's load: it delays the others less, and they delay it as before.
        """
        sampled = self.sampled_hashes(node)
        pages = self._overlap(node, sampled).pool if sampled.hashes else 0
        is_arriving = pages and sampled.hashes[pages - 1] in node.cache.sent  # a cached prefix may have no reader
        return sampled.tokens[pages] / (self.tokens + _ROW_TOKENS) if is_arriving else 0.0

    def _overlap(self, node: NodeView, sampled: SampledHashes) -> Overlap:
        if node not in self._overlaps:
            overlap = node.cache.overlap(sampled.hashes)
            if node.record.publishes_checkpoints and self._registry.index.stride == 1:  # a sample would lack most
                overlap = node.cache.at_checkpoints(sampled.hashes, overlap)
            self._overlaps[node] = overlap
        return self._overlaps[node]

    def _contenders(self, ranking: Ranking[NodeView], fits: Fits) -> list[NodeView]:
        """The nodes worth pricing: the least loaded, up to one that could start at once, and each with a longer prefix.

        To rule a node out takes one look in each tier, for the first page that all those before it lack.
        """
        found: list[NodeView] = []
        tries = _LEAST_LOADED
        # The longest overlap so far in a pool and in any tier, and the hashes of the pages after those.
        in_pool, in_any, next_in_pool, next_in_any = 0, 0, None, None
        for node in ranking.preferred():
            if not tries:
                cache = node.cache
                if not (
                    next_in_pool in cache.pool
                    or next_in_pool in cache.sent
                    or next_in_any in cache.host
                    or next_in_any in cache.storage
                ):
                    continue
            if not fits(node):
                continue
            found.append(node)
            is_free = node.role == "prefill" or (node.free_tokens >= self.tokens and not node.local_tokens)
            tries = 0 if is_free else max(0, tries - 1)
            if hashes := (sampled := self.sampled_hashes(node)).hashes:
                overlap = self._overlap(node, sampled)
                in_pool, in_any = max(in_pool, overlap.pool), max(in_any, overlap.storage)
                next_in_pool = hashes[in_pool] if in_pool < len(hashes) else None
                next_in_any = hashes[in_any] if in_any < len(hashes) else None
            if not tries and next_in_pool is None:
                break
        return found
