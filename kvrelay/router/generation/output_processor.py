"""Output processing: runs a request's sequences, and turns the nodes' token updates into text and logprobs.

`Generation._on_update` and `Choice.accept` run for every token.
"""

import asyncio
import secrets
from collections import deque
from functools import partial
from http import HTTPStatus
from time import monotonic
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvrelay.protocol.desired_state import WeightsVersion
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.messages import FinishReason, RefusalStatus, Refused, SequenceUpdate
from kvrelay.protocol.sampling_params import AuxOutputs, OutputOptions, SamplingParams, SequenceOptions
from kvrelay.protocol.stats import SpecStats
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.generation.options import GenerationInput
from kvrelay.router.generation.stop_strings import StopMatcher, StopPatterns, StopStringMatcher
from kvrelay.router.observability.latency import LatencyHistogram, SequenceTimeline
from kvrelay.router.request_batching import yield_to_batch
from kvrelay.router.routing.dispatcher import Dispatcher, SequenceEvent
from kvrelay.router.routing.routed_sequence import RoutedSequence
from kvrelay.router.tokenizer import Tokenizer

LogprobRows = NDArray[np.void]  # structured rows, of the dtype `OutputOptions.row`

_TOKENS_BETWEEN_PAUSES = 2**15  # prompt tokens; hashing and sending so many takes milliseconds
_TOKENS_PER_SUBMIT = 2**8  # the fixed cost of submitting a sequence, in prompt tokens
_MAX_INLINE_HASH_TOKENS = 2**13  # tokens, about half a millisecond; longer prompts are hashed on a thread


class AuxOutputBuffer:
    """The logprobs and hidden states that one choice has received, kept in their packed wire format."""

    def __init__(self, outputs: OutputOptions) -> None:
        self.options, self._row = outputs, outputs.row
        self._output, self._prompt, self._states = bytearray(), bytearray(), bytearray()

    def add(self, aux_outputs: AuxOutputs) -> None:
        self._output += aux_outputs.output
        self._prompt += aux_outputs.prompt
        self._states += aux_outputs.states

    def truncate(self, prompt_tokens: int, tokens: int, width: int) -> None:
        """Drops the rows after the first `tokens` output tokens: a stop string can match in the middle of an update."""
        del self._output[tokens * self._row.itemsize :]
        if self.options.states_from is not None:
            del self._states[(prompt_tokens + tokens - 1 - self.options.states_from) * width * 4 :]

    def output_logprobs(self, start: int, end: int) -> LogprobRows:
        """The rows for the choice's `tokens[start:end]`."""
        return np.frombuffer(self._output[start * self._row.itemsize : end * self._row.itemsize], self._row)

    def prompt_logprobs(self) -> LogprobRows:
        """The rows for the prompt, from `prompt_from` on. They all arrive with the first update."""
        return np.frombuffer(bytes(self._prompt), self.options.prompt_row)

    def hidden_states(self, width: int) -> NDArray[np.float32]:
        """[tokens, width], from `states_from` on. The last output token is never fed to the model, so it has no row."""
        return np.frombuffer(bytes(self._states), np.float32).reshape(-1, width)


