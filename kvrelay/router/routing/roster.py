"""The node registry: which nodes there are, which of them are healthy, and how loaded they are."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.protocol.desired_state import AdapterReport, DesiredState, NodeStatus, SetDesiredState, WeightsVersion
from kvrelay.protocol.directory import AssignedRole, Fingerprint, ModelId, NodeRecord
from kvrelay.protocol.liveness import SILENCE_SECONDS, probes_in
from kvrelay.protocol.messages import AssignRole, Message, NodeReport, Probe
from kvrelay.router.routing.prefix_index import NodeCacheIndex, PrefixIndex
from kvrelay.router.routing.ranking import Ranking
from kvrelay.settings import DEFAULT_INDEX_PAGES

log = logging.getLogger(__name__)

_DOUBT_PROBES = 2  # for which a node whose connection broke may yet turn out to be alive
_RETURN_PROBES = 20  # after a command, for which nodes may be between two incarnations


class NodeConnections(Protocol):
    """The connections to nodes. A reply is never handled before the call that caused it has returned."""

    def dial(self, node: NodeRecord) -> None: ...
    def send(self, node: str, message: Message) -> None: ...
    def hang_up(self, node: str) -> None: ...


@dataclass(frozen=True, slots=True)
class ExpectedModel:
    """What a node must have loaded in order to answer for one of a router's models."""

    model: ModelId
    tokenizer: str  # its digest

    def difference(self, node: NodeRecord) -> str:
        """Why the node must not answer for this model. Empty if it may."""
        if node.fingerprint.tokenizer != self.tokenizer:
            return f"the router's tokenizer is {self.tokenizer} but the node's is {node.fingerprint.tokenizer}"
        if node.model and not node.model.is_same_model(self.model):
            ours, theirs = (
                f"{each.model_type} with the config {each.computation}" for each in (self.model, node.model)
            )
            return f"the router's model is {ours} but the node's is {theirs}"
        return ""


