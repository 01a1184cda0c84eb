"""The engine's inference calls: splits a batch into requests, paces them, streams events, and computes scores."""

import asyncio
import math
import random
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from kvrelay.client.connection import MAX_IN_FLIGHT, ClusterFullError, JsonDict, RouterConnection
from kvrelay.protocol.errors import RequestError

_PROMPT_DEPTHS = {"text": 0, "input_ids": 1, "input_embeds": 2}  # list nesting of one prompt
_MEDIA_FIELDS = "image_data", "video_data", "audio_data"
_SHARED_LIST_FIELDS = {"modalities"}  # any other list in a batch has an entry for each prompt
_INITIAL_WINDOW = 1024  # well within what one decode node takes by default
_WINDOW_GROWTH = 1 / 8  # per reply, so that a full cluster rejects about one request in nine
_MIN_PROMPTS_FOR_BAR = 32  # prompts
_MAX_UNREAD_EVENTS = 16  # beyond these the sockets fill up, and the router merges steps
_COMMON_FIELDS = {
    "input_ids",
    "rid",
    "lora_path",
    "cache_salt",
    "extra_key",
    "priority",
    "model",
    "modalities",
    *_MEDIA_FIELDS,
}
ENCODE_FIELDS = _COMMON_FIELDS | {"dimensions"}
GENERATE_FIELDS = _COMMON_FIELDS | {
    *("input_embeds", "session_params", "custom_logit_processor", "return_hidden_states", "return_prompt_token_ids"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "return_text_in_logprobs"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),  # SGLang's routers set these; ours pairs by itself
}
_Sender = Callable[[int], Coroutine[Any, Any, Any]]  # given a request's index
_bar_lock = threading.Lock()  # two bars would draw over each other
_EventQueue = asyncio.Queue[JsonDict | Exception | None]


@dataclass(frozen=True, slots=True)
class PromptBatch:
    """A batch of prompts as one request body each, so that no limit on a request's size applies to the batch."""

    bodies: list[JsonDict]
    is_split: bool  # if False, the only body is as the caller gave it

    def join_replies(self, replies: list[Any]) -> Any:
        """The replies in the form that the router would give for the whole batch."""
        if not self.is_split:
            return replies[0]
        return [result for reply in replies for result in (reply if isinstance(reply, list) else [reply])]

    def reindex_event(self, index: int, event: JsonDict) -> JsonDict:
        """An event of the request at `index`, numbered as in the stream of the whole batch."""
        if not self.is_split:
            return event
        return event | {"index": index * _num_choices(self.bodies[index]) + event.get("index", 0)}


def generation_batch(prompt: Any, sampling_params: Any, input_ids: Any, options: JsonDict) -> PromptBatch:
    arguments = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids}
    return split_batch(check_options(options, GENERATE_FIELDS, "generate") | arguments)


def embedding_batch(prompt: Any, options: JsonDict) -> PromptBatch:
    return split_batch({"text": prompt} | check_options(options, ENCODE_FIELDS, "encode"))


def check_options(options: JsonDict, names: set[str], method: str) -> JsonDict:
    """Refuses an option that is not among `names`, which the router would silently ignore."""
    for name in options:
        if name not in names and options[name] is not None:
            raise RequestError(f"`{method}` does not support `{name}`")
    return options


def split_batch(fields: JsonDict) -> PromptBatch:
    """Makes a body for each prompt. A session's batch stays whole: with `replace`, each would remove the others."""
    body = {name: as_list(value) for name, value in fields.items() if value is not None}
    prompts = [name for name in _PROMPT_DEPTHS if name in body]
    if len(prompts) != 1:
        raise RequestError("exactly one of `prompt`, `input_ids` and `input_embeds` is needed")
    given = body[prompts[0]]
    if given == []:
        return PromptBatch([], True)
    if _depth(given) <= _PROMPT_DEPTHS[prompts[0]] or "session_params" in body:
        return PromptBatch([body], False)
    columns = {name: _column(name, value, len(given)) for name, value in body.items()}
    bodies = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if any(_depth(each[prompts[0]]) > _PROMPT_DEPTHS[prompts[0]] for each in bodies):
        raise RequestError("a batch is a list of prompts, and not of lists of them")
    if any(_num_choices(each) != _num_choices(bodies[0]) for each in bodies):
        raise RequestError("all prompts of a batch need the same `n`")
    return PromptBatch(bodies, True)


