"""Load shedding: in overload, refuses the new sequences that would miss their latency targets or make others miss.

A queue that is allowed to grow makes every request late, so goodput collapses just when demand is highest. Refusing the
excess at once keeps it level, and tells clients to try elsewhere or later.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from http import HTTPStatus
from itertools import chain

from kvrelay.protocol.errors import RequestError
from kvrelay.router.routing.costs import Costs
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.routing.routed_sequence import RoutedSequence

# Shares of the TTFT target.
_MAX_PREDICTED = 0.85  # the rest is for what the prediction leaves out
_PATIENCE = 0.4  # for which a sequence waits for the node that has its prefix
_MAX_HELD = 0.7  # for which a sequence may wait in the router for a decode node with room
_SHORT_QUEUE = 0.2  # a shorter queue is no overload, so even a prompt that is too long for the target is served

# A node takes a conversation over only with room for this many times its tokens, as its own conversations return too.
_ROOM_TO_MOVE = 2


class LoadShedder:
    """Decides which sequences a router refuses. Without a target, it refuses none."""

    def __init__(self, target_ttft: float | None = None, clock: Callable[[], float] = lambda: 0.0) -> None:
        """`target_ttft` is in seconds."""
        self._target, self._clock = target_ttft or 0.0, clock
        self._tenants: dict[str, float] = {}  # their sequences under way, divided by their weights
        self._batches: set[int] = set()  # the requests of several sequences, one of which has been sent to a node

    def tick(self, sequences: Collection[RoutedSequence]) -> None:
        """Call it regularly with all sequences under way."""
        if not self._target:
            return
        self._batches &= {sequence.request for sequence in sequences}
        usage = defaultdict[str, float](float)
        for sequence in sequences:
            if (options := sequence.options) and options.tenant:
                usage[options.tenant] += 1 / options.weight
        self._tenants = usage

    def note_sent(self, routed: RoutedSequence) -> None:
        """Accepts the rest of the sequence's batch, which would otherwise be shed for the load of its own prompts."""
        if self._target and routed.request:
            self._batches.add(routed.request)

    def may_refuse(self, routed: RoutedSequence) -> bool:
        """False for a sequence whose request was accepted before, and for one that nodes put ahead of their queues."""
        if not self._target or routed.is_internal or routed.priority > 0:
            return False
        if routed.is_admitted or routed.request in self._batches:
            return False
        if not (routed.options and self._tenants):
            return True
        return 2 * self._tenants.get(routed.options.tenant, 0) >= max(self._tenants.values())

    def with_room(self, routed: RoutedSequence, costs: Costs, decodes: Iterator[NodeView]) -> Iterator[NodeView]:
        """The decode nodes that could take the sequence within their pools and ITL targets, the best first.

        For a while, it waits for the best node rather than go to one that lacks its prefix. It need not wait if `costs`
        has a holder, which can send the prefix.
        """
        best = next(decodes)
        is_patient = self._seconds_held(routed) < _PATIENCE * self._target and costs.is_next_turn_on(best)
        for node in chain([best], decodes):
            if node.load and node.free_tokens < costs.tokens:
                continue
            if costs.holder_for(node):
                if not node.load or node.free_if_local >= _ROOM_TO_MOVE * costs.tokens:
                    yield node
            elif is_patient and not costs.is_next_turn_on(node):
                return
            elif not (node.load and node.free_if_local < costs.tokens and costs.is_local(node)):
                yield node

    def hold(self, routed: RoutedSequence, best: NodeView) -> None:
        """Lets a sequence wait for room on its best decode node, or refuses it if it has waited for too long."""
        routed.awaited = best.name
        if routed.held_since is None:
            routed.held_since = self._clock()
        if self._seconds_held(routed) > _MAX_HELD * self._target:
            raise overloaded("no decode node has room for it")

    def would_be_late(self, routed: RoutedSequence, costs: Costs, decode: NodeView, prefill: NodeView | None) -> bool:
        """Whether the prompts ahead of the sequence would make it miss the TTFT target on these nodes."""
        node = prefill if prefill and not costs.stays_local(decode, prefill) else decode
        assert node.report is not None
        token = node.report.speeds.prefill_token  # which depends on how much of each step its own streams take
        if node is prefill and node.role == "prefill":
            queued = node.load
            if not node.is_decoding:  # as it does for a while after a change of role
                token = node.ranking.rates.prefill_token or token
        else:
            queued = node.local_tokens
            queued += 0 if prefill else node.other_prompt_tokens  # with a prefill node, most of those are handed off
        work, waiting = costs.work_for(node, decode), self._seconds_held(routed) + queued * token
        ttft = waiting + work.tokens * token + work.loading
        return waiting > _SHORT_QUEUE * self._target and ttft > _MAX_PREDICTED * self._target

    def _seconds_held(self, routed: RoutedSequence) -> float:
        return 0.0 if routed.held_since is None else self._clock() - routed.held_since


def overloaded(why: str) -> RequestError:
    message = f"the cluster is overloaded, and sheds this request to keep --target-ttft: {why}"
    return RequestError(message, HTTPStatus.TOO_MANY_REQUESTS)
