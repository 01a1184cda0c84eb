"""A simulated router whose clients check every token and every refusal against the invariants."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from chaos.sim.memory import VOCAB, reference
from chaos.sim.violation import Violation
from kvrelay.protocol.directory import ModelId
from kvrelay.protocol.extras import Details, Extras
from kvrelay.protocol.messages import Message, Refused, Sampling, Submit
from kvrelay.router.routing.courses import Course
from kvrelay.router.routing.dispatch import News
from kvrelay.router.routing.roster import ServedModel
from kvrelay.sim.router import MAX_ATTEMPTS, SimulatedRouter

if TYPE_CHECKING:
    from chaos.sim.world import World

SERVED = ServedModel(ModelId("served", "served", "served"), tokenizer="")
_MESSAGE_SECONDS = 0.01  # a node can recover while its refusal is on the way
_SETTLING_SECONDS = 3.0  # for a router to learn that a node has started, or is well again


@dataclass(eq=False, slots=True)
class Request:
    course: Course
    asked_at: float
    tokens: list[int] = field(default_factory=list)
    details: Details = field(default_factory=Details)
    answer: tuple[list[int], Details] | None = None  # the reference output, for the weights that it began with
    siblings: list["Request"] = field(default_factory=list)
    refusal: Refused | None = None
    ended_at: float | None = None

    @property
    def is_answered(self) -> bool:
        return (self.tokens, self.details) == self.answer


class Router(SimulatedRouter):
    def __init__(self, world: "World", name: str) -> None:
        super().__init__(world.network, name, world.rooms, world.silence_seconds, served=SERVED)
        self.requests: list[Request] = []
        self._world = world

    @property
    def waiting(self) -> list[Request]:
        return [request for request in self.requests if request.ended_at is None]

    def ask(
        self,
        prompt: list[int],
        sampling: Sampling,
        priority: int = 0,
        extras: Extras | None = None,
        choices: int = 1,
        batch: int = 0,
    ) -> Request:
        """Submits a request. Prompts with the same non-zero `batch` belong to one API call."""
        samplings = (msgspec.structs.replace(sampling, seed=sampling.seed + choice) for choice in range(choices))
        courses = (Course(prompt, each, priority, extras, batch) for each in samplings)
        request, *request.siblings = (Request(course, self._clock.now) for course in courses)
        self.requests += request, *request.siblings
        self._clock.note(self.endpoint.name, "is asked", request.course, choices)
        siblings = [(each.course, partial(self._on_output, each)) for each in request.siblings]
        self.dispatcher.submit(request.course, partial(self._on_output, request), siblings)
        return request

    def leave(self, request: Request) -> None:
        for each in (request, *request.siblings):
            each.ended_at = each.ended_at or self._clock.now
            self.dispatcher.abort(each.course)

    def send(self, node: str, message: Message) -> None:
        if isinstance(message, Submit):
            for name in filter(None, (node, message.prefill)):
                self._check_not_long_dead(name)
                if self._world.incarnations[name].spec.model != SERVED.model:
                    raise Violation(8, f"{name} was given work, and serves another model")
        super().send(node, message)

    def _on_output(self, request: Request, news: News) -> None:
        course = request.course
        if request.ended_at is not None:
            raise Violation(1, f"a request that had ended heard {news}")
        if isinstance(news, Refused):
            self._clock.note(self.endpoint.name, "answers", news)
            for each in (request, *(() if request.answer else request.siblings)):
                each.refusal, each.ended_at = news, self._clock.now
            self._check_refusal(course, news)
            return
        assert course.weights is not None
        weights = int(course.weights.digest)
        request.answer = request.answer or reference(weights, course.prompt, course.sampling, course.extras)
        request.tokens += news.tokens
        request.details.extend(news.details or Details())
        if request.tokens != request.answer[0][: len(request.tokens)] or bool(news.finish) != request.is_answered:
            given = request.tokens, request.details
            raise Violation(1, f"the answer is {given} ({news.finish}) and should be {request.answer}")
        if news.finish:
            request.ended_at = self._clock.now

    def _check_refusal(self, course: Course, refusal: Refused) -> None:
        if refusal.status == 400 and max(course.prompt) < VOCAB:
            raise Violation(5, f"a request that fits got {refusal}")
        if refusal.status == 429 and course.is_admitted:
            raise Violation(5, f"a request that had been admitted got {refusal}")
        if len(course.failures) == MAX_ATTEMPTS and course.failures[-1].prefill:
            raise Violation(10, f"a request got {refusal} without a try at a local prefill")
        if refusal.status != 503 or len(course.failures) == MAX_ATTEMPTS:
            return
        troubled, settled = self._world.network.troubled, self._clock.now - _SETTLING_SECONDS
        for node in self._world.nodes("decode"):
            since = max(node.started, troubled[node.host], troubled[self.endpoint.host])
            known = node.name in self.roster.nodes or troubled["bootstrap"] < settled
            fits = len(course.prompt) + course.sampling.max_new_tokens <= node.record.max_tokens
            same_model = course.weights in (None, node.scheduler.duty.weights)
            is_spent = node.role.spent or node.watch.spent_at > self._clock.now - _MESSAGE_SECONDS
            if since < settled and known and fits and same_model and not (node.role.draining or is_spent):
                raise Violation(10, f"{node.name} could have served a request that got {refusal}")

    def _check_not_long_dead(self, name: str) -> None:
        world = self._world
        died, troubled = world.deaths.get(name, self._clock.now), world.network.troubled
        last_contact = max(died, troubled[self.endpoint.host], troubled[world.incarnations[name].host])
        if self._clock.now - last_contact > world.silence_seconds:
            raise Violation(6, f"{name} was given work {self._clock.now - died:.1f} s after its death")