@dataclass(eq=False, slots=True)
class NodeView:
    """A router's view of a node. Load is sequences on a decode node, and tokens to compute on a prefill node."""

    record: NodeRecord
    name: str = field(init=False)  # its incarnation
    report: NodeReport | None = None  # its last
    other_model: str = ""  # how its model differs from the router's; such a node is shown, but given no work
    lost: bool = False  # until we hear from it again
    listed: bool = True  # in the directory, without which no decode node will know it
    delistings: int = 0  # how often it has dropped out of the directory
    missed_probes: int = 0
    role: AssignedRole = field(init=False)  # what this router asks of it
    assignment: AssignRole = field(default_factory=AssignRole)  # from its last report
    role_seconds: float = 0.0  # since this router has learnt of that
    # Our own load is exact, so that a burst between two reports is spread out too. A change of role leaves both kinds.
    own_sequences: int = 0
    own_tokens: int = 0  # that it has yet to compute for other nodes
    other_load: int = 0  # other routers', as of the last report
    local_tokens: int = 0  # that a decode node has yet to compute of our prompts
    own_prompt_tokens: int = 0  # of our unfinished prompts, with the cached ones, which its report counts at first
    other_prompt_tokens: int = 0  # other routers', as of the last report
    free_tokens: int = 0  # within its pool and its ITL target: as of the last report, less what we have sent since
    free_if_local: int = 0  # the same, if it is to compute a prompt beside its streams
    unreported_tokens: int = 0  # that we have sent since the last probe, whose answer lacks them
    pool_tokens: int = 1
    token_bytes: float = 0.0
    last_turn: int = 0  # when it was last picked, counted in pairings
    # the version of the desired state whose adapters it has; this and the next two are from its last report
    matched: int = 0
    adapters: AdapterReport = field(default_factory=AdapterReport)
    status: NodeStatus = field(default_factory=NodeStatus)
    has_refused: bool = False  # a sequence since its last report, so `status` is out of date
    well_at: float = 0.0  # when it last reported that it neither drains nor needs a restart, on the dispatcher's clock
    cache: NodeCacheIndex = field(default_factory=NodeCacheIndex)
    ranking: Ranking["NodeView"] = field(default_factory=Ranking)  # must be updated when its health or load changes

    def __post_init__(self) -> None:
        self.name = self.record.incarnation
        self.role = "shared" if self.record.prefills_for_peers else self.record.role

    @property
    def process(self) -> tuple[str, int]:
        """Identifies the process, whose incarnation changes with its role, and when it releases or resumes memory."""
        return self.record.id, self.record.ranks[0].pid

    @property
    def own_load(self) -> int:
        return self.own_tokens if self.role == "prefill" else self.own_sequences

    @property
    def load(self) -> int:
        return self.own_load + self.other_load

    @property
    def available(self) -> bool:
        return self.expected and not self.lost

    @property
    def expected(self) -> bool:
        """Whether the node is available, or was so a moment ago and may only be reconnecting."""
        if self.other_model or self.report is None or self.report.draining:
            return False
        if self.status.state in ("released", "out_of_service"):
            return False
        return not self.lost or self.missed_probes < _DOUBT_PROBES

    @property
    def is_late(self) -> bool:
        return self.missed_probes > 1

    @property
    def openness(self) -> object:
        """A value to compare: it changes whenever the node might take other sequences than before."""
        status = self.status
        return self.lost, self.expected, self.has_refused, status.state, status.weights, status.is_finishing

    @property
    def fetches(self) -> bool:
        """Whether it takes part in fetches of cached prefixes."""
        return self.report is not None and self.report.fetches

    @property
    def is_decoding(self) -> bool:
        """Whether its last report has streams in a step. Only a node with an ITL target tells."""
        return bool(self.report and self.report.utilization and self.report.utilization.decode)

    def takes(self, admitted: bool = False) -> bool:
        """Whether it would now take a new sequence, or one that a node has `admitted` before."""
        if self.lost or self.has_refused or not self.expected:
            return False
        if self.status.state == "updating":
            return admitted and self.status.is_finishing
        return self.status.state == "ready" or self.record.role == "prefill"

    def computes_as(self, weights: WeightsVersion | None) -> bool:
        ours = self.status.weights
        return weights is None or (ours is not None and ours.digest == weights.digest)

    def can_send_kv_to(self, other: "NodeView") -> bool:
        """For nodes of one fingerprint: whether they also have the same weights and KV scales, and are peers."""
        if self.record.role != "prefill" and not other.record.prefills_for_peers:
            return False
        if self.report and self.report.only_peers is not None and other.name not in self.report.only_peers:
            return False
        return self.computes_as(other.status.weights) and self.status.kv_scales == other.status.kv_scales

    def differs_only_in_kv_scales(self, other: "NodeView") -> bool:
        if self.status.kv_scales == other.status.kv_scales or other.status.state != "ready":
            return False
        return self.record.fingerprint == other.record.fingerprint and self.computes_as(other.status.weights)

    def has(self, adapter: str) -> bool:
        """Whether the node has the LoRA adapter with this digest. An empty digest is the base model."""
        return not adapter or adapter in self.adapters.resident

    def applies(self, revision: int) -> bool:
        """Whether the node's release knows the sequence options of this revision."""
        return not revision or (self.report is not None and self.report.revision >= revision)

    def assigning(self, role: AssignedRole) -> AssignRole:
        """The message that gives it this role, unless another router has just given it one."""
        return AssignRole(role, self.assignment.number + 1)

    def lacks_time_for(self, tokens: int) -> bool:
        """Whether its streams would miss their ITL target if it computed the prompt of a sequence this long."""
        return self.free_if_local < min(tokens, self.free_tokens)

    def take_room(self, tokens: int) -> None:
        self.unreported_tokens += tokens
        self.free_room(-tokens)

    def free_room(self, tokens: int) -> None:
        self.free_tokens += tokens
        self.free_if_local += tokens

    def add_load(self, sequences: int = 0, tokens: int = 0) -> None:
        self.own_sequences += sequences
        self.own_tokens += tokens
        self.ranking.update(self)

    def note(self, report: NodeReport) -> None:
        self.report, self.matched, self.adapters = report, report.matched, report.adapters
        self.status, self.has_refused = report.status, False
        if report.assignment != self.assignment:
            self.assignment, self.role_seconds = report.assignment, 0.0
        self.other_prompt_tokens = max(0, report.queued_tokens - self.own_prompt_tokens)
        other_sequences = max(0, report.sequences - self.own_sequences)
        self.other_load = self.other_prompt_tokens if self.role == "prefill" else other_sequences
        pages, size = report.pages, self.record.fingerprint.page_size
        queues = report.queues  # of its queued tokens, only the share that still waits for pages will take any more
        unplaced = report.queued_tokens * queues.arrival // max(1, queues.arrival + queues.transfer)
        self.free_tokens, self.pool_tokens = (pages.free + pages.cached) * size - unplaced, max(1, pages.total * size)
        self.free_if_local = self.free_tokens
        if (load := report.utilization) and load.spare_tokens is not None:
            self.free_if_local = min(self.free_tokens, load.spare_tokens - load.prompt_margin)
            self.free_tokens = min(self.free_tokens, load.spare_tokens)
        self.free_room(-self.unreported_tokens)
        self.ranking.update(self)


