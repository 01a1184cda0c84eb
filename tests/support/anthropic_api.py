"""Reads the Messages API's replies, and holds them to the SDK's types and to the order of Anthropic's events."""

import json
import re

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"

_EVENT = TypeAdapter(RawMessageStreamEvent)
_ORDER = re.compile(
    "message_start (content_block_start (content_block_delta )*content_block_stop )*message_delta message_stop"
)


def _without_extras(value):
    """The SDK's models keep fields that they do not know."""
    if isinstance(value, BaseModel):
        assert not value.model_extra, value
        _without_extras([*vars(value).values()])
    elif isinstance(value, list):
        for each in value:
            _without_extras(each)


def checked_message(body):
    _without_extras(Message.model_validate(body, strict=True))
    return body


def checked_error(body):
    _without_extras(ErrorResponse.model_validate(body, strict=True))
    return body["error"]


def read_event(stream):
    """The next event of a binary file, or None at its end."""
    name, data, end = (stream.readline() for _ in range(3))
    if not name:
        return None
    event = json.loads(data.removeprefix(b"data: "))
    assert (name, end) == (f"event: {event['type']}\n".encode(), b"\n")
    if event["type"] == "error":
        checked_error(event)
    elif event != {"type": "ping"}:
        _without_extras(_EVENT.validate_python(event, strict=True))
    return event


def checked_events(stream):
    """All events but pings, of a stream that ends without an error."""
    events = [event for event in iter(lambda: read_event(stream), None) if event["type"] != "ping"]
    assert _ORDER.fullmatch(" ".join(event["type"] for event in events)), events
    index = -1
    for event in events[1:-2]:
        index += event["type"] == "content_block_start"
        assert event["index"] == index
    return events
