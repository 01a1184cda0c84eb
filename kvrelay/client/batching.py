"""Cuts a batch into a request for each prompt. No limit on a request's size then applies to the batch."""

# MERGED: Keeps as many of a batch's requests under way as the cluster takes.
# MERGED: The bar that a large batch shows on a terminal or in a notebook.
# MERGED: Hands a stream's events from the background thread to its reader. Dropping the iterator aborts the requests.

import asyncio
import random
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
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


_Sender = Callable[[int], Coroutine[Any, Any, Any]]  # given a request's index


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


_bar_lock = threading.Lock()  # two bars would draw over each other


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


_EventQueue = asyncio.Queue[JsonDict | Exception | None]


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