def as_list(value: Any) -> Any:
    """An array, a tensor or a tuple as a list."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _depth(value: Any) -> int:
    value = as_list(value)
    return 1 + _depth(value[0] if value else None) if isinstance(value, list) else 0


def _column(name: str, value: Any, prompts: int) -> list[Any]:
    if name == "rid" and isinstance(value, str):
        return [f"{value}_{index}" for index in range(prompts)]
    if not isinstance(value, list) or not value or name in _SHARED_LIST_FIELDS:
        return [value] * prompts
    if name == "token_ids_logprob" and isinstance(as_list(value[0]), int):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"`{name}` has {len(value)} entries for {prompts} prompts")
    return value


def _num_choices(body: JsonDict) -> int:
    params = body.get("sampling_params")
    return (params.get("n") or 1) if isinstance(params, dict) else 1


def run_batch(connection: RouterConnection, path: str, batch: PromptBatch) -> Any:
    with progress_bar(len(batch.bodies)) as advance:
        return connection.loop.run(_post_batch(connection, path, batch, advance))


async def async_run_batch(connection: RouterConnection, path: str, batch: PromptBatch) -> Any:
    with progress_bar(len(batch.bodies)) as advance:
        return await connection.loop.run_async(_post_batch(connection, path, batch, advance))


async def _post_batch(connection: RouterConnection, path: str, batch: PromptBatch, on_reply: Callable[[], None]) -> Any:
    async def send(index: int) -> Any:
        return await connection.infer(path, batch.bodies[index])

    return batch.join_replies(await send_batch(len(batch.bodies), send, connection.timeout, on_reply))


async def send_batch(count: int, send: _Sender, full_timeout: float, on_reply: Callable[[], None]) -> list[Any]:
    """Sends `count` requests, with as many in flight as the cluster accepts, and returns the replies in order.

    The window shrinks on a 429 and grows with each reply. One failure aborts the rest, and so does a cluster that stays
    full for `full_timeout` seconds.
    """
    replies: list[Any] = [None] * count
    waiting, window, answered_at = deque(range(count)), float(_INITIAL_WINDOW), monotonic()
    running: dict[asyncio.Task[Any], int] = {}
    ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
    try:
        while waiting or running:
            while waiting and len(running) < int(window):
                task = asyncio.create_task(send(waiting[0]))
                task.add_done_callback(ended.put_nowait)
                running[task] = waiting.popleft()
            index = running.pop(task := await ended.get())
            try:
                replies[index] = task.result()
            except ClusterFullError as error:
                waiting.appendleft(index)
                window = max(1, len(running))
                if not running:
                    if monotonic() - answered_at > full_timeout:
                        raise RequestError(f"{error}, and has been for {full_timeout:g} s", error.status) from None
                    await asyncio.sleep(random.uniform(0.1, 1))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if count > 1 else str(error), error.status) from None
            else:
                window, answered_at = min(window + _WINDOW_GROWTH, MAX_IN_FLIGHT), monotonic()
                on_reply()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return replies


@contextmanager
def progress_bar(prompts: int) -> Iterator[Callable[[], None]]:
    """Shows a bar for a large batch, on a terminal or in a notebook. Yields the function to call after each prompt."""
    if prompts < _MIN_PROMPTS_FOR_BAR or not (console := _console()) or not _bar_lock.acquire(blocking=False):
        yield lambda: None
        return
    try:
        columns = "Prompts", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
            task = bar.add_task("", total=prompts)
            yield lambda: bar.advance(task)
    finally:
        _bar_lock.release()


def _console() -> Console | None:
    console = Console(stderr=True)
    if console.is_jupyter:  # rich's own way there needs ipywidgets, and a notebook redraws a line as a terminal does
        return Console(force_jupyter=False, force_terminal=True, force_interactive=True)
    return console if console.is_interactive else None


def stream_events(connection: RouterConnection, batch: PromptBatch) -> Iterator[JsonDict]:
    """Passes a stream's events from the engine's thread to the caller. Dropping the iterator aborts the requests."""
    queue = _EventQueue(_MAX_UNREAD_EVENTS)
    filling = connection.loop.submit(_fill_queue(connection, batch, queue))
    try:
        while event := connection.loop.run(_next_event(queue)):
            yield event
    finally:
        filling.cancel()


async def async_stream_events(connection: RouterConnection, batch: PromptBatch) -> AsyncIterator[JsonDict]:
    queue = _EventQueue(_MAX_UNREAD_EVENTS)
    filling = connection.loop.submit(_fill_queue(connection, batch, queue))
    try:
        while event := await connection.loop.run_async(_next_event(queue)):
            yield event
    finally:
        filling.cancel()


async def _fill_queue(connection: RouterConnection, batch: PromptBatch, queue: _EventQueue) -> None:
    async def send(index: int) -> None:
        await connection.stream(
            "/generate", batch.bodies[index], lambda event: queue.put(batch.reindex_event(index, event))
        )

    try:
        await send_batch(len(batch.bodies), send, connection.timeout, lambda: None)
    except Exception as error:
        await queue.put(error)
    else:
        await queue.put(None)


async def _next_event(queue: _EventQueue) -> JsonDict | None:
    event = await queue.get()
    if isinstance(event, Exception):
        raise event
    return event


def rerank_pairs(connection: RouterConnection, pairs: Sequence[Sequence[str]]) -> list[JsonDict]:
    if not all(len(pair) == 2 and not isinstance(pair, str) for pair in pairs):
        raise RequestError("`rerank` takes a list of pairs, each of a query and a document")
    if (model := connection.call_sync("/model_info"))["is_generation"]:
        raise RequestError(f"`rerank` needs a classification head, which {model['model_path']!r} lacks; try `score`")

    async def send(index: int) -> Any:
        query, document = (await connection.infer("/tokenize", {"prompt": pairs[index]}))["tokens"]
        return await connection.infer("/classify", {"input_ids": query + document})

    with progress_bar(len(pairs)) as advance:
        return connection.loop.run(send_batch(len(pairs), send, connection.timeout, advance))


@dataclass(frozen=True, slots=True)
class ScoreResult:
    scores: list[list[float]]  # [item, label]
    prompt_tokens: int
    token_logprobs: list[list[float]] | None = None  # the same shape, over the whole vocabulary


@dataclass(frozen=True, slots=True)
class ScoreQuery:
    """The arguments of `Engine.score`. Turns them into requests, and the replies into scores."""

    query: Any
    items: Any
    label_token_ids: Any = None
    apply_softmax: bool = False
    item_first: bool = False
    temperature: float = 1.0
    return_token_logprobs: bool = False
    rid: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf or (self.temperature != 1 and not self.apply_softmax):
            raise RequestError("`temperature` must be above 0, and needs `apply_softmax`")

    def requests(self, is_generation: bool) -> tuple[str, PromptBatch]:
        fields, labels = self._prompts() | {"rid": self.rid}, as_list(self.label_token_ids)
        if not is_generation:
            if self.return_token_logprobs:
                raise RequestError("`return_token_logprobs` needs a model with a head for tokens")
            return "/classify", split_batch(fields)
        if not isinstance(labels, list) or not labels or any(as_list(each) in ([], None) for each in labels):
            raise RequestError("a model that generates needs `label_token_ids` to score")
        wanted = {"return_logprob": True, "token_ids_logprob": labels}
        return "/generate", split_batch(fields | wanted | {"sampling_params": {"max_new_tokens": 1, "temperature": 0}})

    def result(self, replies: list[JsonDict]) -> ScoreResult:
        rows = [reply.get("embedding") or _logprobs(reply) for reply in replies]
        if self.apply_softmax:
            scores = [_softmax(row, self.temperature) for row in rows]
        else:
            scores = [reply.get("embedding") or [*map(math.exp, _logprobs(reply))] for reply in replies]
        tokens = sum(reply["meta_info"]["prompt_tokens"] for reply in replies)
        return ScoreResult(scores, tokens, rows if self.return_token_logprobs else None)

    def _prompts(self) -> JsonDict:
        query = as_list(self.query)
        items = [self.items] if isinstance(self.items, str) else [*map(as_list, self.items)]
        kind = str if isinstance(query, str) else list
        if not all(isinstance(each, kind) for each in (query, *items)):
            raise RequestError("`query` and each of `items` must all be texts, or all be lists of token ids")
        prompts = [item + query if self.item_first else query + item for item in items]
        return {"text" if kind is str else "input_ids": prompts}


def _logprobs(reply: JsonDict) -> list[float]:
    if not (positions := reply["meta_info"].get("output_token_ids_logprobs")):
        raise RequestError("the request was aborted before its prompt was scored", 409)
    return [-math.inf if logprob is None else logprob for logprob, *_ in positions[0]]


def _softmax(row: list[float], temperature: float) -> list[float]:
    most = max(row)
    weights = [math.exp((value - most) / temperature) for value in row]
    total = sum(weights)
    return [weight / total for weight in weights]
