"""Picks the decode node and the prefill node for a sequence, by load."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import Report
from kvrelay.router.retries import Course


@dataclass(eq=False, slots=True)
class NodeView:
    """What a router knows of a node. Load counts sequences on a decode node, and prompt tokens on a prefill node."""

    record: NodeRecord
    report: Report | None = None  # None while the node does not answer
    own_load: int = 0  # exact, so that a burst between two reports is spread out too
    other_load: int = 0  # other routers', as of the last report
    last_turn: int = 0

    @property
    def available(self) -> bool:
        return self.report is not None and not self.report.draining

    def note(self, report: Report) -> None:
        self.report = report
        total = report.sequences if self.record.role == "decode" else report.queued_tokens
        self.other_load = max(0, total - self.own_load)


@dataclass(slots=True)
class Pair:
    """Counts as load on both nodes until it is told otherwise."""

    decode: NodeView
    prefill: NodeView | None
    prompt_tokens: int

    def prefilled(self) -> None:
        if self.prefill is not None:
            self.prefill.own_load -= self.prompt_tokens
            self.prefill = None

    def ended(self) -> None:
        self.prefilled()
        self.decode.own_load -= 1


class Pairing:
    def __init__(self, tokenizer: str) -> None:
        self.nodes: dict[str, NodeView] = {}  # by incarnation
        self._tokenizer = tokenizer
        self._turn = 0

    def decode_nodes(self) -> list[NodeView]:
        """Those that could take a sequence now. If there is none, the error says why."""
        nodes = [node for node in self.nodes.values() if node.available and node.record.role == "decode"]
        if not nodes:
            raise RequestError("no decode node is ready", 503)
        if matching := [node for node in nodes if node.record.fingerprint.tokenizer == self._tokenizer]:
            return matching
        theirs = nodes[0].record.fingerprint.tokenizer
        raise RequestError(f"the router's tokenizer is {self._tokenizer} but the decode nodes' is {theirs}", 503)

    def max_tokens(self) -> int:
        """The longest sequence that some node could take now."""
        return max(node.record.max_tokens for node in self.decode_nodes())

    def pair(self, course: Course) -> Pair:
        """Without a prefill node that fits, the decode node computes the prompt."""
        prompt_tokens = len(course.prompt) + len(course.delivered)
        decode = _least_loaded(
            node
            for node in self.decode_nodes()
            if node.record.max_tokens >= len(course.prompt) + course.sampling.max_new_tokens
            and node.record.incarnation not in course.avoided
            and course.fingerprint in (None, node.record.fingerprint)
        )
        if decode is None:
            raise RequestError("no decode node can take the sequence", 503)
        prefill = _least_loaded(
            node
            for incarnation, node in self.nodes.items()
            if node.available
            and node.record.role == "prefill"
            and node.record.fingerprint == decode.record.fingerprint
            and node.record.max_tokens > prompt_tokens
            and not (course.is_last_attempt or incarnation in course.avoided)
        )
        self._turn += 1
        for node, load in ((decode, 1), (prefill, prompt_tokens)):
            if node is not None:
                node.own_load += load
                node.last_turn = self._turn
        return Pair(decode, prefill, prompt_tokens)


def _least_loaded(nodes: Iterable[NodeView]) -> NodeView | None:
    """Equals take turns."""
    return min(nodes, key=lambda node: (node.own_load + node.other_load, node.last_turn), default=None)
