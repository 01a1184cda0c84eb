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

_TOKENS_BETWEEN_PAUSES = 2**15  # of a batch's prompts, which take some milliseconds to hash and send
_TOKENS_PER_SUBMIT = 2**8  # that take as long as sending a sequence does, however short it is
_QUICKLY_HASHED = 2**13  # tokens, in about half a millisecond


class _Aborted(Update, frozen=True):
    """Ends a choice as its limit would, so that the text which it holds back comes out."""


class Reader:
    """Hears of each step. This one lets them pass, for a reply that is written once it is whole."""

    is_ready = True  # to take another step without catching up first

    def take(self, choice: Choice, text: str) -> None:
        """The choice has just gained this text, which may be empty."""

    async def catch_up(self) -> None:
        """Called before the next step whenever it is not ready."""


class Generation:
    """The sequences run within `async with`, and nothing goes on after the block, however that ends.

    Waking a task would cost more than all else that a token needs. So while the reader is ready and nothing is queued,
    the task sleeps, and the dispatcher's callback hands each step to the reader itself.
    """

    _reader: Reader

    def __init__(self, choices: list[Choice], priority: int, dispatcher: Dispatcher) -> None:
        self.choices = choices
        self._dispatcher = dispatcher
        self._new_future = asyncio.get_running_loop().create_future  # finding the loop is a system call
        self._unfinished = len(choices)
        request = secrets.randbits(63) if len(choices) > 1 else 0
        self.courses = [Course(each.prompt, each.sampling, priority, each.extras, request) for each in choices]
        self._news: deque[tuple[Choice, News]] = deque()
        self._backlogs: dict[Choice, Update] = {}  # updates in `_news` that later ones are merged into
        self._aborted: set[Choice] = set()
        self._waiter: asyncio.Future[None] | None = None  # that `run` sleeps on, while it has nothing to do
        self._is_direct = False  # steps skip the queue, and go straight to the reader

    def time(self, began: float, to_first_token: Tally, between_tokens: Tally) -> None:
        """Gives each choice its timeline. Call it before the sequences start."""
        for choice, course in zip(self.choices, self.courses, strict=True):
            choice.timeline = Timeline(began, course.legs, to_first_token, between_tokens)

    async def __aenter__(self) -> None:
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        for course in self.courses:
            self._dispatcher.abort(course)

    async def run(self, reader: Reader) -> None:
        """Until every sequence has finished, or one is refused."""
        self._reader = reader
        while self._unfinished:
            if not reader.is_ready:
                await reader.catch_up()
            if self._news:
                await self._take_queued()
            else:
                self._waiter, self._is_direct = self._new_future(), reader.is_ready
                await self._waiter
                self._waiter = None

    async def run_unobserved(self) -> None:
        """From start to end, for the router's own work, which must not count among the clients' latencies."""
        self.time(monotonic(), Tally(), Tally())
        async with self:
            await self.run(Reader())

    def abort(self, choices: list[Choice]) -> None:
        """They end behind the news that has already come. The choices of one prompt can only be aborted together."""
        for choice in choices:
            course, wanted = self.courses[choice.index], choice.readings and choice.readings.wanted
            self._dispatcher.abort(course)
            self._aborted.add(choice)
            if wanted and (wanted.prompt_from or wanted.states_from is not None) and not course.delivered:
                news: News = Refused(0, "the request was aborted before its prompt was computed", HTTPStatus.CONFLICT)
            else:
                news = _Aborted(0, [], course.cached_tokens, "length")
            self._news.append((choice, news))
        self._wake()

    async def _start(self) -> None:
        sent = 0
        for choice, course in zip(self.choices, self.courses, strict=True):
            runs = choice.sampling.max_new_tokens or choice.readings
            if runs and choice.sample:
                continue  # it goes with the first choice of its prompt
            if sent > _TOKENS_BETWEEN_PAUSES:
                sent = 0
                await asyncio.sleep(0)
            if runs and len(choice.prompt) > _QUICKLY_HASHED:
                for page_size in self._dispatcher.pairing.page_sizes():
                    await asyncio.to_thread(course.prefixes.hashed, page_size)
            if choice in self._aborted:
                continue
            if runs:
                others = self.choices[choice.index + 1 : choice.index + choice.samples]
                siblings = [(self.courses[other.index], partial(self._note, other)) for other in others]
                self._dispatcher.submit(course, partial(self._note, choice), siblings)
                sent += _TOKENS_BETWEEN_PAUSES * bool(choice.extras and choice.extras.media)
                sent += _TOKENS_PER_SUBMIT + len(choice.prompt)
            else:
                self._news.append((choice, Update(0, [], 0, "length")))

    async def _take_queued(self) -> None:
        choice, news = self._news.popleft()
        if self._backlogs.get(choice) is news:
            del self._backlogs[choice]
            await asyncio.sleep(0)  # a batch's backlogs, detokenized in one go, would stall other streams
        if choice.finish:
            return  # tokens that were on their way when a stop string ended it
        if isinstance(news, Refused):
            raise RequestError(news.reason, news.status)
        self._take(choice, news)

    def _take(self, choice: Choice, update: Update) -> None:
        text = choice.accept(update)
        if choice.finish:
            if isinstance(update, _Aborted) and choice.finish == "length":
                choice.finish = "abort"
            choice.timeline.end()
            self._unfinished -= 1
            self._dispatcher.abort(self.courses[choice.index])  # only a stop string leaves anything to abort
        self._reader.take(choice, text)

    def _note(self, choice: Choice, news: News) -> None:
        """The dispatcher's callback. A step is taken at once, queued, or merged if the reader has fallen behind."""
        if isinstance(news, Update):
            choice.timeline.note(news)
            choice.weights = self.courses[choice.index].weights
            if self._is_direct:
                try:
                    self._take(choice, news)
                except Exception as error:  # this request's alone, and not the dispatcher's
                    self._wake(error)
                if self._unfinished and self._reader.is_ready:
                    return
            elif self._waiter or news.finish:
                self._news.append((choice, news))
            else:
                self._add_to_backlog(choice, news)
        else:
            self._queue_refusal(choice, news)
        self._wake()

    def _queue_refusal(self, choice: Choice, refusal: Refused) -> None:
        course = self.courses[choice.index]
        if refusal.status == HOPELESS and course.legs and course.legs[-1].failure == refusal.reason:
            # The reason may quote a grammar or a plug-in's parameters, and attempts go into logs and traces.
            course.legs[-1].failure = "the node found the request invalid"
        if course.delivered:
            self._news.append((choice, refusal))
        else:
            self._news.appendleft((choice, refusal))  # ahead of its siblings' tokens, it can still set the HTTP status

    def _wake(self, error: Exception | None = None) -> None:
        self._is_direct = False
        if self._waiter and not self._waiter.done():
            if error:
                self._waiter.set_exception(error)
            else:
                self._waiter.set_result(None)

    def _add_to_backlog(self, choice: Choice, news: Update) -> None:
        if backlog := self._backlogs.get(choice):
            backlog.tokens.extend(news.tokens)
            if backlog.details and news.details:
                backlog.details.extend(news.details)
        else:
            backlog = Update(news.room, [*news.tokens], news.cached_tokens, None, None, news.details, Guesses())
            self._backlogs[choice] = backlog
            self._news.append((choice, backlog))
        if backlog.guesses and news.guesses:
            backlog.guesses.add(news.guesses)