class NodeRegistry:
    def __init__(
        self,
        wire: NodeConnections,
        silence_seconds: float = SILENCE_SECONDS,
        index_pages: int = DEFAULT_INDEX_PAGES,
        served: ExpectedModel | None = None,
    ) -> None:
        """Without `served`, every node counts as serving the router's model."""
        self.wire, self.index, self._served = wire, PrefixIndex(index_pages), served
        self.nodes: dict[str, NodeView] = {}  # by incarnation
        # Decode nodes by tokenizer, and prefill nodes by fingerprint.
        self.rankings: dict[str | Fingerprint, Ranking[NodeView]] = {}
        self.desired_state = DesiredState()
        self._patience = probes_in(silence_seconds)
        self._newcomers: list[NodeView] = []  # whose first reports have come since the last probe
        self._probes_since_command = _RETURN_PROBES

    def follow(self, directory: dict[str, NodeRecord]) -> None:
        for name, record in directory.items():
            if name not in self.nodes:
                ranking = self._ranking_for(record, record.role)
                token_bytes = (record.page_bytes[0] or record.page_bytes[1]) / max(1, record.fingerprint.page_size)
                if difference := self._served.difference(record) if self._served else "":
                    log.warning("%r gets no work, as %s", record.id, difference)
                self.nodes[name] = NodeView(
                    record,
                    other_model=difference,
                    token_bytes=token_bytes,
                    cache=self.index.open(name),
                    ranking=ranking,
                )
                self.wire.dial(record)
                if self.desired_state.version:  # a bootstrap server that has just restarted may have given it none
                    self.wire.send(name, SetDesiredState(self.desired_state))
                self.wire.send(name, Probe())
        for name, node in self.nodes.items():
            node.delistings += node.listed and name not in directory
            node.listed = name in directory

    @property
    def members(self) -> list[NodeView]:
        """The nodes of the router's model, in whatever state."""
        return [node for node in self.nodes.values() if not node.other_model]

    @property
    def answering(self) -> list[NodeView]:
        return [node for node in self.members if node.report and not node.lost]

    @property
    def weights(self) -> WeightsVersion | None:
        """The desired weights if any node has them, or else those that most nodes have."""
        held = Counter(node.status.weights for node in self.answering)
        wanted = self.desired_state.weights
        return wanted if wanted and held[wanted] else next((each for each, _ in held.most_common() if each), None)

    @property
    def expects_nodes_back(self) -> bool:
        """Whether nodes may be away only for a command, such as a release of memory, that is under way or just over."""
        return self._probes_since_command < _RETURN_PROBES or self._is_under_command()

    def note(self, node: NodeView, report: NodeReport) -> None:
        if node.report is None and report.status.state == "ready" and not node.other_model:
            self._newcomers.append(node)
        if node.record.prefills_for_peers and report.assignment != node.assignment:
            log.info("%r has the role %s", node.record.id, report.assignment.role)
        node.note(report)
        if node.record.prefills_for_peers:
            self._follow_assignment(node)
            self._keep_decoding(node)

    def heard(self, node: NodeView) -> None:
        has_recovered = node.lost or node.is_late
        node.lost, node.missed_probes = False, 0
        if has_recovered:
            node.ranking.update(node)

    def lose(self, node: NodeView, what: str) -> None:
        is_expected = not node.record.has_pool or self.desired_state.released
        if node.available and not is_expected:
            log.warning("%r %s", node.record.id, what)
        if not node.lost:
            node.lost = True
            node.ranking.update(node)
            self.wire.send(node.name, Probe())
            self._keep_decoding(node)

    def probe(self) -> list[NodeView]:
        """Probes all nodes, and returns those that have just been silent for too long. Forgets lost, unlisted ones."""
        self._check_newcomers()
        self._probes_since_command = 0 if self._is_under_command() else self._probes_since_command + 1
        silent, before = [], len(self.nodes)
        for name, node in list(self.nodes.items()):
            node.missed_probes, node.unreported_tokens = node.missed_probes + 1, 0
            if node.is_late:
                node.ranking.update(node)
            if node.lost and not node.expected and not node.listed:
                del self.nodes[name]
                self.wire.hang_up(name)
                self.index.forget(name)
                continue
            if node.missed_probes > self._patience and not node.lost:
                self.lose(node, "has stopped answering")
                silent.append(node)
            self.wire.send(name, Probe())
        if len(self.nodes) < before:
            self.rankings = {_kind(node.record, node.role): node.ranking for node in self.nodes.values()}
        return silent

    def _follow_assignment(self, node: NodeView) -> None:
        """Gives a node of a pool its assigned role, but does not wait for the balancer if no other node decodes."""
        role = node.assignment.role
        if role == "prefill" and not any(each.available and each is not node for each in self._decoding(node)):
            role = "shared"
        if role != node.role and node.report:
            node.ranking.remove(node)
            node.role, node.ranking = role, self._ranking_for(node.record, role)
            node.note(node.report)  # its load may now have another unit

    def _keep_decoding(self, changed: NodeView) -> None:
        """Finds a successor for the last node that decoded."""
        if not any(each.available for each in self._decoding(changed)):
            for node in self.members:
                if node.record.prefills_for_peers and node.available:
                    self._follow_assignment(node)

    def _decoding(self, peer: NodeView) -> Ranking[NodeView]:
        return self._ranking_for(peer.record, "decode")

    def _ranking_for(self, record: NodeRecord, role: AssignedRole) -> Ranking[NodeView]:
        return self.rankings.setdefault(_kind(record, role), Ranking())

    def _is_under_command(self) -> bool:
        """Whether an admin command is changing nodes. A dead node counts by its last report, until it is forgotten."""
        return bool(self.desired_state.released) or any(
            n.status.state in ("updating", "released") for n in self.members
        )

    def _check_newcomers(self) -> None:
        """Warns of new nodes with unusual weights. They are checked together, as that takes a look at every node."""
        usual = self.weights if self._newcomers else None
        scales_differ = bool(self._newcomers) and len({node.status.kv_scales for node in self.members}) > 1
        for node in self._newcomers:
            if node.status.state == "ready" and not node.computes_as(usual):
                log.warning("%r has other weights than most nodes, and is not paired with those", node.record.id)
            elif (
                node.status.state == "ready"
                and scales_differ
                and any(map(node.differs_only_in_kv_scales, self.members))
            ):
                log.warning("%r has other KV scales than some nodes, and is not paired with those", node.record.id)
        self._newcomers.clear()


def _kind(record: NodeRecord, role: AssignedRole) -> str | Fingerprint:
    return record.fingerprint if role == "prefill" else record.fingerprint.tokenizer
