"""Request datasets: a trace in Mooncake's format, a ShareGPT file, or random lengths."""

import json
import logging
import random
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from kvrelay.protocol.errors import StartupError

log = logging.getLogger(__name__)

BLOCK_TOKENS = 512  # what one of a trace's hash ids stands for
T = TypeVar("T")
_CHARACTERS_PER_TOKEN = 4
_MAX_TOKENS = 2**24  # more is a mistake, and making up such a prompt would fill the memory
_USER_ROLES = ("human", "user")
_RECORD_START = re.compile(r"[^\s,\[\]]")


class TraceRequest(Struct, frozen=True):
    prompt_tokens: int
    output_tokens: int
    at: float = 0.0  # seconds after the first request
    blocks: tuple[int, ...] = ()  # ids of the prompt's leading blocks; equal ids stand for equal tokens
    text: str | None = None  # the prompt, unless it is synthetic


class _TraceLine(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # ms
    input_length: Annotated[int, Meta(ge=1, le=_MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=_MAX_TOKENS)]
    hash_ids: tuple[int, ...] | None = None  # a data frame writes null for a line that had none


class _ChatTurn(Struct):
    speaker: str = field(name="from")
    value: str | None

    @property
    def is_question(self) -> bool:
        return self.speaker.lower() in _USER_ROLES


class _Conversation(Struct):
    conversations: list[_ChatTurn]


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests of a Mooncake trace, in order of arrival."""
    lines = sorted(_records(path, _TraceLine), key=lambda line: line.timestamp)
    if not lines:
        raise StartupError(f"{path} has no requests")
    start = lines[0].timestamp
    requests = [
        TraceRequest(
            line.input_length, max(1, line.output_length), (line.timestamp - start) / 1000, line.hash_ids or ()
        )
        for line in lines
    ]
    # Truncated prompts would explain this as well as smaller blocks would, so it is only a warning.
    if overfull := sum(BLOCK_TOKENS * (len(each.blocks) - 1) >= each.prompt_tokens for each in requests):
        log.warning(
            "%d requests in %s have more hash_ids than their input_length needs. Each id is taken for %d tokens: "
            "if the trace has smaller blocks, prompts will share too much",
            *(overfull, path, BLOCK_TOKENS),
        )
    return requests


def read_sharegpt(path: Path) -> list[TraceRequest]:
    """The first answered question of each conversation. Lengths are estimates, as the file has only text."""
    requests = []
    for record in _records(path, _Conversation):
        for question, answer in pairwise(record.conversations):
            if question.is_question and not answer.is_question and question.value and answer.value:
                text = question.value.encode(errors="replace").decode()  # JSON can hold half an emoji, and UTF-8 cannot
                requests.append(TraceRequest(_estimate_tokens(text), _estimate_tokens(answer.value), text=text))
                break
    if not requests:
        raise StartupError(f"{path} has no conversation with a question and an answer")
    return requests


def synthetic_requests(count: int, prompt_tokens: range, output_tokens: range, seed: int) -> list[TraceRequest]:
    rng = random.Random(seed)
    return [TraceRequest(rng.choice(prompt_tokens), rng.choice(output_tokens)) for _ in range(count)]


def _estimate_tokens(text: str) -> int:
    return -(-len(text) // _CHARACTERS_PER_TOKEN)


def _records(path: Path, kind: type[T]) -> Iterator[T]:
    """Decodes one object at a time, so that a JSON array and JSON lines both work, and an error can name its line."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    decoder, position = json.JSONDecoder(), 0
    while start := _RECORD_START.search(text, position):
        try:
            record, position = decoder.raw_decode(text, start.start())
            yield msgspec.convert(record, kind, strict=False)  # data frames write 6758.0
        except (ValueError, msgspec.ValidationError) as error:
            line = text.count("\n", 0, start.start()) + 1
            raise StartupError(f"{path}, line {line}: {error}") from error
