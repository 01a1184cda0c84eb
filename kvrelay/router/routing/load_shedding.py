"""Load shedding: in overload, refuses the new sequences that would miss their latency targets or make others miss.

A queue that is allowed to grow makes every request late, so goodput collapses just when demand is highest. Refusing the
excess at once keeps it level, and tells clients to try elsewhere or later.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from http import HTTPStatus

from kvrelay.protocol.errors import RequestError
from kvrelay.router.routing.costs import Costs
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.routing.routed_sequence import RoutedSequence

# Shares of the TTFT target.
_MAX_PREDICTED = 0.85  # the rest is for what the prediction leaves out
_MAX_HELD = 0.5  # for which a sequence may wait in the router for a decode node with room
_SHORT_QUEUE = 0.2  # a shorter queue is no overload, so even a prompt that is too long for the target is served


class LoadShedder:
    """Decides which sequences a router refuses. Without a target, it refuses none."""

    def __init__(self, target_ttft: float | None = None, clock: Callable[[], float] = lambda: 0.0) -> None:
        """`target_ttft` is in seconds."""
        self._target, self._clock = target_ttft or 0.0, clock
        self._tenants: dict[str, float] = {}  # their sequences under way, divided by their weights

    def count_tenants(self, sequences: Iterable[RoutedSequence]) -> None:
        """Call it regularly with all sequences under way."""
        usage = defaultdict[str, float](float)
        for options in (each.options for each in (sequences if self._target else ())):
            if options and options.tenant:
                usage[options.tenant] += 1 / options.weight
        self._tenants = usage

    def may_refuse(self, routed: RoutedSequence) -> bool:
        """False for a sequence that was accepted before, and for one that nodes put ahead of their queues."""
        if not self._target or routed.is_admitted or routed.priority > 0:
            return False
        if not (routed.options and self._tenants):
            return True
        return 2 * self._tenants.get(routed.options.tenant, 0) >= max(self._tenants.values())

    def has_room(self, decode: NodeView, costs: Costs) -> bool:
        """Whether the sequence fits into the node's pool, and into a step within its ITL target."""
        return decode.free_tokens >= costs.tokens or not decode.load

    def hold(self, routed: RoutedSequence) -> None:
        """Lets a sequence wait for a decode node with room, or refuses it if it has waited for too long."""
        if routed.held_since is None:
            routed.held_since = self._clock()
        if self._seconds_held(routed) > _MAX_HELD * self._target:
            raise _overloaded("no decode node has room for it")

    def check_ttft(self, routed: RoutedSequence, costs: Costs, decode: NodeView, prefill: NodeView | None) -> None:
        """Refuses a sequence if the prompts ahead of it would make it miss the TTFT target."""
        if prefill and not costs.stays_local(decode, prefill):
            node, queued, token = prefill, prefill.load, prefill.ranking.rates.prefill_token
        else:  # its speed depends on how much of each step its own streams take
            assert decode.report is not None
            node, queued, token = decode, decode.local_tokens, decode.report.speeds.prefill_token
            queued = queued if prefill else max(queued, decode.report.queued_tokens)  # with other routers' prompts
        work, waiting = costs.work(node), self._seconds_held(routed) + queued * token
        ttft = waiting + work.tokens * token + work.loading
        if waiting > _SHORT_QUEUE * self._target and ttft > _MAX_PREDICTED * self._target:
            raise _overloaded(f"its first token would take about {1000 * ttft:.0f} ms")

    def _seconds_held(self, routed: RoutedSequence) -> float:
        return 0.0 if routed.held_since is None else self._clock() - routed.held_since


def _overloaded(why: str) -> RequestError:
    message = f"the cluster is overloaded, and sheds this request to keep --target-ttft: {why}"
    return RequestError(message, HTTPStatus.TOO_MANY_REQUESTS)
