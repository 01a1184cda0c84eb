"""Reads the Responses API's replies, and holds them to the SDK's types and to the order of OpenAI's events."""

import json
import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSES = "/v1/responses"

_EVENT = TypeAdapter(ResponseStreamEvent)
_ORDER = re.compile(
    r"created in_progress (output_item.added (\w+_part.added )?(\w+.delta )*"
    r"(((?!output_item)\w+.done ){0,2}output_item.done |(?=error)))*(completed|incomplete|error failed)"
)


def checked_response(body):
    Response.model_validate(body, strict=True)
    return body


def read_event(stream):
    """The next event of a binary file, or None at its end."""
    while (name := stream.readline()) in (b": ping\n", b"\n"):
        pass
    if not name:
        return None
    event = json.loads(stream.readline().removeprefix(b"data: "))
    assert (name, stream.readline()) == (f"event: {event['type']}\n".encode(), b"\n")
    _EVENT.validate_python(event, strict=True)
    return event


def checked_events(stream, earlier=()):
    """All events of a stream. Their deltas must add up to the items of the final response."""
    events = [*earlier, *iter(lambda: read_event(stream), None)]
    assert _ORDER.fullmatch(" ".join(event["type"].removeprefix("response.") for event in events)), events
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    output = events[-1]["response"]["output"]
    assert len(output) == sum(event["type"] == "response.output_item.added" for event in events)
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == text_of(item) or "execution" in item
        assert own[-1].get("item") == item or events[-1]["type"] == "response.failed"
    return events


def streamed(client, body):
    with client.open(RESPONSES, body | {"stream": True}) as reply:
        assert reply.status == 200, reply.read()
        return checked_events(reply)


def text_of(item):
    parts = [*item.get("content", ()), *item.get("summary", ())]
    return item.get("arguments") or item.get("input") or "".join(part["text"] for part in parts)
