"""Picks the decode node and the prefill node for a sequence: away from what has failed it, then by load."""

from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain

from kvrelay.protocol.errors import RequestError
from kvrelay.router.ranking import Ranking
from kvrelay.router.rests import Rests
from kvrelay.router.retries import FULL, QUARANTINED, Course, Failure
from kvrelay.router.roster import NodeView, Roster

_MAX_FULL_NODES = 3  # that are asked for one sequence: the least loaded come first, so the others are full too

Nodes = Iterator[NodeView]  # the best first, and found only as they are needed: as a rule, the first will do


@dataclass(slots=True)
class Pair:
    """Counts as load on both nodes until it is told otherwise."""

    decode: NodeView
    prefill: NodeView | None
    prompt_tokens: int
    shuns: bool  # it could have had a prefill node, but for failures
    is_prefilled: bool = False

    def prefilled(self) -> None:
        if self.prefill and not self.is_prefilled:
            self.prefill.add_load(-self.prompt_tokens)
        self.is_prefilled = True

    def ended(self) -> None:
        self.prefilled()
        self.decode.add_load(-1)


class Pairing:
    def __init__(self, roster: Roster, tokenizer: str) -> None:
        self.rests = Rests()
        self._roster, self._tokenizer = roster, tokenizer
        self._turn = 0

    def decode_nodes(self) -> Ranking:
        """Those that are expected to take a sequence. If there is none, the error says why."""
        if nodes := self._roster.rankings.get(self._tokenizer):
            return nodes
        reason = "no decode node is ready"
        if other := next((n for n in self._roster.nodes.values() if n.expected and n.record.role == "decode"), None):
            theirs = other.record.fingerprint.tokenizer
            reason = f"the router's tokenizer is {self._tokenizer} but the decode nodes' is {theirs}"
        raise RequestError(reason, HTTPStatus.SERVICE_UNAVAILABLE)

    def pair(self, course: Course, local: bool = False) -> Pair | None:
        """None if the only nodes for it are in doubt. With no prefill node, the decode node computes the prompt."""
        decodes: Nodes = (node for node in self._candidates(course) if node.available)
        if course.failures:
            decodes = iter(sorted(decodes, key=lambda node: course.failures.count(Failure(node.name, None))))
        if (best := next(decodes, None)) is None:
            return None
        prompt_tokens = len(course.prompt) + len(course.delivered)
        found = None if local else self._with_partner(chain([best], decodes), course, prompt_tokens)
        decode, prefill = found or (best, None)
        self._turn += 1
        for node, load in ((decode, 1), (prefill, prompt_tokens)):
            if node is not None:
                node.last_turn = self._turn
                node.add_load(load)
        if prefill is not None:
            self.rests.tried(decode.name, prefill.name)
        return Pair(decode, prefill, prompt_tokens, shuns=not found)

    def _candidates(self, course: Course) -> Nodes:
        def fits(node: NodeView) -> bool:
            has_room = node.record.max_tokens >= len(course.prompt) + course.sampling.max_new_tokens
            return has_room and course.fingerprint in (None, node.record.fingerprint)

        ranking, declined = self.decode_nodes(), course.declined
        nodes = _if_any(node for node in ranking if node.name not in declined and fits(node))
        # Where its pages are in quarantine, it can still wait.
        nodes = nodes or _if_any(node for node in ranking if declined.get(node.name) == QUARANTINED and fits(node))
        full = list(declined.values()).count(FULL)
        if full >= _MAX_FULL_NODES or (full and not nodes):
            raise RequestError("the queue of every decode node is full", HTTPStatus.TOO_MANY_REQUESTS)
        if not nodes:
            raise RequestError("no decode node can take the sequence", HTTPStatus.SERVICE_UNAVAILABLE)
        return nodes

    def _with_partner(self, decodes: Nodes, course: Course, tokens: int) -> tuple[NodeView, NodeView | None] | None:
        """The first decode node that has a partner which can be trusted, or that has no partner at all."""
        for decode in decodes:
            partners = _if_any(
                node
                for node in self._roster.rankings.get(decode.record.fingerprint, ())
                if node.available
                and node.listed
                and node.name not in course.declined
                and node.record.max_tokens > tokens
            )
            if not partners:
                return decode, None
            if prefill := self._trusted(decode, partners, course):
                return decode, prefill
        return None

    def _trusted(self, decode: NodeView, partners: Nodes, course: Course) -> NodeView | None:
        if course.failures:
            suspects = {failure.prefill for failure in course.failures}
            untried = (node for node in partners if Failure(decode.name, node.name) not in course.failures)
            partners = iter(sorted(untried, key=lambda node: node.name in suspects))
        return next((node for node in partners if not self.rests.is_resting(decode.name, node.name)), None)


def _if_any(nodes: Nodes) -> Nodes | None:
    first = next(nodes, None)
    return chain([first], nodes) if first else None