class Choice:
    """One sequence as the client sees it. Detokenizes its tokens incrementally and applies the stop strings."""

    timeline: SequenceTimeline  # set before the sequence starts
    stop_matcher: StopMatcher  # set if `has_stops`; the chat route wraps it to spare reasoning and tool calls

    def __init__(
        self,
        index: int,
        source: GenerationInput,
        prompt: list[int],
        sampling: SamplingParams,
        sequence_options: SequenceOptions | None,
        tokenizer: Tokenizer,
        patterns: StopPatterns | None = None,
        stops: list[str] | None = None,
    ) -> None:
        """Choices are numbered by prompt, then by sample. `stops` overrides the stop strings of the options."""
        options, outputs = source.options, sequence_options and sequence_options.outputs
        self.index, self.num_samples, self.sample_index = index, options.n, index % options.n
        self.prompt, self.sampling, self.sequence_options = prompt, sampling, sequence_options
        self.stream_interval, self.tokenizer = options.stream_interval, tokenizer

        self.tokens: list[int] = []
        self.text_length = 0
        self._text_parts: list[str] = []  # joined on demand: appending to one string would copy it for each token
        self.aux_outputs = AuxOutputBuffer(outputs) if outputs else None
        self._hidden_size = tokenizer.config.hidden_size
        self.cached_tokens, self.spec_stats = 0, SpecStats()
        self.weights: WeightsVersion | None = None  # the weight version that generated it, once known
        self.finish: FinishReason | Literal["abort"] | None = None
        self.matched: int | str | None = None  # the stop token or stop string that ended it

        self._own_stop_ids = options.stop_token_ids
        self.stops = stops or options.stops
        self.has_stops = bool(self.stops or patterns)
        self._keeps_stop = options.no_stop_trim or options.include_stop_str_in_output
        if self.has_stops:
            self.stop_matcher = StopStringMatcher(self.stops, patterns, self._keeps_stop)

        # A chat reply starts a new text, so it gets no leading space from the prompt.
        context = [] if isinstance(source.prompt, ChatPrompt) and not source.prompt.continue_final_message else prompt
        visible_ids = source.visible_ids
        if source.grammar and options.skip_special_tokens and options.has_structural_tag():
            # The grammar allows only two kinds of special token: those in its tags, which must show, and stop tokens.
            visible_ids = tokenizer.known_ids
            if self._keeps_stop:
                visible_ids -= sampling.stop_ids - tokenizer.ordinary_ids
        self._detokenizer = tokenizer.detokenizer(context, options.skip_special_tokens, visible_ids)

    @property
    def text(self) -> str:
        self._text_parts = ["".join(self._text_parts)]
        return self._text_parts[0]

    @property
    def stop_reason(self) -> int | str | None:
        """As in vLLM: `matched`, unless the model ended its answer with a token that the request did not name."""
        return self.matched if isinstance(self.matched, str) or self.matched in self._own_stop_ids else None

    def accept(self, update: SequenceUpdate) -> str:
        """Applies a node's update and returns the new text. A stop token is counted, but has no text unless kept."""
        self.cached_tokens = update.cached_tokens
        if update.spec_stats:
            self.spec_stats.add(update.spec_stats)
        if update.aux_outputs and self.aux_outputs:
            self.aux_outputs.add(update.aux_outputs)
        delta = ""
        for token in update.tokens:
            self.tokens.append(token)
            if token in self.sampling.stop_ids:
                self.matched = token
                if not self._keeps_stop:
                    continue
            if not self.has_stops:
                delta += self._detokenizer.push(token)
            else:
                delta += self.stop_matcher.push(self._detokenizer.push(token))
                if self.stop_matcher.matched:
                    break
        if update.finish:
            if not self.has_stops:
                delta += self._detokenizer.flush()
            elif not self.stop_matcher.matched:
                delta += self.stop_matcher.end(self._detokenizer.flush())
        self.finish = update.finish
        if self.has_stops and self.stop_matcher.matched:
            self.finish, self.matched = "stop", self.stop_matcher.matched
            if self.aux_outputs:
                self.aux_outputs.truncate(len(self.prompt), len(self.tokens), self._hidden_size)
        self._text_parts.append(delta)
        self.text_length += len(delta)
        return delta


class _Aborted(SequenceUpdate, frozen=True):
    """An update that ends a choice as `max_tokens` would, so that any text held back for a stop string is flushed."""


class OutputConsumer:
    """Receives the text of each step. This base class ignores it, which suits a response that is not streamed."""

    is_ready = True  # False while the client is too slow to take another step

    def on_text(self, choice: Choice, text: str) -> None:
        """Called when a choice has gained `text`, which may be empty."""

    async def catch_up(self) -> None:
        """Waits for a slow client. Called before the next step whenever `is_ready` is False."""


