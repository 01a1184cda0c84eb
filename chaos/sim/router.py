"""A simulated router whose clients check every token and every refusal against the invariants."""

from dataclasses import dataclass, field
from functools import partial

import msgspec

from chaos.sim.memory import VOCAB, reference
from chaos.sim.node import SERVED, Environment
from chaos.sim.violation import Violation
from kvrelay.protocol.directory import AssignedRole
from kvrelay.protocol.liveness import PROBE_SECONDS
from kvrelay.protocol.messages import Message, Refused, Submit
from kvrelay.protocol.sampling_params import AuxOutputs, SamplingParams, SequenceOptions
from kvrelay.router.routing.dispatcher import SequenceEvent
from kvrelay.router.routing.roster import NodeView
from kvrelay.router.routing.routed_sequence import RoutedSequence
from kvrelay.sim.cluster import MAX_ATTEMPTS, SimulatedRouter

_REPORT_SECONDS = PROBE_SECONDS + 0.01  # for a router to hear that a node no longer needs a restart
_SETTLING_SECONDS = 3.0  # for a router to learn that a node has started, or is well again


@dataclass(eq=False, slots=True)
class Request:
    routed: RoutedSequence
    asked_at: float
    tokens: list[int] = field(default_factory=list)
    aux_outputs: AuxOutputs = field(default_factory=AuxOutputs)
    answer: tuple[list[int], AuxOutputs] | None = None  # the reference output, for the weights that it began with
    siblings: list["Request"] = field(default_factory=list)
    refusal: Refused | None = None
    ended_at: float | None = None

    @property
    def is_answered(self) -> bool:
        return (self.tokens, self.aux_outputs) == self.answer


class Router(SimulatedRouter):
    def __init__(self, world: Environment, name: str, target_ttft: float | None = None) -> None:
        super().__init__(
            world.network, name, world.rooms, world.silence_seconds, served=SERVED, target_ttft=target_ttft
        )
        self.requests: list[Request] = []
        self.moving_rooms: set[int] = set()  # of the attempts that are to move a conversation off a full node
        self._world = world

    @property
    def waiting(self) -> list[Request]:
        return [request for request in self.requests if request.ended_at is None]

    def ask(
        self,
        prompt: list[int],
        sampling: SamplingParams,
        priority: int = 0,
        options: SequenceOptions | None = None,
        choices: int = 1,
        batch: int = 0,
    ) -> Request:
        """Submits a request. Prompts with the same non-zero `batch` belong to one API call."""
        samplings = (msgspec.structs.replace(sampling, seed=sampling.seed + choice) for choice in range(choices))
        courses = (RoutedSequence(prompt, each, priority, options, batch) for each in samplings)
        request, *request.siblings = (Request(routed, self._clock.now) for routed in courses)
        self.requests += request, *request.siblings
        self._clock.trace(self.endpoint.name, "is asked", request.routed, choices)
        siblings = [(each.routed, partial(self._on_output, each)) for each in request.siblings]
        self.dispatcher.submit(request.routed, partial(self._on_output, request), siblings)
        return request

    def assign(self, node: NodeView, role: AssignedRole) -> None:
        self.send(node.name, node.assigning(role))

    def leave(self, request: Request) -> None:
        for each in (request, *request.siblings):
            each.ended_at = each.ended_at or self._clock.now
            self.dispatcher.abort(each.routed)

    def send(self, node: str, message: Message) -> None:
        if isinstance(message, Submit):
            for name in filter(None, (node, message.prefill)):
                self._check_not_long_dead(name)
                if self._world.incarnations[name].spec.model != SERVED.model:
                    raise Violation(8, f"{name} was given work, and serves another model")
            if message.prefill:
                self._note_pair(message.room, decode=node, prefill=message.prefill)
        super().send(node, message)

    def _note_pair(self, room: int, decode: str, prefill: str) -> None:
        if len({self._world.incarnations[name].spec.weights for name in (decode, prefill)}) > 1:
            raise Violation(8, f"{decode} was paired with {prefill}, which has other weights")
        if self.registry.nodes[prefill].role != "prefill":
            self.moving_rooms.add(room)

    def _on_output(self, request: Request, event: SequenceEvent) -> None:
        routed = request.routed
        if request.ended_at is not None:
            raise Violation(1, f"a request that had ended heard {event}")
        if isinstance(event, Refused):
            self._clock.trace(self.endpoint.name, "answers", event)
            for each in (request, *(() if request.answer else request.siblings)):
                each.refusal, each.ended_at = event, self._clock.now
            self._check_refusal(routed, event)
            return
        assert routed.weights is not None
        weights = int(routed.weights.digest)
        request.answer = request.answer or reference(weights, routed.prompt, routed.sampling, routed.options)
        request.tokens += event.tokens
        request.aux_outputs.extend(event.aux_outputs or AuxOutputs())
        if request.tokens != request.answer[0][: len(request.tokens)] or bool(event.finish) != request.is_answered:
            given = request.tokens, request.aux_outputs
            raise Violation(1, f"the answer is {given} ({event.finish}) and should be {request.answer}")
        if event.finish:
            request.ended_at = self._clock.now

    def _check_refusal(self, routed: RoutedSequence, refusal: Refused) -> None:
        if refusal.status == 400 and max(routed.prompt) < VOCAB:
            raise Violation(5, f"a request that fits got {refusal}")
        if refusal.status == 429 and routed.is_admitted:
            raise Violation(5, f"a request that had been admitted got {refusal}")
        if len(routed.failures) == MAX_ATTEMPTS and routed.failures[-1].prefill:
            raise Violation(10, f"a request got {refusal} without a try at a local prefill")
        if refusal.status != 503 or len(routed.failures) == MAX_ATTEMPTS:
            return
        troubled, settled = self._world.network.disturbed_until, self._clock.now - _SETTLING_SECONDS
        for node in self._world.nodes("decode"):
            since = max(node.started, troubled[node.host], troubled[self.endpoint.host])
            known = node.name in self.registry.nodes or troubled["bootstrap"] < settled
            fits = len(routed.prompt) + routed.sampling.max_new_tokens <= node.record.max_tokens
            same_model = routed.weights in (None, node.reconciler.weights)
            is_spent = node.role.restart_reason or node.checker.spent_at > self._clock.now - _REPORT_SECONDS
            if since < settled and known and fits and same_model and not (node.role.draining or is_spent):
                raise Violation(10, f"{node.name} could have served a request that got {refusal}")

    def _check_not_long_dead(self, name: str) -> None:
        world = self._world
        died, troubled = world.deaths.get(name, self._clock.now), world.network.disturbed_until
        last_contact = max(died, troubled[self.endpoint.host], troubled[world.incarnations[name].host])
        if self._clock.now - last_contact > world.silence_seconds:
            raise Violation(6, f"{name} was given work {self._clock.now - died:.1f} s after its death")
