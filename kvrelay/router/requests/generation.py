"""Runs one request's sequences, from their start to their last token."""

import asyncio
import secrets
from collections import deque
from functools import partial
from http import HTTPStatus
from time import monotonic

from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.figures import Guesses
from kvrelay.protocol.messages import Refused, Update
from kvrelay.router.observe.tally import Tally
from kvrelay.router.observe.timeline import Timeline
from kvrelay.router.requests.choice import Choice
from kvrelay.router.routing.courses import HOPELESS, Course
from kvrelay.router.routing.dispatch import Dispatcher, News

_TOKENS_BETWEEN_PAUSES = 2**15  # prompt tokens; hashing and sending so many takes milliseconds
_TOKENS_PER_SUBMIT = 2**8  # the fixed cost of submitting a sequence, in prompt tokens
_MAX_INLINE_HASH_TOKENS = 2**13  # tokens, about half a millisecond; longer prompts are hashed on a thread


class _Aborted(Update, frozen=True):
    """An update that ends a choice as `max_tokens` would, so that any text held back for a stop string is flushed."""


class Reader:
    """Receives the text of each step. This base class ignores it, which suits a response that is not streamed."""

    is_ready = True  # False while the client is too slow to take another step

    def take(self, choice: Choice, text: str) -> None:
        """Called when a choice has gained `text`, which may be empty."""

    async def catch_up(self) -> None:
        """Waits for a slow client. Called before the next step whenever `is_ready` is False."""