class Generation:
    """The running sequences of one request. `async with` submits them, and aborts whatever is left on exit.

    Waking a task would cost more than all other work on a token. So while the consumer is ready and nothing is queued,
    the request's task sleeps, and the dispatcher's callback passes each step straight to the consumer.
    """

    _consumer: OutputConsumer

    def __init__(self, choices: list[Choice], priority: int, dispatcher: Dispatcher, model: str) -> None:
        self.choices, self.model = choices, model
        self._dispatcher = dispatcher
        self._new_future = asyncio.get_running_loop().create_future  # looking up the loop costs a system call
        self._unfinished = len(choices)
        request = secrets.randbits(63) if len(choices) > 1 else 0
        self.sequences = [
            RoutedSequence(each.prompt, each.sampling, priority, each.sequence_options, request) for each in choices
        ]
        self._queue: deque[tuple[Choice, SequenceEvent]] = deque()
        self._backlogs: dict[Choice, SequenceUpdate] = {}  # queued updates that later ones are merged into
        self._aborted: set[Choice] = set()
        self._waiter: asyncio.Future[None] | None = None  # `run` sleeps on this while it has nothing to do
        self._is_direct = False  # steps bypass the queue and go straight to the consumer

    def start_timelines(self, began: float, ttft: LatencyHistogram, itl: LatencyHistogram) -> None:
        """Gives each choice its timeline, which records TTFT and ITL. Call this before the sequences start."""
        for choice, sequence in zip(self.choices, self.sequences, strict=True):
            choice.timeline = SequenceTimeline(began, sequence.attempt_records, ttft, itl)

    async def __aenter__(self) -> None:
        await yield_to_batch()
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        for sequence in self.sequences:
            self._dispatcher.abort(sequence)

    async def run(self, consumer: OutputConsumer) -> None:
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
        self.start_timelines(monotonic(), LatencyHistogram(), LatencyHistogram())
        for sequence in self.sequences:
            sequence.is_internal = True
        async with self:
            await self.run(OutputConsumer())

    def abort(self, choices: list[Choice]) -> None:
        """Ends these choices after the updates already received. The choices of one prompt must be aborted together."""
        for choice in choices:
            sequence, outputs = self.sequences[choice.index], choice.aux_outputs and choice.aux_outputs.options
            self._dispatcher.abort(sequence)
            self._aborted.add(choice)
            if outputs and (outputs.prompt_from or outputs.states_from is not None) and not sequence.delivered:
                reason = "the request was aborted before its prompt was computed"
                event: SequenceEvent = Refused(room=0, reason=reason, status=HTTPStatus.CONFLICT)
            else:
                event = _Aborted(room=0, tokens=[], cached_tokens=sequence.cached_tokens, finish="length")
            self._queue.append((choice, event))
        self._wake()

    async def _start(self) -> None:
        sent = 0
        for choice, sequence in zip(self.choices, self.sequences, strict=True):
            needs_node = choice.sampling.max_new_tokens or choice.aux_outputs
            if needs_node and choice.sample_index:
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
                others = self.choices[choice.index + 1 : choice.index + choice.num_samples]
                siblings = [(self.sequences[other.index], partial(self._on_update, other)) for other in others]
                self._dispatcher.submit(sequence, partial(self._on_update, choice), siblings)
                sent += _TOKENS_BETWEEN_PAUSES * bool(choice.sequence_options and choice.sequence_options.media)
                sent += _TOKENS_PER_SUBMIT + len(choice.prompt)
            else:
                self._queue.append((choice, SequenceUpdate(room=0, tokens=[], cached_tokens=0, finish="length")))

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

    def _apply(self, choice: Choice, update: SequenceUpdate) -> None:
        text = choice.accept(update)
        if choice.finish:
            if isinstance(update, _Aborted) and choice.finish == "length":
                choice.finish = "abort"
            choice.timeline.end()
            self._unfinished -= 1
            self._dispatcher.abort(self.sequences[choice.index])  # only a stop string leaves anything to abort
        self._consumer.on_text(choice, text)

    def _on_update(self, choice: Choice, event: SequenceEvent) -> None:
        """The dispatcher's callback. An update is applied at once, queued, or merged if the consumer is behind."""
        if isinstance(event, SequenceUpdate):
            choice.timeline.record(event)
            choice.weights = self.sequences[choice.index].weights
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
        sequence = self.sequences[choice.index]
        attempts = sequence.attempt_records
        if refusal.status == RefusalStatus.INVALID and attempts and attempts[-1].failure == refusal.reason:
            # The reason may quote a grammar or a plug-in's parameters, and attempts go into logs and traces.
            attempts[-1].failure = "the node found the request invalid"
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

    def _add_to_backlog(self, choice: Choice, update: SequenceUpdate) -> None:
        if backlog := self._backlogs.get(choice):
            backlog.tokens.extend(update.tokens)
            if backlog.aux_outputs and update.aux_outputs:
                backlog.aux_outputs.extend(update.aux_outputs)
        else:
            backlog = replace(update, tokens=[*update.tokens], timing=None, spec_stats=SpecStats())
            self._backlogs[choice] = backlog
            self._queue.append((choice, backlog))
        if backlog.spec_stats and update.spec_stats:
            backlog.spec_stats.add(update.spec_stats)
