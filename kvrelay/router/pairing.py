"""Picks the decode node and the prefill node for a sequence: away from what has failed it, then by load."""

from dataclasses import dataclass

from kvrelay.protocol.errors import RequestError
from kvrelay.router.rests import Rests
from kvrelay.router.retries import Course, Failure
from kvrelay.router.roster import NodeView

_MAX_FULL_NODES = 3  # that are asked for one sequence: the least loaded come first, so the others are full too


@dataclass(slots=True)
class Pair:
    """Counts as load on both nodes until it is told otherwise."""

    decode: NodeView
    prefill: NodeView | None
    prompt_tokens: int  # 0 once they are computed
    shuns: bool  # it could have had a prefill node, but for failures

    def prefilled(self) -> None:
        if self.prefill is not None:
            self.prefill.own_load -= self.prompt_tokens
        self.prompt_tokens = 0

    def ended(self) -> None:
        self.prefilled()
        self.decode.own_load -= 1


class Pairing:
    def __init__(self, nodes: dict[str, NodeView], tokenizer: str) -> None:
        self.rests = Rests()
        self.nodes, self._tokenizer = nodes, tokenizer
        self._turn = 0

    def decode_nodes(self) -> list[NodeView]:
        """Those that are expected to take a sequence. If there is none, the error says why."""
        nodes = [node for node in self.nodes.values() if node.expected and node.record.role == "decode"]
        if not nodes:
            raise RequestError("no decode node is ready", 503)
        if matching := [node for node in nodes if node.record.fingerprint.tokenizer == self._tokenizer]:
            return matching
        theirs = nodes[0].record.fingerprint.tokenizer
        raise RequestError(f"the router's tokenizer is {self._tokenizer} but the decode nodes' is {theirs}", 503)

    def max_tokens(self) -> int:
        """The longest sequence that some node could take now."""
        return max(node.record.max_tokens for node in self.decode_nodes())

    def capacity(self) -> int:
        """How many sequences the decode nodes take between them, running and waiting."""
        return sum(node.record.capacity for node in self.decode_nodes())

    def pair(self, course: Course, local: bool = False) -> Pair | None:
        """None if the only nodes for it are in doubt. With no prefill node, the decode node computes the prompt."""
        decodes = [node for node in self._candidates(course) if node.available]
        if not decodes:
            return None
        prompt_tokens = len(course.prompt) + len(course.delivered)
        decodes.sort(key=lambda node: (course.failures.count(Failure(node.name, None)), _is_full(node), _load(node)))
        found = None if local else self._with_partner(decodes, course, prompt_tokens)
        decode, prefill = found or (decodes[0], None)
        self._turn += 1
        for node, load in ((decode, 1), (prefill, prompt_tokens)):
            if node is not None:
                node.own_load += load
                node.last_turn = self._turn
        if prefill is not None:
            self.rests.tried(decode.name, prefill.name)
        return Pair(decode, prefill, prompt_tokens, shuns=not found)

    def _candidates(self, course: Course) -> list[NodeView]:
        fitting = [
            node
            for node in self.decode_nodes()
            if node.record.max_tokens >= len(course.prompt) + course.sampling.max_new_tokens
            and course.fingerprint in (None, node.record.fingerprint)
        ]
        nodes = [node for node in fitting if node.name not in course.declined]
        nodes = nodes or [node for node in fitting if course.declined[node.name] == 507]  # there it can still wait
        full = list(course.declined.values()).count(429)
        if full >= _MAX_FULL_NODES or (full and not nodes):
            raise RequestError("the queue of every decode node is full", 429)
        if not nodes:
            raise RequestError("no decode node can take the sequence", 503)
        return nodes

    def _with_partner(
        self, decodes: list[NodeView], course: Course, tokens: int
    ) -> tuple[NodeView, NodeView | None] | None:
        """The first decode node that has a partner which can be trusted, or that has no partner at all."""
        suspects = {failure.prefill for failure in course.failures}
        for decode in decodes:
            partners = [
                node
                for node in self.nodes.values()
                if node.available
                and node.listed
                and node.name not in course.declined
                and node.record.role == "prefill"
                and node.record.fingerprint == decode.record.fingerprint
                and node.record.max_tokens > tokens
            ]
            trusted = [
                node
                for node in partners
                if Failure(decode.name, node.name) not in course.failures
                and not self.rests.is_resting(decode.name, node.name)
            ]
            if trusted:
                return decode, min(trusted, key=lambda node: (node.name in suspects, _load(node)))
            if not partners:
                return decode, None
        return None


def _is_full(node: NodeView) -> bool:
    return node.own_load + node.other_load >= node.record.capacity


def _load(node: NodeView) -> tuple[bool, int, int]:
    """A node that has just missed a probe comes last, and equals take turns."""
    return node.missed_probes > 1, node.own_load + node.other_load, node.last_turn