class Generation:
    """The running sequences of one request. `async with` submits them, and aborts whatever is left on exit.

    Waking a task would cost more than all other work on a token. So while the consumer is ready and nothing is queued,
    the request's task sleeps, and the dispatcher's callback passes each step straight to the consumer.
    """

    _consumer: Reader

    def __init__(self, choices: list[Choice], priority: int, dispatcher: Dispatcher) -> None:
        self.choices = choices
        self._dispatcher = dispatcher
        self._new_future = asyncio.get_running_loop().create_future  # looking up the loop costs a system call
        self._unfinished = len(choices)
        request = secrets.randbits(63) if len(choices) > 1 else 0
        self.courses = [Course(each.prompt, each.sampling, priority, each.extras, request) for each in choices]
        self._queue: deque[tuple[Choice, News]] = deque()
        self._backlogs: dict[Choice, Update] = {}  # queued updates that later ones are merged into
        self._aborted: set[Choice] = set()
        self._waiter: asyncio.Future[None] | None = None  # `run` sleeps on this while it has nothing to do
        self._is_direct = False  # steps bypass the queue and go straight to the consumer

    def time(self, began: float, to_first_token: Tally, between_tokens: Tally) -> None:
        """Gives each choice its timeline, which records TTFT and ITL. Call this before the sequences start."""
        for choice, sequence in zip(self.choices, self.courses, strict=True):
            choice.timeline = Timeline(began, sequence.legs, to_first_token, between_tokens)

    async def __aenter__(self) -> None:
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        for sequence in self.courses:
            self._dispatcher.abort(sequence)

    async def run(self, consumer: Reader) -> None:
        """Feeds the consumer until every sequence has finished. Raises `RequestError` if one is refused."""
        self._consumer = consumer
        while self._unfinished:
            if not consumer.is_ready:
                await consumer.catch_up()
            if self._queue:
                await self._apply_queued()
            else:
                self._waiter, self._is_direct = self._new_future(), consumer.is_ready
                await self._waiter
                self._waiter = None

    async def run_unobserved(self) -> None:
        """Runs to completion without recording latencies: for the router's own requests, such as health checks."""
        self.time(monotonic(), Tally(), Tally())
        async with self:
            await self.run(Reader())

    def abort(self, choices: list[Choice]) -> None:
        """Ends these choices after the updates already received. The choices of one prompt must be aborted together."""
        for choice in choices:
            sequence, wanted = self.courses[choice.index], choice.readings and choice.readings.wanted
            self._dispatcher.abort(sequence)
            self._aborted.add(choice)
            if wanted and (wanted.prompt_from or wanted.states_from is not None) and not sequence.delivered:
                event: News = Refused(0, "the request was aborted before its prompt was computed", HTTPStatus.CONFLICT)
            else:
                event = _Aborted(0, [], sequence.cached_tokens, "length")
            self._queue.append((choice, event))
        self._wake()

    async def _start(self) -> None:
        sent = 0
        for choice, sequence in zip(self.choices, self.courses, strict=True):
            needs_node = choice.sampling.max_new_tokens or choice.readings
            if needs_node and choice.sample:
                continue  # it is submitted with the first choice of its prompt
            if sent > _TOKENS_BETWEEN_PAUSES:
                sent = 0
                await asyncio.sleep(0)
            if needs_node and len(choice.prompt) > _MAX_INLINE_HASH_TOKENS:
                for page_size in self._dispatcher.pairing.page_sizes():
                    await asyncio.to_thread(sequence.prefixes.hashed, page_size)
            if choice in self._aborted:
                continue
            if needs_node:
                others = self.choices[choice.index + 1 : choice.index + choice.samples]
                siblings = [(self.courses[other.index], partial(self._on_update, other)) for other in others]
                self._dispatcher.submit(sequence, partial(self._on_update, choice), siblings)
                sent += _TOKENS_BETWEEN_PAUSES * bool(choice.extras and choice.extras.media)
                sent += _TOKENS_PER_SUBMIT + len(choice.prompt)
            else:
                self._queue.append((choice, Update(0, [], 0, "length")))

    async def _apply_queued(self) -> None:
        choice, event = self._queue.popleft()
        if self._backlogs.get(choice) is event:
            del self._backlogs[choice]
            await asyncio.sleep(0)  # a batch's backlogs, detokenized in one go, would stall other streams
        if choice.finish:
            return  # these tokens were in flight when a stop string ended the choice
        if isinstance(event, Refused):
            raise RequestError(event.reason, event.status)
        self._apply(choice, event)

    def _apply(self, choice: Choice, update: Update) -> None:
        text = choice.accept(update)
        if choice.finish:
            if isinstance(update, _Aborted) and choice.finish == "length":
                choice.finish = "abort"
            choice.timeline.end()
            self._unfinished -= 1
            self._dispatcher.abort(self.courses[choice.index])  # only a stop string leaves anything to abort
        self._consumer.take(choice, text)

    def _on_update(self, choice: Choice, event: News) -> None:
        """The dispatcher's callback. An update is applied at once, queued, or merged if the consumer is behind."""
        if isinstance(event, Update):
            choice.timeline.note(event)
            choice.weights = self.courses[choice.index].weights
            if self._is_direct:
                try:
                    self._apply(choice, event)
                except Exception as error:  # must fail this request only, not the dispatcher
                    self._wake(error)
                if self._unfinished and self._consumer.is_ready:
                    return
            elif self._waiter or event.finish:
                self._queue.append((choice, event))
            else:
                self._add_to_backlog(choice, event)
        else:
            self._queue_refusal(choice, event)
        self._wake()

    def _queue_refusal(self, choice: Choice, refusal: Refused) -> None:
        sequence = self.courses[choice.index]
        if refusal.status == HOPELESS and sequence.legs and sequence.legs[-1].failure == refusal.reason:
            # The reason may quote a grammar or a plug-in's parameters, and attempts go into logs and traces.
            sequence.legs[-1].failure = "the node found the request invalid"
        if sequence.delivered:
            self._queue.append((choice, refusal))
        else:
            # Ahead of its siblings' tokens, the refusal can still set the HTTP status.
            self._queue.appendleft((choice, refusal))

    def _wake(self, error: Exception | None = None) -> None:
        self._is_direct = False
        if self._waiter and not self._waiter.done():
            if error:
                self._waiter.set_exception(error)
            else:
                self._waiter.set_result(None)

    def _add_to_backlog(self, choice: Choice, update: Update) -> None:
        if backlog := self._backlogs.get(choice):
            backlog.tokens.extend(update.tokens)
            if backlog.details and update.details:
                backlog.details.extend(update.details)
        else:
            backlog = Update(update.room, [*update.tokens], update.cached_tokens, None, None, update.details, Guesses())
            self._backlogs[choice] = backlog
            self._queue.append((choice, backlog))
        if backlog.guesses and update.guesses:
            backlog.guesses.add(update.guesses)
